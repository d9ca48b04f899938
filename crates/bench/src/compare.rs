//! Who won a benchmark, where the repeats can tell.

use serde::Serialize;
use tailwise_analysis::Finding;
use tailwise_analysis::present::Sheet;

use crate::interval::{Interval, Noise, mean};
use crate::measured::{Measured, Point};
use crate::unlike::Pair;

/// The chance of naming a false winner: at any single level, and on the mean of all levels.
/// Together they stay under 5%.
const LEVELS_ALPHA: f64 = 0.03;
const OVERALL_ALPHA: f64 = 0.015;
/// Throughputs whose ratio is below this are a tie.
const LEAD: f64 = 1.05;
/// A tie is declared only if the interval rules out a ratio this large.
const TIE_BOUND: f64 = 1.1;
/// If more repeats than this would be needed, the advice is to make each run longer.
const MOST_ADVISED_REPEATS: usize = 30;

/// Two comparable targets at one concurrency.
#[derive(Serialize)]
pub(crate) struct Comparison {
    pub concurrency: u32,
    /// The one with more throughput in these runs, which may be by chance.
    pub ahead: String,
    pub behind: String,
    /// The first's throughput over the second's; `None` with one repeat.
    pub ratio: Option<Interval>,
    pub verdict: Verdict,
    #[serde(skip)]
    ahead_throughput: f64,
    #[serde(skip)]
    behind_throughput: f64,
    #[serde(skip)]
    finding: Finding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    Win,
    Tie,
    Undecided,
}

/// What two targets did at a concurrency that both completed.
struct Level<'a> {
    concurrency: u32,
    sides: [(&'a Measured, &'a Point); 2],
    /// For each repeat that both have, the logarithm of the first's throughput over the second's.
    /// A repeat gives both the same lengths at about the same time, so those cancel.
    log_ratios: Vec<f64>,
}

