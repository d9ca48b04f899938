//! A data folder that the released version wrote opens whole.

use crate::support::*;

const EXPORTED: &str = include_str!("released/export.jsonl");
const VERSION: u8 = 6;
const KEEP_ALL: &str = "journal.max_age = '36500d'\n";

/// Every field that the released version exported has the same value.
#[track_caller]
fn assert_whole(sandbox: &Sandbox, count: usize) {
    assert_exports(sandbox, count, EXPORTED);
}

#[track_caller]
fn assert_exports(sandbox: &Sandbox, count: usize, earlier: &str) {
    let parse = |line| serde_json::from_str::<Value>(line).unwrap();
    let exported = sandbox.run("export --format jsonl", 0);
    let records = || exported.lines().filter(|line| !line.starts_with("warning:"));
    assert_eq!(records().count(), count);
    for (then, now) in earlier.lines().map(parse).zip(records().map(parse)) {
        then.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&now[key], value));
    }
}

/// SQLite is asked, since the file's own header lags behind its write-ahead log.
fn version(sandbox: &Sandbox) -> u8 {
    let flags = rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY;
    let journal = rusqlite::Connection::open_with_flags(sandbox.path(JOURNAL), flags).unwrap();
    journal.pragma_query_value(None, "user_version", |row| row.get(0)).unwrap()
}

#[test]
fn commands_read_it_as_it_is() {
    let sandbox = Sandbox::released();
    assert_whole(&sandbox, 15);
    let report = sandbox.json("report");
    assert_eq!(json!([report["total"]["requests"], report["missing"]]), json!([15, []]));
    let report = sandbox.json("experiment report x --data-dir tailwise-data");
    assert_eq!(
        json!([report["arms"][0]["requests"], report["stopped"][0]["arm"]]),
        json!([8, "new"])
    );
    assert!(version(&sandbox) == 1 && !sandbox.path("tailwise-data/state.db").exists());
}

#[test]
fn a_gateway_migrates_the_journal_and_imports_the_experiments_once() {
    let (mocks, config) = (Mock::fleet(["a", "b"]), format!("{KEEP_ALL}{A_B}"));
    let sandbox = Sandbox::released();
    let read =
        |sandbox: &Sandbox, name| std::fs::read(sandbox.path("tailwise-data").join(name)).unwrap();
    let (key, experiments) = (read(&sandbox, "journal.key"), read(&sandbox, "experiments.json"));
    let mut gateway = sandbox.serve(&mocks, &config);
    assert_eq!(gateway.routes(0..10), ["old/a"; 10]);
    assert_eq!(experiment_report(&gateway, "--epoch 1")["arms"][1]["requests"], 3);
    gateway.call_admin(&Request::post("/api/experiments/x/arms/new/resume", ""));
    gateway.process.terminate();
    let sandbox = gateway.sandbox;
    assert_whole(&sandbox, 25);
    assert!(version(&sandbox) > 1 && read(&sandbox, "journal.key") == key);
    assert_eq!(read(&sandbox, "experiments.json.imported"), experiments);

    std::fs::write(sandbox.path("tailwise-data/experiments.json"), experiments).unwrap();
    assert_eq!(sandbox.serve(&mocks, &config).metric("experiment_arm_stopped"), 0.0);
}

#[test]
fn what_its_retention_had_deleted_is_reported_before_and_after() {
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::released());
    sandbox.sql("DELETE FROM requests WHERE seq <= 4");
    let before = sandbox.json("report")["missing"].clone();
    assert_eq!(json!([before[0]["cause"], before[0]["requests"]]), json!(["retention", 4]));
    assert_eq!(sandbox.serve(&mocks, KEEP_ALL).report("")["missing"], before);
}

#[test]
fn a_migration_that_fails_leaves_the_old_journal_whole_and_the_gateway_serving() {
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::released());
    let holder = rusqlite::Connection::open(sandbox.path(JOURNAL)).unwrap();
    holder.execute_batch("BEGIN IMMEDIATE").unwrap();
    let gateway = sandbox.serve(&mocks, KEEP_ALL);
    gateway.call(&chat("Hi")).served_by();
    assert_whole(&gateway.sandbox, 15);
    drop(holder);
    gateway.records(16);
}

