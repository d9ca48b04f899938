//! The members of a pool that answer unlike the rest.

use super::{Contrast, Reading, Tally};
use crate::Sign;

pub struct Outlier {
    /// Its place among the members.
    pub member: usize,
    /// Against its peers.
    pub contrast: Contrast,
}

/// `members` has each one's readings, one for a conversation.
pub fn outliers(members: &[Vec<Reading>]) -> Vec<Outlier> {
    Sign::ALL.iter().flat_map(|sign| outliers_in(*sign, members)).collect()
}

/// An odd member makes each of the others differ from its peers too, so the oddest is taken out
/// before they are judged.
fn outliers_in(sign: Sign, members: &[Vec<Reading>]) -> Vec<Outlier> {
    let mut left: Vec<_> = members.iter().map(|it| Tally::of(sign, it)).enumerate().collect();
    let (mut all, mut found) = (Tally::of(sign, []), Vec::new());
    left.iter().for_each(|(_, tally)| all.add(tally, 1.0));
    loop {
        let judged = left.iter().filter_map(|(member, tally)| {
            Some(Outlier { member: *member, contrast: tally.against_rest_of(&all)? })
        });
        let (odd, usual): (Vec<_>, Vec<_>) = judged.partition(|it| it.contrast.blames_first(0.0));
        // Of two that differ, nothing tells which one is right.
        if odd.len() == 2 && usual.is_empty() {
            found.extend(odd);
            return found;
        }
        let size = |it: &Outlier| it.contrast.difference().abs();
        let Some(oddest) = odd.into_iter().max_by(|a, b| size(a).total_cmp(&size(b))) else {
            return found;
        };
        let taken_out = left.extract_if(.., |(member, _)| *member == oddest.member);
        taken_out.for_each(|(_, tally)| all.add(&tally, -1.0));
        found.push(oddest);
    }
}
