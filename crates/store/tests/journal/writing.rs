use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Barrier;
use std::thread;

use tailwise_core::Record;
use tailwise_store::journal::{Options, Stats};
use tempfile::tempdir;

use crate::support::{numbered, numbers, open, random, read, wait_until, write};

#[test]
fn every_field_survives_the_round_trip() {
    let dir = tempdir().unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let written: Vec<_> = (0..1500).map(|_| random(&mut rng)).collect();
    write(dir.path(), Options::default(), written.clone());

    let without_hash_values = |record: Record| Record {
        conversation: record.conversation.map(|_| 0),
        prefix_hashes: vec![0; record.prefix_hashes.len()],
        ..record
    };
    let stored = read(dir.path());
    assert_eq!(stored.len(), written.len());
    for (stored, written) in stored.into_iter().zip(written) {
        assert_eq!(without_hash_values(stored), without_hash_values(written));
    }
}

#[test]
fn hashes_are_keyed_by_a_private_secret_that_outlives_a_restart() {
    let (here, elsewhere) = (tempdir().unwrap(), tempdir().unwrap());
    for (dir, last) in [(&here, 2), (&here, 3), (&elsewhere, 2)] {
        let record = Record { conversation: Some(9), prefix_hashes: vec![1, last], ..numbered(0) };
        write(dir.path(), Options::default(), [record]);
    }
    let [first, second] = &read(here.path())[..] else { panic!("expected two records") };
    let other = &read(elsewhere.path())[0];
    assert_eq!(first.conversation, second.conversation);
    assert_eq!(first.prefix_hashes[0], second.prefix_hashes[0]);
    assert_ne!(first.prefix_hashes[1], second.prefix_hashes[1]);
    assert_ne!(first.conversation, other.conversation);
    assert_ne!(first.prefix_hashes[0], other.prefix_hashes[0]);

    let key_path = here.path().join("journal.key");
    assert_eq!(fs::metadata(&key_path).unwrap().permissions().mode() & 0o777, 0o600);
    let key = fs::read(key_path).unwrap();
    let database = fs::read(here.path().join("journal.db")).unwrap();
    assert!(!database.windows(key.len()).any(|window| window == key));
}

#[test]
fn what_a_killed_process_leaves_behind_holds_its_records() {
    let (live, left) = (tempdir().unwrap(), tempdir().unwrap());
    let journal = open(live.path());
    (0..3).for_each(|number| journal.append(numbered(number)));
    wait_until(|| journal.stats().written == 3);
    for name in ["journal.db", "journal.db-wal"] {
        fs::copy(live.path().join(name), left.path().join(name)).unwrap();
    }
    write(left.path(), Options::default(), [numbered(3)]);
    assert_eq!(numbers(left.path()), [0, 1, 2, 3]);
}

#[test]
fn closing_twice_is_harmless_and_later_records_are_counted() {
    let dir = tempdir().unwrap();
    let journal = open(dir.path());
    journal.append(numbered(0));
    journal.close();
    journal.append(numbered(1));
    journal.close();
    assert_eq!(journal.stats(), Stats { written: 1, dropped: 1 });

    open(dir.path()).append(numbered(2));
    assert_eq!(numbers(dir.path()), [0, 2]);
}

#[test]
fn no_record_goes_uncounted_when_closing_races_with_appends() {
    let dir = tempdir().unwrap();
    let (journal, midway) = (open(dir.path()), Barrier::new(4));
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                journal.append(numbered(0));
                midway.wait();
                (1..3000).for_each(|number| journal.append(numbered(number)));
            });
        }
        midway.wait();
        journal.close();
    });
    let Stats { written, dropped } = journal.stats();
    assert_eq!(written + dropped, 9000);
    assert_eq!(read(dir.path()).len() as u64, written);
}

#[test]
fn gateways_that_start_together_share_one_journal_and_one_key() {
    let (dir, start) = (tempdir().unwrap(), Barrier::new(3));
    thread::scope(|scope| {
        for first in [0, 2000, 4000] {
            let (dir, start) = (dir.path(), &start);
            scope.spawn(move || {
                let records = (first..first + 2000)
                    .map(|number| Record { conversation: Some(1), ..numbered(number) });
                start.wait();
                write(dir, Options::default(), records);
            });
        }
    });
    let mut stored = numbers(dir.path());
    stored.sort_unstable();
    assert!(stored.into_iter().eq(0..6000));
    assert!(read(dir.path()).windows(2).all(|pair| pair[0].conversation == pair[1].conversation));
}
