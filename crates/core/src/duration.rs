use std::time::Duration;

const UNITS: [(&str, f64); 8] = [
    ("us", 1e3),
    ("µs", 1e3),
    ("ms", 1e6),
    ("s", 1e9),
    ("m", 60e9),
    ("min", 60e9),
    ("h", 3_600e9),
    ("d", 86_400e9),
];

/// A century: far enough to mean "never", near enough to add to any clock.
const LONGEST_NANOS: f64 = 36_500.0 * 86_400e9;

/// Reads `"12.5ms"`, `"2s"` or `"1h30m"`. The error says how to write it.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let malformed = || {
        format!(
            "{text:?} is not a duration; write a number and a unit (us, ms, s, m, h, d), \
             such as \"2s\" or \"12.5ms\""
        )
    };
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.trim();
    let mut nanos = 0.0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !in_number(c)).unwrap_or(rest.len()));
        let (unit, tail) = tail.split_at(tail.find(in_number).unwrap_or(tail.len()));
        let number: f64 = number.parse().map_err(|_| malformed())?;
        let (_, scale) =
            UNITS.iter().find(|(name, _)| *name == unit.trim()).ok_or_else(malformed)?;
        nanos += number * scale;
        rest = tail;
        if rest.is_empty() {
            break;
        }
    }
    if nanos > LONGEST_NANOS {
        return Err(format!("{text:?} is too long; the most is \"36500d\""));
    }
    Ok(Duration::from_nanos(nanos.round() as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_fractions_and_sums() {
        for (text, micros) in
            [("12.5ms", 12_500), ("2 s", 2_000_000), ("1h30m", 5_400_000_000), ("0ms", 0)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_micros(micros)), "{text}");
        }
    }

    #[test]
    fn refuses_what_is_ambiguous() {
        for text in ["", "2", "s", "-1s", "1,5s", "1.2.3s", "2M", "1s2", "1e3s", "99999999d"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
