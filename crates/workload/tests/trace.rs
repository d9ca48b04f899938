//! The rows are made up, in the format of each public trace.
#![cfg(test)]

use tailwise_workload::{Excerpt, Reading, TimeUnit};

const AZURE: &str = "TIMESTAMP,ContextTokens,GeneratedTokens\n\
    2023-11-16 18:15:46.6805900,600,44\n2023-11-16 18:15:50.6805900,700,9\n";

fn read_part(excerpt: Excerpt, bytes: impl AsRef<[u8]>) -> Result<Reading, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    excerpt.read(file.path()).map_err(|error| error.to_string())
}

fn read(bytes: impl AsRef<[u8]>) -> Reading {
    read_part(Excerpt::ALL, bytes).unwrap()
}

/// Each request's milliseconds after the first, and its lengths.
fn requests(reading: &Reading) -> Vec<(u128, u32, u32)> {
    let calls = &reading.trace.calls;
    let offsets = calls.iter().map(|call| ((call.at - calls[0].at).as_micros() + 500) / 1000);
    offsets.zip(calls).map(|(at, call)| (at, call.input_tokens, call.output_tokens)).collect()
}

fn mooncake(first: &str, second: &str, more: &str) -> String {
    format!(
        "{{\"timestamp\": {first}, \"input_length\": 600.0, \"output_length\": 44{more}}}\n\
         {{\"timestamp\": {second}, \"input_length\": 700, \"output_length\": 9e0{more}}}"
    )
}

