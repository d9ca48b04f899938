use std::fs;
use std::path::Path;

use tailwise_store::Error;
use tailwise_store::journal::{Journal, Options, Reader};
use tempfile::tempdir;

use crate::support::{sql, write};

/// Both ends refuse the file by name, and leave it as it was.
#[track_caller]
fn assert_refused(dir: &Path, words: &str) {
    let path = dir.join("journal.db");
    let before = fs::read(&path).unwrap();
    for error in
        [Journal::open(dir, Options::default()).unwrap_err(), Reader::open(dir).unwrap_err()]
    {
        let message = error.to_string();
        assert!(message.contains("journal.db") && message.contains(words), "{message}");
    }
    assert!(fs::read(&path).unwrap() == before);
}

#[test]
fn a_newer_journal_is_refused() {
    let dir = tempdir().unwrap();
    write(dir.path(), Options::default(), []);
    sql(dir.path()).execute_batch("PRAGMA user_version = 999").unwrap();
    assert_refused(dir.path(), "upgrade Tailwise");
}

#[test]
fn foreign_files_are_refused() {
    let dir = tempdir().unwrap();
    sql(dir.path()).execute_batch("CREATE TABLE requests (url TEXT)").unwrap();
    assert_refused(dir.path(), "not a Tailwise database");
}

#[test]
fn mistakes_that_waiting_will_not_mend_fail_at_once() {
    let dir = tempdir().unwrap();
    let file = dir.path().join("file");
    fs::write(&file, "").unwrap();
    let open = |dir: &Path, max_bytes| {
        Journal::open(dir, Options { max_bytes, ..Options::default() }).unwrap_err()
    };
    assert!(open(&file, 1 << 30).to_string().contains("not a directory"));
    assert!(matches!(open(dir.path(), 1000), Error::TooSmall { .. }));
}
