use std::fs;
use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tailwise_store::journal::{Journal, Options, Stats};
use tempfile::tempdir;

use crate::support::{numbered, numbers, open, sql, wait_until, wait_until_writer_is_blocked};

#[test]
fn a_write_error_costs_records_until_it_passes() {
    let dir = tempdir().unwrap();
    let journal = open(dir.path());
    let refuse = "CREATE TRIGGER refuse BEFORE INSERT ON requests \
                  BEGIN SELECT raise(FAIL, 'no room'); END";
    sql(dir.path()).execute_batch(refuse).unwrap();
    (0..5).for_each(|number| journal.append(numbered(number)));
    wait_until(|| journal.stats().dropped == 5);

    sql(dir.path()).execute_batch("DROP TRIGGER refuse").unwrap();
    journal.append(numbered(5));
    journal.close();
    assert_eq!(journal.stats(), Stats { written: 1, dropped: 5 });
    assert_eq!(numbers(dir.path()), [5]);
}

#[test]
fn a_disk_that_is_full_at_the_start_is_waited_out() {
    // A file size limit of zero stands in for the full disk. It holds for a whole process, so the
    // test runs itself again in one that has it.
    let limit = getrlimit(Resource::Fsize);
    if limit.current != Some(0) {
        let child = Command::new("sh")
            .args(["-c", r#"trap "" XFSZ; ulimit -S -f 0; exec "$0" --exact "$1""#])
            .arg(std::env::current_exe().unwrap())
            .arg("failures::a_disk_that_is_full_at_the_start_is_waited_out")
            .output()
            .unwrap();
        let output = String::from_utf8_lossy(&child.stdout);
        assert!(output.contains("1 passed"), "{output}");
        return;
    }
    let dir = tempdir().unwrap();
    let journal = open(dir.path());
    assert!(!dir.path().join("journal.key").exists());
    setrlimit(Resource::Fsize, Rlimit { current: limit.maximum, ..limit }).unwrap();
    journal.append(numbered(1));
    journal.close();
    assert_eq!(numbers(dir.path()), [1]);
}

#[test]
fn records_wait_out_a_lock_up_to_max_pending() {
    let dir = tempdir().unwrap();
    let options = Options { max_pending: 4, ..Options::default() };
    let journal = Journal::open(dir.path(), options).unwrap();
    let holder = sql(dir.path());
    holder.execute_batch("BEGIN IMMEDIATE").unwrap();
    (0..3).for_each(|number| journal.append(numbered(number)));
    // The three are then in its batch, where they must still count.
    wait_until_writer_is_blocked(dir.path());
    (3..10).for_each(|number| journal.append(numbered(number)));
    assert_eq!(journal.stats(), Stats { written: 0, dropped: 6 });

    drop(holder);
    wait_until(|| journal.stats().written == 4);
    journal.append(numbered(10));
    journal.close();
    assert_eq!(numbers(dir.path()), [0, 1, 2, 3, 10]);
}

#[test]
fn a_deleted_folder_is_made_again() {
    let parent = tempdir().unwrap();
    let dir = parent.path().join("data");
    let journal = open(&dir);
    journal.append(numbered(0));
    wait_until(|| journal.stats().written == 1);
    fs::remove_dir_all(&dir).unwrap();
    journal.append(numbered(1));
    journal.close();
    assert_eq!(numbers(&dir), [1]);
}
