//! Puts texts that share a prefix side by side, without holding them in memory.
//!
//! It is a multikey quicksort. Each pass splits a group by where its texts part from one of them,
//! and by what they have there, so a long shared prefix is read once and not in every comparison.

use std::io;

use crate::spool::{Span, Spool};

/// How far one pass compares, in bytes: a page.
const PASS_BYTES: usize = 4096;
/// How many bytes tell texts apart where they part. More would save few passes.
const KEY_BYTES: usize = 8;

pub(crate) fn by_prefix<T>(
    items: &mut [T],
    spool: &Spool,
    text: impl Fn(&T) -> Span,
) -> io::Result<()> {
    // Each is a range of the items, and how many bytes they are known to share.
    let mut groups = vec![(0..items.len(), 0)];
    while let Some((range, depth)) = groups.pop() {
        let group = &mut items[range.clone()];
        if group.len() < 2 || group.iter().all(|item| text(item).length <= depth) {
            continue;
        }
        let read = |item: &T| spool.read(text(item).part(depth, PASS_BYTES + KEY_BYTES));
        let pivot = read(&group[group.len() / 2])?;
        let mut keys = Vec::with_capacity(group.len());
        group.sort_by_cached_key(|item| {
            let key = read(item).map(|text| parting(&text, &pivot));
            let rank = key.as_ref().ok().copied();
            keys.push(key);
            rank
        });
        let mut keys = keys.into_iter().collect::<io::Result<Vec<_>>>()?;
        keys.sort_unstable();
        let mut start = range.start;
        for alike in keys.chunk_by(PartialEq::eq) {
            if alike.len() > 1 {
                groups.push((start..start + alike.len(), depth + alike[0].0 + KEY_BYTES));
            }
            start += alike.len();
        }
    }
    Ok(())
}

/// How many bytes `text` shares with `pivot`, and those that follow in it.
fn parting(text: &[u8], pivot: &[u8]) -> (usize, [u8; KEY_BYTES]) {
    let shared = text.iter().zip(pivot).take(PASS_BYTES).take_while(|(a, b)| a == b).count();
    (shared, std::array::from_fn(|at| text.get(shared + at).copied().unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_the_texts_with_any_one_prefix_end_up_together() {
        let shared =
            |a: &str, b: &str| a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut texts = vec![String::new()];
            for _ in 0..24 {
                let stem = &texts[random.usize(..texts.len())];
                let kept = random.usize(..=stem.len() * 2).min(stem.len());
                let more = random.choice([0, 1, 7, 9, 300, PASS_BYTES + 3]).unwrap();
                let more: String = (0..more).map(|_| random.char('a'..='b')).collect();
                texts.push(format!("{}{more}", &stem[..kept]));
            }
            random.shuffle(&mut texts);
            let mut spool = Spool::new(tempfile::tempfile().unwrap());
            let mut items: Vec<_> =
                texts.iter().map(|text| (text, spool.push(text.as_bytes()).unwrap())).collect();
            by_prefix(&mut items, &spool, |item| item.1).unwrap();
            for (at, (first, _)) in items.iter().enumerate() {
                let later = items[at..].iter().map(|(text, _)| shared(first, text));
                assert!(later.rev().is_sorted(), "seed {seed}");
            }
        }
    }
}