#[test]
fn every_format_gives_the_same_two_requests_four_seconds_apart() {
    for (format, empty, text) in [
        ("Azure", 0, AZURE.into()),
        (
            "Azure",
            0,
            "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n\
             2024-10-15T12:00:00.269Z,1,600,44\n2024-10-15 14:00:04.269000+02:00,0,700,9"
                .into(),
        ),
        ("Mooncake", 0, mooncake("0", "4000", "")),
        ("Mooncake", 0, mooncake("0.5", "4000.5", r#", "hash_ids": [1.0, -2]"#)),
        ("Mooncake", 0, mooncake("0.25", "4.25", "")),
        ("Mooncake", 0, mooncake("1760000000", "1760000004", "")),
        ("Mooncake", 0, mooncake("1760000000000", "1760000004000", "")),
        ("Bailian", 0, mooncake("0", "4", r#", "chat_id": 7, "parent_chat_id": -1, "turn": 1"#)),
        (
            "BurstGPT",
            1,
            "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n\
             5,GPT-4,600,44,644,API log\n6,GPT-4,0,0,0,API log\n9,GPT-4,700,9,709,API log"
                .into(),
        ),
        (
            "BurstGPT",
            2,
            "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens\n\
             70.0,,0,GPT-4,8,0,8\n71.0,a-b,3,GPT-4,600,44,644\n72.0,,0,GPT-4,0,5,5\n\
             75.0,,1,GPT-4,700,9,709"
                .into(),
        ),
        ("Vidur", 0, "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,600,44\n4,700,9".into()),
        (
            "Tailwise records",
            1,
            r#"{"arrived_at":"2026-01-31T09:00:04Z","prompt_tokens":700,"output_tokens":9}
               {"arrived_at":"2026-01-31T09:00:02Z","prompt_tokens":5,"output_tokens":null}
               {"arrived_at":"2026-01-31T09:00:00Z","prompt_tokens":600,"output_tokens":44}"#
                .into(),
        ),
    ] {
        let reading = read(&text);
        assert_eq!((reading.format, reading.empty), (format, empty), "{text}");
        assert_eq!(requests(&reading), [(0, 600, 44), (4000, 700, 9)], "{text}");
    }
}

#[test]
fn unix_times_tell_their_unit_and_dense_decimals_are_seconds() {
    use TimeUnit::{Microseconds, Milliseconds, Seconds};
    let [mooncake, burst] =
        ["timestamp,input_length,output_length", "Timestamp,Request tokens,Response tokens"];
    for (header, times, unit) in [
        (mooncake, "1760000000 1760000030 1760000060 1760090000", Seconds),
        (mooncake, "1760000000.5 1760000600.5", Seconds),
        (mooncake, "1760000000000.5 1760000000001.5", Milliseconds),
        (mooncake, "1760000000000000 1760000004000000", Microseconds),
        (burst, "1760000000000 1760000004000", Milliseconds),
        (mooncake, "0.0 1.0 2.0 3.0", Seconds),
        (mooncake, "0.0 10.0 20.0 30.0", Seconds),
        (mooncake, "0.0 250.0 500.0 750.0", Milliseconds),
        (mooncake, "0.0 0.0 3000.0 3000.0", Milliseconds),
        // As a burst of requests is exported.
        (mooncake, "0 1 2 3", Milliseconds),
    ] {
        let rows: String = times.split(' ').map(|time| format!("\n{time},600,44")).collect();
        assert_eq!(read(format!("{header}{rows}")).unit, Some(unit), "{times}");
    }
    assert_eq!(requests(&read(self::mooncake("0.0", "1.0", "")))[1].0, 1000);
}

#[test]
fn a_unit_that_is_given_wins() {
    let given = |unit, text| read_part(Excerpt { unit: Some(unit), ..Excerpt::ALL }, text);
    let in_seconds = given(TimeUnit::Seconds, mooncake("0", "4", "")).unwrap();
    let dense = given(TimeUnit::Milliseconds, mooncake("0.5", "4.5", "")).unwrap();
    assert_eq!([requests(&in_seconds)[1].0, requests(&dense)[1].0], [4000, 4]);
    assert!(given(TimeUnit::Seconds, AZURE.into()).unwrap_err().contains("dates"));
}

#[test]
fn hash_ids_give_the_block_size_and_rows_without_them_share_no_prefix() {
    let hashed = read(
        r#"{"timestamp": 1500, "input_length": 250, "output_length": 9, "hash_ids": [0, 1]}
           {"timestamp": 0, "input_length": 300, "output_length": 0, "hash_ids": [0, 1, 2]}"#,
    );
    assert_eq!(requests(&hashed), [(0, 300, 1), (1500, 250, 9)]);
    assert_eq!((hashed.trace.block_tokens, &hashed.trace.calls[1].block_ids), (128, &vec![0, 1]));
    let plain = read(AZURE).trace.calls;
    assert!(plain[0].block_ids.iter().all(|id| !plain[1].block_ids.contains(id)));
}

#[test]
fn how_a_file_was_saved_makes_no_difference() {
    let noted = |note: &str| {
        AZURE.replace("TIME", "Note,TIME").replace("2023-", &format!("{note},2023-")).into_bytes()
    };
    let marked = format!("\u{feff}{AZURE}");
    let semicolons = marked.to_lowercase().replace(',', ";").replace('\n', "\r\n") + ";;\r\n";
    for bytes in [
        semicolons.into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        AZURE.replace(',', "\t").into(),
        AZURE.replace('\n', "\r").into(),
        AZURE.replace('\n', "\r\r\n").into(),
        AZURE.replace('-', "/").into(),
        AZURE.replace(",600", ", \"600.0\" ").into(),
        AZURE.replace("ens\n", "ens,Note\n").replace(",44", ",44,\"unclosed").into(),
        noted("\"a, \"\"b\"\"\""),
        noted(" \"a, b\""),
        noted("caf~").iter().map(|&byte| if byte == b'~' { 0xe9 } else { byte }).collect(),
    ] {
        assert_eq!(read(&bytes), read(AZURE), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn an_excerpt_has_the_earliest_requests_that_fit_wherever_they_are_in_the_file() {
    let row = |second: u32| format!("{second},{},1\n", if second == 1 { 900 } else { 10 + second });
    let rows: String = (0..100).rev().map(row).collect();
    let excerpt = Excerpt { requests: 3, max_tokens: 500, unit: None };
    let reading = read_part(excerpt, format!("Timestamp,Request tokens,Response tokens\n{rows}"));
    let reading = reading.unwrap();
    assert_eq!(requests(&reading), [(0, 10, 1), (2000, 12, 1), (3000, 13, 1)]);
    assert_eq!((reading.rows, reading.too_long), (100, 1));
}

#[test]
fn a_bad_row_is_named() {
    let header = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n\r\n";
    for (text, line, cause) in [
        (format!("{header}16/11/2023,1,1"), 3, "is not a time"),
        (format!("{header}2023-11-16 18:00:00,1.5,1"), 3, "whole number"),
        (format!("{header}2023-11-16 18:00:00,2.000,1"), 3, "whole number"),
        (format!("{header}2023-11-16 18:00:00,\"1,396\",20"), 3, "\"1,396\" is not a whole"),
        (format!("{header}2023-11-16 18:00:00,1,396,20"), 3, "more cells than"),
        (format!("{header}2023-11-16 18:00:00,1"), 3, "no GeneratedTokens"),
        (header.into(), 1, "no requests"),
        ("time,in,out".into(), 1, "Azure (TIMESTAMP, ContextTokens"),
        (mooncake("0", "-1", ""), 2, "from zero up"),
        (mooncake("0", "1", "") + "\n{\"timestamp\":", 3, "not a JSON row"),
        (mooncake("0", "1", r#", "hash_ids": ["a"]"#), 1, "hash_ids"),
    ] {
        let error = read_part(Excerpt::ALL, &text).unwrap_err();
        assert!(error.contains(&format!("line {line}: ")) && error.contains(cause), "{error}");
    }
}
