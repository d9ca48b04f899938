//! A journal that is moved or damaged costs as few records as can be, and no request.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::support::*;

const PAGE: u64 = 4096;
const ROWS: u64 = 2000;

type Damage = fn(&Sandbox, &File, u64);

fn zero(file: &File, page: u64) {
    file.write_all_at(&[0; PAGE as usize], page * PAGE).unwrap();
}

fn damaged(mocks: &[Mock], damage: Damage) -> Sandbox {
    let sandbox = Sandbox::with_records(mocks, ROWS as usize);
    sandbox.sql(
        "INSERT INTO feedback SELECT 1, arrived_at_us, id, 0.5, 0 FROM requests WHERE seq = 500",
    );
    let file = File::options().write(true).open(sandbox.path(JOURNAL)).unwrap();
    damage(&sandbox, &file, file.metadata().unwrap().len() / PAGE);
    sandbox
}

/// The page that has the row with this id, which is its number.
fn page_of(sandbox: &Sandbox, seq: u64) -> u64 {
    let database = rusqlite::Connection::open(sandbox.path(JOURNAL)).unwrap();
    let leaves = "SELECT pageno, sum(ncell) OVER (ORDER BY path) AS rows FROM dbstat \
                  WHERE name = 'requests' AND pagetype = 'leaf'";
    let sql = format!("SELECT pageno - 1 FROM ({leaves}) WHERE rows >= {seq} ORDER BY rows");
    database.query_row(&sql, [], |row| row.get::<_, u32>(0)).unwrap().into()
}

/// Checks that the report and the export agree and warn, and counts their records.
#[track_caller]
fn readable(sandbox: &Sandbox) -> u64 {
    let (report, export) = (sandbox.json("report"), sandbox.run("export --format jsonl", 0));
    assert_eq!(report["missing"][0]["cause"], "damaged");
    assert_has(&export, "the journal was damaged");
    assert_eq!(
        report["total"]["requests"],
        export.lines().filter(|it| it.starts_with('{')).count()
    );
    report["total"]["requests"].as_u64().unwrap()
}

#[test]
fn bad_pages_hide_only_their_own_rows() {
    let mocks = Mock::fleet(["a"]);
    for seqs in [&[1][..], &[700], &[ROWS], &[1, 700, ROWS]] {
        let sandbox = Sandbox::with_records(&mocks, ROWS as usize);
        let pages: Vec<_> = seqs.iter().map(|seq| page_of(&sandbox, *seq)).collect();
        let bytes = fs::read(sandbox.path(JOURNAL)).unwrap();
        // A page's header counts its rows in the fourth and fifth byte.
        let lost: u64 = pages.iter().map(|page| u64::from(bytes[(page * PAGE + 4) as usize])).sum();
        let file = File::options().write(true).open(sandbox.path(JOURNAL)).unwrap();
        pages.iter().for_each(|page| zero(&file, *page));
        assert_eq!(readable(&sandbox), ROWS - lost, "{seqs:?}");
    }
}

#[test]
fn a_damaged_journal_is_set_aside_and_what_can_be_read_is_kept() {
    let mocks = Mock::fleet(["a"]);
    let cases: [(Damage, _); 3] = [
        (|_, file, pages| file.set_len(pages / 2 * PAGE).unwrap(), ROWS / 3..ROWS),
        (|sandbox, file, _| zero(file, page_of(sandbox, 1)), ROWS - 60..ROWS),
        (|_, file, pages| (0..pages).for_each(|page| zero(file, page)), 0..1),
    ];
    for (damage, kept) in cases {
        let sandbox = damaged(&mocks, damage);
        let length = fs::metadata(sandbox.path(JOURNAL)).unwrap().len();
        let mut gateway = sandbox.serve(&mocks, "");
        (0..5).for_each(|_| _ = gateway.call(&chat("Hi")).served_by());
        gateway.process.wait_for("copied what could be read");
        gateway.wait_for_metric("journal_records_total", 5);
        gateway.admin_json("/api/overview");
        gateway.process.terminate();
        let found = readable(&gateway.sandbox) - 5;
        assert!(kept.contains(&found), "{found}");
        let database = rusqlite::Connection::open(gateway.sandbox.path(JOURNAL)).unwrap();
        let scored = "SELECT score FROM feedback JOIN requests USING (arrived_at_us, id)";
        let score = database.query_row(scored, [], |row| row.get(0)).ok();
        assert_eq!(score, (found > 0).then_some(0.5));
        let names = gateway.sandbox.list("tailwise-data");
        let aside = names.iter().find(|it| it.starts_with("journal.damaged-")).unwrap();
        let aside = gateway.sandbox.path(&format!("tailwise-data/{aside}/journal.db"));
        assert!(fs::metadata(aside).unwrap().len() >= length);
    }
}

#[test]
fn a_damaged_key_is_replaced_and_an_empty_journal_is_no_damage() {
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::new());
    sandbox.write("tailwise-data/journal.key", "short");
    sandbox.write(JOURNAL, "");
    assert_eq!(sandbox.run("export --format jsonl", 0), "");
    let gateway = sandbox.serve(&mocks, "");
    gateway.process.wait_for("the key is damaged");
    gateway.call(&chat("Hi")).served_by();
    gateway.records(1);
}

#[test]
fn a_journal_that_is_moved_takes_its_newest_rows_along() {
    let mocks = Mock::fleet(["a"]);
    for later in [0, 3] {
        let mut gateway = Sandbox::with_records(&mocks, 200).serve(&mocks, "");
        (0..20).for_each(|_| _ = gateway.call(&chat("Hi")));
        gateway.wait_for_metric("journal_records_total", 20);
        fs::create_dir(gateway.sandbox.path("archive")).unwrap();
        fs::rename(gateway.sandbox.path(JOURNAL), gateway.sandbox.path("archive/journal.db"))
            .unwrap();
        (0..later).for_each(|_| _ = gateway.call(&chat("Hi")));
        gateway.process.terminate();
        assert_has(&gateway.process.output(), "the journal was moved");
        let [moved, new] = ["--data-dir archive", ""].map(|flags| gateway.report(flags));
        assert_eq!([&moved["total"]["requests"], &new["total"]["requests"]], [220, later]);
        assert_eq!(new["missing"][0]["cause"], "moved");
    }
}

#[test]
fn the_log_of_a_journal_that_was_moved_after_a_crash_is_kept() {
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::released());
    fs::create_dir(sandbox.path("archive")).unwrap();
    fs::rename(sandbox.path(JOURNAL), sandbox.path("archive/journal.db")).unwrap();
    let gateway = sandbox.serve(&mocks, "");
    let kept_as = gateway.process.wait_for("may have the newest rows kept_as=");
    fs::rename(kept_as.trim_matches('"'), gateway.sandbox.path("archive/journal.db-wal")).unwrap();
    assert_eq!(gateway.report("--data-dir archive")["total"]["requests"], 15);
    assert_eq!(gateway.report("")["missing"][0]["cause"], "moved");
}
