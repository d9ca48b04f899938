use std::time::Duration;

use tailwise_analysis::{Error, Key, Report, Selection};
use tailwise_core::{Outcome, Record, Verdict};
use tailwise_store::journal::{Journal, Options, Period};
use tempfile::tempdir;

use crate::support::{gpu, reported, request, success, total, traffic};

/// Each group as "its values=its requests".
fn groups(records: impl IntoIterator<Item = Record>, by: &[Key]) -> Vec<String> {
    let report = Report::from_records(records, by).unwrap();
    let described = report.groups.iter().map(|row| {
        let values: Vec<_> = row.keys.iter().map(|(key, _)| row.key(*key).unwrap_or("?")).collect();
        format!("{}={}", values.join(" "), row.requests)
    });
    described.collect()
}

fn at(second: u64) -> Record {
    request(second, Outcome::Ok, Verdict::Met)
}

#[test]
fn names_group_in_the_order_given_and_a_repeated_key_counts_once() {
    let name = |text: &str| Some(text.into());
    let named = Record { model: name("m"), tenant: name("t"), arm: name("a"), ..success() };
    let by = [Key::Tenant, Key::Arm, Key::Tenant, Key::Model];
    assert_eq!(groups([success(), named.clone(), named], &by), ["t a m=2", "? ? ?=1"]);
    assert_eq!(groups(traffic(), &[Key::Engine]), ["vllm=3", "ollama=2", "?=2"]);
}

#[test]
fn a_backend_shows_every_value_that_a_label_had() {
    let on = |name| Record { backend: Some("big".into()), labels: gpu(name), ..success() };
    let records = [on("H100"), on("A100"), on("H100")];
    let report = |key| Report::from_records(&records, &[key]).unwrap();
    let by_backend = report(Key::Backend);
    assert_eq!(by_backend.groups[0].labels.as_ref(), gpu("A100 | H100").as_deref());
    assert_eq!((&by_backend.total.labels, &report(Key::Model).groups[0].labels), (&None, &None));
}

#[test]
fn prompt_lengths_fall_in_bands_in_numeric_order() {
    let records = [u32::MAX, 16_384, 1024, 1023, 256, 255, 0]
        .map(|tokens| Record { prompt_tokens: reported(tokens), ..success() });
    assert_eq!(
        groups(records, &[Key::PromptLength]),
        ["0-255=2", "256-1023=2", "1024-4095=1", "16384-65535=1", "65536+=1"]
    );
}

#[test]
fn hours_and_days_are_those_of_the_arrival_in_utc() {
    let records = [86_400, 86_399, 3599, 0].map(at);
    assert_eq!(groups(records.clone(), &[Key::Day]), ["2026-01-01=3", "2026-01-02=1"]);
    assert_eq!(
        groups(records, &[Key::Hour]),
        ["2026-01-01T00:00:00Z=2", "2026-01-01T23:00:00Z=1", "2026-01-02T00:00:00Z=1"]
    );
}

#[test]
fn the_total_is_the_same_however_it_is_grouped() {
    for key in Key::ALL {
        assert_eq!(Report::from_records(traffic(), &[key]).unwrap().total, total(traffic()));
    }
}

#[test]
fn unknown_keys_and_too_many_groups_are_refused() {
    assert!("gpu".parse::<Key>().unwrap_err().contains("model, backend"));
    assert_eq!(" prompt_length".parse(), Ok(Key::PromptLength));
    let hours = (0..=Report::MAX_GROUPS as u64).map(|hour| at(hour * 3600));
    assert!(matches!(Report::from_records(hours, &[Key::Hour]), Err(Error::TooManyGroups)));
}

#[test]
fn folders_are_merged_each_once_from_the_time_given() {
    let (a, b, records) = (tempdir().unwrap(), tempdir().unwrap(), traffic());
    for (dir, part) in [(&a, &records[..3]), (&b, &records[3..])] {
        let options = Options { max_age: Duration::MAX, ..Options::default() };
        let journal = Journal::open(dir.path(), options).unwrap();
        part.iter().for_each(|record| journal.append(record.clone()));
    }
    let a_again = a.path().join("..").join(a.path().file_name().unwrap());
    let data_dirs = vec![a.path().into(), b.path().into(), a_again];
    let by = [Key::Backend];
    let time = |second| Some(at(second).arrived_at);
    let desk = vec![(Key::Backend, vec!["desk".to_owned()])];
    for (period, filters, expected) in [
        (Period::default(), vec![], &records[..]),
        (Period { since: time(2), until: None }, vec![], &records[2..]),
        (Period { since: time(1), until: time(2) }, vec![], &records[1..2]),
        (Period::default(), desk, &records[3..5]),
    ] {
        let selection = Selection { data_dirs: data_dirs.clone(), period, filters, newest: None };
        let report = Report::build(&selection, &by).unwrap();
        let expected = Report::from_records(expected, &by).unwrap();
        // Only a report of a journal looks for spill.
        assert!(report.spills().is_empty());
        assert_eq!(Report { scope: expected.scope.clone(), spill: None, ..report }, expected);
    }
}
