//! The formats of the `gaps` and `prefix_hashes` columns.

use std::time::Duration;

use tailwise_core::Gaps;

/// For each bucket, two LEB128 varints: its distance from the bucket before, and its count.
pub fn encode_gaps(gaps: &Gaps, out: &mut Vec<u8>) {
    out.clear();
    let mut previous = 0;
    for &(bucket, count) in gaps.buckets() {
        put_varint((bucket - previous).into(), out);
        put_varint(count, out);
        previous = bucket;
    }
}

pub fn decode_gaps(mut bytes: &[u8], total: Duration) -> Option<Gaps> {
    let mut buckets = Vec::with_capacity((bytes.len() / 2).min(Gaps::BUCKETS));
    let mut bucket = 0u16;
    while !bytes.is_empty() {
        bucket = bucket.checked_add(take_varint(&mut bytes)?.try_into().ok()?)?;
        buckets.push((bucket, take_varint(&mut bytes)?));
    }
    Gaps::from_parts(buckets, total)
}

pub fn encode_hashes(hashes: impl Iterator<Item = u64>, out: &mut Vec<u8>) {
    out.clear();
    for hash in hashes {
        out.extend_from_slice(&hash.to_le_bytes());
    }
}

pub fn decode_hashes(bytes: &[u8]) -> Option<Vec<u64>> {
    let (hashes, rest) = bytes.as_chunks();
    rest.is_empty().then(|| hashes.iter().copied().map(u64::from_le_bytes).collect())
}

fn put_varint(mut value: u32, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

fn take_varint(bytes: &mut &[u8]) -> Option<u32> {
    let mut value = 0u64;
    for shift in (0..u32::BITS).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return value.try_into().ok();
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_of_gaps_never_change() {
        let gaps = Gaps::from_parts(vec![(0, 1), (590, 300), (591, u32::MAX)], Duration::ZERO);
        let mut bytes = Vec::new();
        encode_gaps(gaps.as_ref().unwrap(), &mut bytes);
        assert_eq!(bytes, [0, 1, 0xce, 4, 0xac, 2, 1, 0xff, 0xff, 0xff, 0xff, 0x0f]);
        assert_eq!(decode_gaps(&bytes, Duration::ZERO), gaps);
    }

    #[test]
    fn malformed_blobs_are_refused() {
        for (flaw, bytes) in [
            ("no count", &[5][..]),
            ("cut varint", &[5, 0x80]),
            ("repeated bucket", &[5, 1, 0, 1]),
            ("bucket out of range", &[0xff, 0x7f, 1]),
            ("count out of range", &[5, 0xff, 0xff, 0xff, 0xff, 0x1f]),
            ("endless varint", &[0x80; 12]),
        ] {
            assert_eq!(decode_gaps(bytes, Duration::ZERO), None, "{flaw}");
        }
        assert_eq!(decode_hashes(&[0; 9]), None);
    }
}
