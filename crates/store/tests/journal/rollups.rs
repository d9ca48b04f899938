use std::path::Path;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use tailwise_core::Record;
use tailwise_store::Error;
use tailwise_store::journal::{Grain, Journal, Options, Period, Query, Reader, RollupUse};
use tempfile::tempdir;

use crate::support::{numbered, numbers, open, sql, wait_until, write};

const HOUR: Duration = Duration::from_hours(1);
/// As a release that knows no rollups stores records.
const COPY_ALL: &str = "CREATE TEMP TABLE copies AS SELECT * FROM requests;
    UPDATE copies SET seq = NULL; INSERT INTO requests SELECT * FROM copies; DROP TABLE copies";

fn aged(hours: u32) -> Record {
    Record { arrived_at: SystemTime::now() - HOUR * hours, ..numbered(0) }
}

/// The requests in rollups and in the remaining records, and whether any are said to be missing.
fn count(dir: &Path, grains: &[Grain], period: Period) -> (u64, u64, bool) {
    let (reader, mut rolled_up) = (Reader::open(dir).unwrap(), 0);
    let wanted = RollupUse { grains, for_deleted: true, above_records: 0 };
    let remainder = reader.rollups(Query { period, ..Query::default() }, wanted, |rollup| {
        rolled_up += rollup.sums.requests();
        Ok::<_, Error>(())
    });
    let remainder = remainder.unwrap();
    let records = remainder.queries.iter().flat_map(|query| reader.figures(*query).unwrap());
    (rolled_up, records.count() as u64, !remainder.losses(&reader).unwrap().is_empty())
}

fn all(dir: &Path) -> (u64, u64, bool) {
    count(dir, &[Grain::Hour], Period::default())
}

fn delete_all(dir: &Path) {
    let _journal = Journal::open(dir, Options { max_age: HOUR, ..Options::default() }).unwrap();
    wait_until(|| numbers(dir).is_empty());
}

#[test]
fn rollups_and_the_remaining_records_have_each_request_of_any_period_once() {
    let (dir, mut rng, now) = (tempdir().unwrap(), Rng::with_seed(3), SystemTime::now());
    let mut time = move || now - Duration::from_secs(rng.u64(..100 * 86_400));
    let arrivals: Vec<_> = (0..150).map(|_| time()).collect();
    let records = arrivals.iter().map(|at| Record { arrived_at: *at, ..numbered(0) });
    write(dir.path(), Options { max_age: Duration::MAX, ..Options::default() }, records);
    sql(dir.path()).execute_batch(COPY_ALL).unwrap();
    for grains in [&[Grain::Hour][..], &[Grain::Month], &Grain::ALL] {
        assert_eq!(count(dir.path(), grains, Period::default()), (150, 150, false));
        for pair in arrivals.chunks(2).take(20) {
            let span = pair[0].min(pair[1])..pair[0].max(pair[1]);
            let period = Period { since: Some(span.start), until: Some(span.end) };
            let (rolled_up, records, _) = count(dir.path(), grains, period);
            let expected = arrivals.iter().filter(|at| span.contains(at)).count() as u64;
            assert_eq!(rolled_up + records, 2 * expected);
        }
    }
}

#[test]
fn two_writers_and_an_older_release_on_one_folder_count_each_record_once() {
    let dir = tempdir().unwrap();
    write(dir.path(), Options::default(), (0..10).map(numbered));
    let (journals, older) = ([open(dir.path()), open(dir.path())], sql(dir.path()));
    older
        .execute_batch("CREATE TEMP TABLE ten AS SELECT * FROM requests; UPDATE ten SET seq = NULL")
        .unwrap();
    for round in 1..=3 {
        journals.iter().for_each(|it| (0..100).for_each(|number| it.append(numbered(number))));
        wait_until(|| older.execute_batch("INSERT INTO requests SELECT * FROM ten").is_ok());
        wait_until(|| all(dir.path()) == (10 + round * 210, 0, false));
    }
}

#[test]
fn records_are_rolled_up_before_they_are_deleted_and_after_their_numbers_start_again() {
    let dir = tempdir().unwrap();
    write(dir.path(), Options::default(), (0..20).map(|_| aged(5)));
    sql(dir.path()).execute_batch(COPY_ALL).unwrap();
    delete_all(dir.path());
    assert_eq!(all(dir.path()), (40, 0, false));
    write(dir.path(), Options::default(), [aged(5)]);
    assert_eq!(all(dir.path()), (41, 0, false));
}

#[test]
fn what_an_older_release_deletes_before_it_is_rolled_up_is_missing() {
    let dir = tempdir().unwrap();
    write(dir.path(), Options::default(), [aged(9), aged(5)]);
    sql(dir.path())
        .execute_batch(&format!("{COPY_ALL}; DELETE FROM requests WHERE seq = 3"))
        .unwrap();
    delete_all(dir.path());
    assert_eq!(all(dir.path()), (3, 0, true));
    let period = Period { since: Some(aged(7).arrived_at), until: None };
    let (rolled_up, ..) = count(dir.path(), &[Grain::Hour], period);
    assert_eq!(rolled_up, 2);
}

#[test]
fn rollups_are_salvaged_from_a_damaged_journal_and_its_records_do_not_count_again() {
    let dir = tempdir().unwrap();
    write(dir.path(), Options::default(), (0..20).map(|_| aged(5)));
    delete_all(dir.path());
    write(dir.path(), Options::default(), (0..3).map(numbered));
    sql(dir.path()).execute_batch(&format!("{COPY_ALL}; DROP TABLE clock")).unwrap();
    write(dir.path(), Options::default(), [numbered(0)]);
    assert_eq!((numbers(dir.path()).len(), all(dir.path())), (7, (27, 0, true)));
}

#[test]
fn rollups_go_after_26_months() {
    let dir = tempdir().unwrap();
    write(
        dir.path(),
        Options { max_age: Duration::MAX, ..Options::default() },
        [aged(24 * 800), aged(24 * 750)],
    );
    delete_all(dir.path());
    for grain in Grain::ALL {
        assert_eq!(count(dir.path(), &[grain], Period::default()), (1, 0, true));
    }
}
