//! How two targets differ, and whether that keeps their figures from being compared.

use std::collections::BTreeSet;

use tailwise_analysis::{Finding, Row};

use crate::contract::{Contract, TERMS, ratio};
use crate::measured::{Measured, Point};

/// What is under test if the user names nothing. It includes the version.
const DEFAULT_FACTOR: &str = "engine";
/// Mean lengths that differ by more than this are different work.
const UNLIKE_LENGTHS: f64 = 1.1;
/// Counts of the very same prompts may differ by this many tokens, such as those that mark the
/// start, and by this share, as a few of the random words may be split.
const SAME_TEMPLATE: (f64, f64) = (4.0, 0.01);

type Count = fn(&Row) -> u64;

struct Difference {
    /// Under a test of any of these it is allowed. The first is its own.
    factors: Vec<String>,
    text: String,
}

/// Two targets that are compared, and how they are known to differ.
pub(crate) struct Pair<'a> {
    pub sides: [&'a Measured; 2],
    under_test: Vec<String>,
    intended: Vec<Difference>,
    breaches: Vec<Difference>,
}

impl Difference {
    fn new(factors: &[&str], name: &str, a: &str, b: &str) -> Self {
        let verb = if name == "slots" { "are" } else { "is" };
        Self::worded(factors, format!("{name} {verb} {a} and {b}"))
    }

    fn worded(factors: &[&str], text: String) -> Self {
        Self { factors: factors.iter().map(|factor| (*factor).into()).collect(), text }
    }
}

impl<'a> Pair<'a> {
    /// `named` adds to the factors that were named when they were measured.
    pub fn new(a: &'a Measured, b: &'a Measured, named: &[String]) -> Self {
        // What a file varies among its own targets is no excuse for a change between two files.
        let applies = |side: &&Measured| a.file == b.file || side.spec.targets.len() == 1;
        let stored = [a, b].into_iter().filter(applies).flat_map(|side| &side.spec.vary);
        let mut under_test: Vec<_> = stored.chain(named).cloned().collect();
        if under_test.is_empty() {
            under_test.push(DEFAULT_FACTOR.into());
        }
        let all = [of_contracts(&a.contract, &b.contract), of_methods(a, b), of_work(a, b)];
        let (intended, breaches) = all.into_iter().flatten().partition(|difference| {
            difference.factors.iter().any(|factor| under_test.contains(factor))
        });
        Self { sides: [a, b], under_test, intended, breaches }
    }

    pub fn is_comparable(&self) -> bool {
        self.breaches.is_empty()
    }

    pub fn names(&self) -> String {
        self.sides.map(|side| side.contract.name.as_str()).join(" and ")
    }

    pub fn finding(&self) -> Option<Finding> {
        let names = self.names();
        if self.is_comparable() {
            return (!self.intended.is_empty()).then(|| Finding {
                kind: "under_test",
                text: format!("{names} differ in what is under test."),
                evidence: sentence(&self.intended),
            });
        }
        let differences = self.intended.iter().chain(&self.breaches);
        let named = |difference: &'_ Difference| {
            let named = difference.factors.iter().find(|factor| self.under_test.contains(factor));
            named.or(difference.factors.first()).cloned()
        };
        let advice = differences.map(named).collect::<Option<BTreeSet<_>>>().map(|factors| {
            let factors = Vec::from_iter(factors).join(",");
            format!(" Make that alike, or if it is what you are testing, add --vary {factors}.")
        });
        Some(Finding {
            kind: "not_comparable",
            text: format!("{names} are not comparable, so none is ahead."),
            evidence: sentence(&self.breaches) + &advice.unwrap_or_default(),
        })
    }
}

