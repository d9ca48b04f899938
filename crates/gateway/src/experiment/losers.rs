//! The backends that stay out of their model's pool once their experiment has left the config.

use std::collections::BTreeSet;

use tailwise_config::Config;
use tailwise_store::state::{Epoch, LeftOut, Log};

use super::running::now_ms;

/// For an experiment that the config no longer has.
pub(super) fn note_end(log: &mut Log) {
    let Some(last) = log.epochs.last().filter(|last| last.number > log.ended_in) else { return };
    let (number, left_out) = (last.number, losers(log, last));
    let is_news = match &log.rollout {
        None if left_out.is_none() => return,
        None => true,
        // A replica that was down for the promotion knows less than one that ended it meanwhile.
        Some(known) if known.left_out.is_some() && known.decided_at_ms / 1000 > last.started_at => {
            false
        }
        Some(known) => known.left_out != left_out,
    };
    log.ended_in = number;
    if is_news {
        log.decide(now_ms(), |rollout| rollout.left_out = left_out);
    }
}

/// Those that lost their traffic while the arms stayed the same, as by a promotion or a stop, and
/// did not get it back. A later edit, such as a new address for the winner, changes nothing of that.
fn losers(log: &Log, last: &Epoch) -> Option<LeftOut> {
    let lost_in = |alike: &[Epoch]| {
        let end =
            alike.last().filter(|end| end.number > log.ended_in && end.model == last.model)?;
        let all: BTreeSet<_> = alike.iter().flat_map(serving).collect();
        Some(&all - &serving(end))
    };
    let lost = log.epochs.chunk_by(Epoch::has_layout_of).filter_map(lost_in).flatten();
    let in_favour_of = serving(last);
    let backends = &lost.collect::<BTreeSet<_>>() - &in_favour_of;
    (!backends.is_empty() && !last.model.is_empty()).then(|| LeftOut {
        model: last.model.clone(),
        backends,
        in_favour_of,
    })
}

fn serving(epoch: &Epoch) -> BTreeSet<String> {
    epoch.arms.iter().flat_map(|arm| arm.backends.iter().cloned()).collect()
}

/// A loser is no longer one once it has left the config, or is in a new experiment on the model,
/// or has outlasted all that it lost to.
pub(super) fn forget_replaced(log: &mut Log, config: &Config) {
    let Some(before) = log.rollout.as_ref().and_then(|it| it.left_out.clone()) else { return };
    let (entries, mut after) = (config.entries(), before.clone());
    let experiments = config.experiments.iter().filter(|spec| spec.model == before.model);
    let on_trial: Vec<_> =
        experiments.flat_map(|it| &it.arms).flat_map(|it| &it.backends).collect();
    let has_winner = before.in_favour_of.iter().any(|entry| entries.contains(&entry.as_str()));
    let stays = |entry: &String| entries.contains(&entry.as_str()) && !on_trial.contains(&entry);
    after.backends.retain(|entry| has_winner && stays(entry));
    if after != before {
        let left_out = Some(after).filter(|it| !it.backends.is_empty());
        log.decide(now_ms(), |rollout| rollout.left_out = left_out);
    }
}