/// The comparisons, by pair and then by level, and what they say.
pub(crate) fn compare(pairs: &[Pair<'_>]) -> (Vec<Comparison>, Vec<Finding>) {
    let comparable = pairs.iter().filter(|pair| pair.is_comparable());
    let pairs: Vec<_> =
        comparable.map(|pair| Level::all_of(pair.sides[0], pair.sides[1])).collect();
    // Bonferroni's correction: each level of each pair is one more chance of a false winner.
    let alpha = LEVELS_ALPHA / pairs.iter().map(Vec::len).sum::<usize>().max(1) as f64;
    let overall_alpha = OVERALL_ALPHA / pairs.len().max(1) as f64;
    let (mut comparisons, mut across_levels) = (Vec::new(), Vec::new());
    for levels in pairs {
        let log_ratios: Vec<_> = levels.iter().map(|level| &level.log_ratios[..]).collect();
        let noise = Noise::of(&log_ratios, alpha);
        let of_pair: Vec<_> = levels.iter().map(|level| level.judge(&noise)).collect();
        let wins: Vec<_> = of_pair.iter().filter(|level| level.verdict == Verdict::Win).collect();
        across_levels.extend(wins.array_windows().filter_map(|[low, high]| crossing(low, high)));
        if wins.len() < levels.len() {
            across_levels.extend(overall_winner(&levels, overall_alpha));
        }
        comparisons.extend(of_pair);
    }
    let findings = best_two(&comparisons).chain(across_levels).collect();
    (comparisons, findings)
}

/// At each level, the finding about the two with the most throughput.
fn best_two(comparisons: &[Comparison]) -> impl Iterator<Item = Finding> {
    let mut ranked: Vec<_> = comparisons.iter().collect();
    ranked.sort_by(|a, b| {
        (a.concurrency.cmp(&b.concurrency))
            .then(b.ahead_throughput.total_cmp(&a.ahead_throughput))
            .then(b.behind_throughput.total_cmp(&a.behind_throughput))
    });
    ranked.dedup_by_key(|comparison| comparison.concurrency);
    ranked.into_iter().map(|comparison| comparison.finding.clone())
}

/// A lead that is too small for any one level to show may still be clear in their mean.
fn overall_winner(levels: &[Level<'_>], alpha: f64) -> Option<Finding> {
    let [first, .., last] = levels else { return None };
    let side = first.side_ahead();
    let of_repeat = |repeat: usize| {
        let all = levels.iter().map(|level| level.log_ratios.get(repeat).copied());
        Some(mean(&all.collect::<Option<Vec<_>>>()?))
    };
    let means: Vec<_> = (0..).map_while(of_repeat).collect();
    let ratio = first.oriented(Interval::of_logs(&means, alpha)?);
    let [ahead, behind] = [side, 1 - side].map(|side| &first.sides[side].0.contract.name);
    let missed = levels.iter().find(|level| level.sides[side].1.figures.slo_held == Some(false));
    let (kind, caveat) = missed.map_or(("winner", String::new()), |level| {
        ("winner_fails_slo", format!(", but FAILS the SLO at {}", level.concurrency))
    });
    let is_ahead_throughout = levels.iter().all(|level| level.side_ahead() == side);
    (is_ahead_throughout && first.is_win(ratio)).then(|| Finding {
        kind,
        text: format!(
            "Over concurrency {} to {} together, {ahead} wins on throughput, by {:.2} times over \
             {behind}{caveat}.",
            first.concurrency, last.concurrency, ratio.estimate
        ),
        evidence: format!(
            "It was ahead at each level. Over {} repeats, their mean ratio is {}.",
            means.len(),
            ends(Some(ratio))
        ),
    })
}

fn crossing(low: &Comparison, high: &Comparison) -> Option<Finding> {
    (low.ahead != high.ahead).then(|| Finding {
        kind: "crossing",
        text: format!(
            "The lead changes hands: {} is faster at concurrency {}, and {} at {}.",
            low.ahead, low.concurrency, high.ahead, high.concurrency
        ),
        evidence: format!("They lead by {} and by {} times.", ends(low.ratio), ends(high.ratio)),
    })
}

pub(crate) fn sheet(comparisons: &[Comparison]) -> Option<Sheet> {
    let row = |comparison: &Comparison| {
        let Comparison { concurrency, ahead, behind, ratio, verdict, .. } = comparison;
        Some(vec![
            format!("{ahead} / {behind}"),
            format!("{concurrency} at once"),
            format!("{:.2}", (*ratio)?.estimate),
            ends(*ratio),
            format!("{verdict:?}").to_lowercase(),
        ])
    };
    let rows: Vec<_> = comparisons.iter().filter_map(row).collect();
    let headings = ["backends", "load", "ratio", "interval", "verdict"].map(Into::into).into();
    let title = "Throughput compared".into();
    (!rows.is_empty()).then_some(Sheet { title, headings, name_columns: 2, rows })
}

fn ends(ratio: Option<Interval>) -> String {
    ratio.map(|ratio| format!("{:.2} to {:.2}", ratio.low, ratio.high)).unwrap_or_default()
}

impl<'a> Level<'a> {
    fn all_of(a: &'a Measured, b: &'a Measured) -> Vec<Self> {
        let level = |(of_a, of_b): (&'a Point, &'a Point)| {
            let repeats = of_a.repeats.iter().zip(&of_b.repeats);
            let log_ratios: Vec<_> =
                repeats.map(|(a, b)| (a.throughput() / b.throughput()).ln()).collect();
            let (concurrency, sides) = (of_a.concurrency?, [(a, of_a), (b, of_b)]);
            let is_usable = log_ratios.iter().all(|ratio| ratio.is_finite());
            is_usable.then_some(Self { concurrency, sides, log_ratios })
        };
        a.points_shared_with(b).filter_map(level).collect()
    }

    /// An index into `sides`.
    fn side_ahead(&self) -> usize {
        usize::from(mean(&self.log_ratios) < 0.0)
    }

    /// Turns the first side's ratio to the second into that of the side that is ahead.
    fn oriented(&self, ratio: Interval) -> Interval {
        if self.side_ahead() == 0 { ratio } else { ratio.inverse() }
    }

    /// The ratio that the whole interval must exceed for a win. It is higher across two files, as
    /// repeats do not show how much a machine changes between benchmarks.
    fn bar(&self) -> f64 {
        if self.sides[0].0.file == self.sides[1].0.file { 1.0 } else { LEAD }
    }

    fn is_win(&self, ratio: Interval) -> bool {
        ratio.estimate > LEAD && ratio.low > self.bar()
    }

    fn judge(&self, noise: &Noise) -> Comparison {
        let ratio = noise.interval(&self.log_ratios).map(|ratio| self.oriented(ratio));
        let side = self.side_ahead();
        let ((first, best), (second, other)) = (self.sides[side], self.sides[1 - side]);
        let (ahead, behind) = (first.contract.name.clone(), second.contract.name.clone());
        let (verdict, kind, outcome) = match ratio {
            Some(ratio) if self.is_win(ratio) => {
                let lead = format!("by {:.2} times over {behind}", ratio.estimate);
                if best.figures.slo_held == Some(false) {
                    let instead = match other.figures.slo_held {
                        Some(true) => format!("; {behind} holds it"),
                        Some(false) => String::new(),
                        None => format!("; {behind} missed it in no request"),
                    };
                    let outcome = format!("{ahead} wins on throughput, but FAILS the SLO{instead}");
                    (Verdict::Win, "winner_fails_slo", outcome)
                } else {
                    (Verdict::Win, "winner", format!("{ahead} wins on throughput, {lead}"))
                }
            }
            Some(ratio) if ratio.estimate <= LEAD && ratio.high <= TIE_BOUND => {
                (Verdict::Tie, "tie", format!("{ahead} and {behind} tie on throughput"))
            }
            _ => {
                let advice = self.what_would_settle(noise);
                let outcome = format!("{ahead} and {behind} cannot be told apart: {advice}");
                (Verdict::Undecided, "undecided", outcome)
            }
        };
        let mut evidence =
            format!("{ahead} gave {}; {behind} gave {}.", best.in_context(), other.in_context());
        if ratio.is_some() {
            let repeats = self.log_ratios.len();
            evidence += &format!(" Over {repeats} repeats, their ratio is {}.", ends(ratio));
        }
        let text = format!("At concurrency {}, {outcome}.", self.concurrency);
        Comparison {
            concurrency: self.concurrency,
            ahead,
            behind,
            ratio,
            verdict,
            ahead_throughput: best.figures.throughput(),
            behind_throughput: other.figures.throughput(),
            finding: Finding { kind, text, evidence },
        }
    }

    fn what_would_settle(&self, noise: &Noise) -> String {
        let repeats = self.log_ratios.len();
        if repeats < 2 {
            return "one repeat says nothing of the noise; run it with --repeats 3 or more".into();
        }
        let lead = mean(&self.log_ratios).abs();
        let room = if lead > LEAD.ln() { lead - self.bar().ln() } else { TIE_BOUND.ln() - lead };
        // Leave a third of the gap spare, as the next benchmark's estimate will differ.
        let is_enough = |more: &usize| 1.5 * noise.half_width(&self.log_ratios, *more) < room;
        match (repeats + 1..=MOST_ADVISED_REPEATS).find(is_enough) {
            Some(enough) => format!("--repeats {enough} would probably settle it"),
            None => "it takes more --requests and --repeats, or a quieter machine".into(),
        }
    }
}