#[test]
fn version_2_keeps_its_records_and_state_and_its_whole_replies_are_judged() {
    let exported = include_str!("released/version_2/export.jsonl");
    let sandbox = Sandbox::written_by("version_2/data");
    assert_exports(&sandbox, 12, exported);
    let total = &sandbox.json("report")["total"];
    assert_eq!([&total["slo_met"], &total["unstreamed_slo_met"]], [12, 6]);
    assert_eq!(version(&sandbox), 2);

    let (mocks, config) =
        (Mock::fleet(["a", "b", "gone"]), format!("{KEEP_ALL}tenants.t.keys = ['t']\n{A_B}"));
    let mut gateway = Setup { sandbox, ..Setup::new(&mocks, &config) }.start_without_waiting();
    let backends = gateway.admin_json("/api/backends");
    let names: Vec<_> =
        backends["backends"].as_array().unwrap().iter().map(|it| &it["name"]).collect();
    assert_eq!(names, ["a", "b", "extra"]);
    assert_eq!(gateway.metric("experiment_arm_stopped arm=new"), 1.0);
    wait_until("the journal is migrated", || version(&gateway.sandbox) == VERSION);
    gateway.process.terminate();
    assert_exports(&gateway.sandbox, 12, exported);
}

#[test]
fn version_3_keeps_its_records_none_of_which_was_resumed() {
    let exported = include_str!("released/version_3/export.jsonl");
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::written_by("version_3/data"));
    assert_exports(&sandbox, 6, exported);
    assert_eq!(sandbox.json("report")["total"]["requests"], 6);
    assert_eq!(version(&sandbox), 3);

    let gateway = sandbox.serve(&mocks, KEEP_ALL);
    gateway.call(&chat("Hi")).served_by();
    wait_until("the journal is migrated", || version(&gateway.sandbox) == VERSION);
    assert_eq!(gateway.column("resumes", 7), json!([0, 0, 0, 0, 0, 0, 0]));
    assert_exports(&gateway.sandbox, 7, exported);
}

#[test]
fn version_5_keeps_its_records_and_rollups_while_its_release_goes_on_writing() {
    let exported = include_str!("released/version_5/export.jsonl");
    let (mocks, sandbox) = (Mock::fleet(["a"]), Sandbox::written_by("version_5/data"));
    let period = "--since 2026-01-01";
    assert_exports(&sandbox, 3, exported);
    let before = sandbox.json(&format!("report {period}"));
    assert_eq!(json!([before["total"]["requests"], before["spill"]]), json!([15, []]));
    assert_eq!(version(&sandbox), 5);

    // That release names its columns, in a statement that it prepared before the migration.
    let older = rusqlite::Connection::open(sandbox.path(JOURNAL)).unwrap();
    let columns = older
        .prepare("SELECT * FROM requests")
        .unwrap()
        .column_names()
        .skip(1)
        .collect::<Vec<_>>()
        .join(", ");
    let copy = format!("INSERT INTO requests ({columns}) SELECT {columns} FROM requests LIMIT 1");
    let mut insert = older.prepare(&copy).unwrap();
    let gateway = sandbox.serve(&mocks, KEEP_ALL);
    wait_until("the journal is migrated", || version(&gateway.sandbox) == VERSION);
    assert_eq!(gateway.report(period)["total"], before["total"]);
    older.execute_batch("BEGIN IMMEDIATE").unwrap();
    insert.execute([]).unwrap();
    older.execute_batch("COMMIT").unwrap();
    gateway.call(&chat("Hi")).served_by();
    assert_eq!(gateway.column("batch", 5), json!([0, 0, 0, 0, 0]));
    assert_eq!(gateway.report("--by month")["total"]["requests"], 17);
}
