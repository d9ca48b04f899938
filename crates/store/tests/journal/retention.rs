use std::time::{Duration, SystemTime};

use tailwise_core::Record;
use tailwise_store::journal::{Journal, Options, Stats};
use tempfile::tempdir;

use crate::support::{
    bulky, bytes_in, numbered, numbers, sql, wait_until, wait_until_writer_is_blocked, write,
};

const LIMIT: u64 = Options::MIN_BYTES;
const HOUR: Duration = Duration::from_hours(1);

fn small() -> Options {
    Options { max_bytes: LIMIT, ..Options::default() }
}

#[test]
fn old_records_go_even_from_behind_records_dated_in_the_future() {
    let (dir, now) = (tempdir().unwrap(), SystemTime::now());
    let arrived_at = |number| match number {
        ..500 => now + 100 * HOUR,
        500..3000 => now - 3 * HOUR,
        _ => now - HOUR,
    };
    let records =
        (0..3010).map(|number| Record { arrived_at: arrived_at(number), ..numbered(number) });
    write(dir.path(), Options::default(), records);

    let _journal = Journal::open(dir.path(), Options { max_age: 2 * HOUR, ..small() }).unwrap();
    wait_until(|| numbers(dir.path()).len() <= 510);
    assert!(numbers(dir.path()).into_iter().eq((0..500).chain(3000..3010)));
}

#[test]
fn records_expire_while_the_gateway_idles() {
    let dir = tempdir().unwrap();
    let options = Options { max_age: Duration::from_millis(500), ..Options::default() };
    let journal = Journal::open(dir.path(), options).unwrap();
    journal.append(numbered(0));
    wait_until(|| journal.stats().written == 1 && numbers(dir.path()).is_empty());
}

#[test]
fn the_files_stay_within_the_limit_and_hold_the_newest_records() {
    let dir = tempdir().unwrap();
    let journal = Journal::open(dir.path(), small()).unwrap();
    (0..4000).for_each(|number| journal.append(bulky(number)));
    let mut peak = 0;
    wait_until(|| {
        peak = peak.max(bytes_in(dir.path()));
        journal.stats().written == 4000
    });
    journal.close();
    assert!(peak <= LIMIT + LIMIT / 20, "{peak}");
    let kept = numbers(dir.path());
    assert!(kept.len() > 600, "{}", kept.len());
    assert!(kept.iter().copied().eq(4000 - kept.len()..4000));
}

#[test]
fn lowering_the_limit_shrinks_the_file() {
    let dir = tempdir().unwrap();
    write(dir.path(), Options::default(), (0..4000).map(bulky));
    assert!(bytes_in(dir.path()) > 3 * LIMIT);
    let _journal = Journal::open(dir.path(), small()).unwrap();
    wait_until(|| bytes_in(dir.path()) <= LIMIT);
    assert_eq!(numbers(dir.path()).last(), Some(&3999));
}

#[test]
fn a_reader_that_never_lets_go_cannot_make_the_log_outgrow_the_limit() {
    let dir = tempdir().unwrap();
    let journal = Journal::open(dir.path(), small()).unwrap();
    let reader = sql(dir.path());
    reader.execute_batch("BEGIN; SELECT count(*) FROM requests").unwrap();
    (0..3000).for_each(|number| journal.append(bulky(number)));
    wait_until_writer_is_blocked(dir.path());
    assert!((LIMIT / 4..LIMIT / 2).contains(&bytes_in(dir.path())));

    drop(reader);
    journal.close();
    assert_eq!(journal.stats(), Stats { written: 3000, dropped: 0 });
}
