//! `tailwise bench rerun`

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;

use anyhow::bail;
use tailwise_bench::{Additions, Results, Spec, Workload};

use super::measure::{How, measure};
use super::targets;

#[derive(clap::Args)]
pub struct Args {
    file: PathBuf,
    /// Where a target is now; with several targets, give its name [default: as in the file]
    #[arg(long, value_name = "[NAME=]URL")]
    url: Vec<String>,
    /// Once for all, or once for each target [default: as in the file]
    #[arg(long, value_name = "NAME")]
    model: Vec<String>,
    /// What is true now; the file's labels are not copied
    #[arg(long, value_name = "[NAME:]KEY=VALUE")]
    label: Vec<String>,
    /// Where its real prompts are now [default: as in the file]
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    #[command(flatten)]
    how: How,
}

pub fn run(Args { file, url, model, label, prompts, how }: Args) -> anyhow::Result<()> {
    let earlier = Results::read(&file)?;
    let targets = targets::again(&earlier.spec.targets, &url, &model, &label)?;
    let mut spec = Spec { targets, ..earlier.spec.clone() };
    match (&mut spec.workload, prompts) {
        (Workload::Prompts { path, .. }, Some(moved)) => *path = std::path::absolute(moved)?,
        (_, Some(_)) => bail!("that result was measured without --prompts"),
        (_, None) => {}
    }
    let dropped = dropped_labels(&earlier.spec, &spec);
    if !dropped.is_empty() {
        let keys = Vec::from_iter(dropped.iter().map(String::as_str)).join(", ");
        let note =
            format!("Labels are not copied ({keys}); give those that hold now with --label.");
        let _ = writeln!(std::io::stderr(), "{note}");
    }
    if !how.output.vary.is_empty() {
        spec.vary.clone_from(&how.output.vary);
    } else if spec.targets.len() == 1 {
        // With one target, it named a change from some other result, which says nothing of this one.
        spec.vary.clear();
    }
    let additions = Additions::read_again(&earlier, how.system.clone(), how.extra_body.clone())?;
    measure(spec, additions, Some(&earlier), how)
}

fn dropped_labels(earlier: &Spec, now: &Spec) -> BTreeSet<String> {
    let both = earlier.targets.iter().zip(&now.targets);
    let keys = both
        .flat_map(|(then, now)| then.labels.keys().filter(|key| !now.labels.contains_key(*key)));
    keys.cloned().collect()
}