/// One finding for all that could not be checked, in the pairs that are otherwise comparable.
pub(crate) fn unknowns(pairs: &[Pair<'_>]) -> Option<Finding> {
    let (mut names, mut unknown, mut models) = (BTreeSet::new(), Vec::new(), BTreeSet::new());
    for pair in pairs.iter().filter(|pair| pair.is_comparable()) {
        let [a, b] = pair.sides.map(|side| &side.contract);
        let terms = TERMS.iter().filter(|term| term.holds(a, b).is_none()).map(|term| term.name);
        let [of_a, of_b] = [a, b].map(Contract::hardware);
        let lacks_hardware = of_a.is_empty() || !of_a.keys().eq(of_b.keys());
        let lacking: Vec<_> = terms.chain(lacks_hardware.then_some("hardware")).collect();
        // Engines give one model different names, so this is only a doubt.
        let [model_a, model_b] = [a, b].map(|side| side.model.trim_end_matches(":latest"));
        let is_renamed = !model_a.eq_ignore_ascii_case(model_b);
        if is_renamed {
            models.insert(format!(" Their model is {model_a} and {model_b}."));
        }
        if is_renamed || !lacking.is_empty() {
            names.extend([a.name.as_str(), &b.name]);
        }
        let new: Vec<_> = lacking.into_iter().filter(|name| !unknown.contains(name)).collect();
        unknown.extend(new);
    }
    let unchecked = (!unknown.is_empty())
        .then(|| format!("It is unknown whether these are alike: {}.", unknown.join(", ")));
    (!names.is_empty()).then(|| Finding {
        kind: "comparability_unknown",
        text: format!("{} may not be comparable.", Vec::from_iter(names).join(" and ")),
        evidence: unchecked.into_iter().chain(models).collect::<String>().trim_start().into(),
    })
}

/// How a target differs from the one that an earlier result measured.
pub(crate) fn changed(earlier: &Contract, now: &Contract) -> Option<Finding> {
    let mut differences = of_contracts(earlier, now);
    if earlier.model != now.model {
        differences.push(Difference::new(&[], "model", &earlier.model, &now.model));
    }
    (!differences.is_empty()).then(|| Finding {
        kind: "target_changed",
        text: format!("{} has changed since the earlier result.", now.name),
        evidence: format!("Then and now, its {}.", texts(&differences).join("; its ")),
    })
}

fn sentence(differences: &[Difference]) -> String {
    format!("Their {}.", texts(differences).join("; their "))
}

fn texts(differences: &[Difference]) -> Vec<&str> {
    differences.iter().map(|difference| difference.text.as_str()).collect()
}

fn of_contracts(a: &Contract, b: &Contract) -> Vec<Difference> {
    let broken = TERMS.iter().filter(|term| term.holds(a, b) == Some(false));
    let terms = broken.filter_map(|term| {
        Some(Difference::new(term.factors, term.name, &term.of(a)?, &term.of(b)?))
    });
    let labels = a.hardware().into_iter().filter_map(|(key, of_a)| {
        let of_b = b.labels.get(&key).filter(|of_b| !of_b.eq_ignore_ascii_case(&of_a))?;
        Some(Difference::new(&[&key, "hardware"], &key, &of_a, of_b))
    });
    terms.chain(labels).collect()
}

fn of_methods(a: &Measured, b: &Measured) -> Vec<Difference> {
    let (a, b) = (&a.method, &b.method);
    let settings: [(&[&str], _, _, _); 5] = [
        (&[], "workload", &a.workload, &b.workload),
        (&[], "SLO", &a.slo, &b.slo),
        (&["sampling"], "sampling", &a.sampling, &b.sampling),
        (&["sampling"], "extra body", &a.extra_body, &b.extra_body),
        (&["template"], "system prompt", &a.system_prompt, &b.system_prompt),
    ];
    let unlike = settings.into_iter().filter(|(.., a, b)| a != b);
    let quoted = |text| format!("({text})");
    unlike
        .map(|(factors, name, a, b)| Difference::new(factors, name, &quoted(a), &quoted(b)))
        .collect()
}

/// What the runs themselves show, at the loads that both have if there are any.
fn of_work(a: &Measured, b: &Measured) -> Vec<Difference> {
    let (mut of_a, mut of_b): (Vec<_>, Vec<_>) = a.points_shared_with(b).unzip();
    let mut differences = Vec::new();
    // A shorter run spends more of its time filling up and draining.
    let sizes = of_a.iter().zip(&of_b).map(|(a, b)| [a, b].map(|side| side.repeats[0].requests));
    let is_asked_alike = a.spec.requests == b.spec.requests;
    if let Some([a, b]) = sizes.filter(|_| !is_asked_alike).find(|[a, b]| a != b) {
        differences.push(Difference::worded(&[], format!("runs have {a} and {b} requests")));
    }
    let is_same_workload = a.method.workload == b.method.workload;
    let is_counted_whole = |(a, b): (&&Point, &&Point)| {
        let is_whole = |row: &Row| row.ok == row.requests && row.estimated_requests == 0;
        a.figures.ok == b.figures.ok && is_whole(&a.figures) && is_whole(&b.figures)
    };
    let has_same_prompts = is_same_workload
        && (a.spec.seed, a.spec.turns()) == (b.spec.seed, 1)
        && !of_a.is_empty()
        && of_a.iter().zip(&of_b).all(is_counted_whole);
    if of_a.is_empty() {
        (of_a, of_b) = (a.points.iter().collect(), b.points.iter().collect());
    }
    let means = |pick: Count| mean(&of_a, pick).zip(mean(&of_b, pick));
    let are_unlike = |&(a, b): &(f64, f64)| ratio(a, b) > UNLIKE_LENGTHS;
    let are_offset = |&(a, b): &(f64, f64)| (a - b).abs() > SAME_TEMPLATE.0 + SAME_TEMPLATE.1 * a;
    let prompts = means(|row| row.prompt_tokens);
    if let Some((a, b)) = prompts.filter(|it| are_unlike(it) || has_same_prompts && are_offset(it))
    {
        let mut text = format!("prompts have {a:.0} and {b:.0} tokens on average");
        if is_same_workload {
            text += ", so their chat templates or tokenizers differ (if one template adds a \
                     default system prompt, --system replaces it)";
        }
        differences.push(Difference::worded(&["template"], text));
    }
    if let Some((a, b)) = means(|row| row.output_tokens).filter(are_unlike) {
        let mut text = format!("outputs have {a:.0} and {b:.0} tokens on average");
        if is_same_workload {
            text += " (if one stops sooner in spite of ignore_eos, lower --output)";
        }
        differences.push(Difference::worded(&[], text));
    }
    differences
}

/// `None` if no request succeeded.
fn mean(points: &[&Point], pick: Count) -> Option<f64> {
    let sum = |pick: Count| points.iter().map(|point| pick(&point.figures)).sum::<u64>();
    let successes = sum(|row| row.ok);
    (successes > 0).then(|| sum(pick) as f64 / successes as f64)
}
