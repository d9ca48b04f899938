//! Why two targets' figures should not be compared.

use tailwise_analysis::{Finding, Row};

use crate::summary::Measured;

/// Mean lengths that differ by more than this are different work.
const UNLIKE_LENGTHS: f64 = 1.1;

type Count = fn(&Row) -> u64;

pub(crate) fn unlike(a: &Measured, b: &Measured) -> Option<Finding> {
    let (of_a, of_b) = (&a.contract, &b.contract);
    // What may be another name for the same thing is only a doubt.
    let (mut differences, mut doubts) = (Vec::new(), Vec::new());
    match [&of_a.quantization, &of_b.quantization].map(Option::as_deref) {
        [Some(a), Some(b)] if a.eq_ignore_ascii_case(b) => {}
        [Some(a), Some(b)] => differences.push(format!("quantization is {a} and {b}")),
        either => {
            let [a, b] = either.map(|it| it.unwrap_or("unknown"));
            doubts.push(format!("quantization is {a} and {b}"));
        }
    }
    let [model_a, model_b] = [of_a, of_b].map(|it| it.model.trim_end_matches(":latest"));
    if !model_a.eq_ignore_ascii_case(model_b) {
        doubts.push(format!("model is {model_a} and {model_b}"));
    }
    let revisions = of_a.revision.as_ref().zip(of_b.revision.as_ref()).map(|it| ("revision", it));
    let settings = ["workload", "SLO"].into_iter().zip(a.setting.iter().zip(&b.setting));
    for (name, (a, b)) in revisions.into_iter().chain(settings).filter(|(_, (a, b))| a != b) {
        differences.push(format!("{name} is {a} and {b}"));
    }
    let sides: [(_, Count); 2] =
        [("prompts", |it| it.prompt_tokens), ("outputs", |it| it.output_tokens)];
    for (name, pick) in sides {
        let (a, b) = (mean(a, pick), mean(b, pick));
        if a.max(b) > UNLIKE_LENGTHS * a.min(b) {
            differences.push(format!("{name} have {a:.0} and {b:.0} tokens on average"));
        }
    }
    let verdict = if differences.is_empty() { "may not be" } else { "are not" };
    differences.append(&mut doubts);
    (!differences.is_empty()).then(|| Finding {
        kind: "not_comparable",
        text: format!("{} and {} {verdict} comparable.", of_a.name, of_b.name),
        evidence: format!("Their {}.", differences.join("; their ")),
    })
}

fn mean(target: &Measured, pick: Count) -> f64 {
    let sum = |pick: Count| target.points.iter().map(|it| pick(&it.figures)).sum::<u64>();
    sum(pick) as f64 / sum(|row| row.ok).max(1) as f64
}
