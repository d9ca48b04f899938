//! `bench compare BASE NEW --max-regression`

use super::*;

const STEADY: &[f64] = &[1.0, 1.01, 0.99];
const GATE: &str = "bench compare a.json b.json --max-regression 10%";

fn with_files(base: &Value, new: &Value) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("a.json", &base.to_string());
    sandbox.write("b.json", &new.to_string());
    sandbox
}

#[test]
fn the_exit_status_follows_the_interval() {
    for (slowdowns, code, verdict) in [
        (&[1.0, 1.0, 1.0][..], 0, "no more than 10% worse"),
        (&[1.05, 1.06, 1.04], 0, "no more than 10% worse"),
        (&[0.5, 0.5, 0.5], 0, "no more than 10% worse"),
        (&[2.6, 2.7, 2.5], 3, "FAILS: the new result is over 10% worse"),
        (&[0.8, 1.3, 1.0], 1, "more --repeats"),
        (&[1.1, 1.14, 1.12], 1, "more --repeats"),
        (&[1.0], 1, "One repeat says nothing"),
    ] {
        let sandbox = with_files(&released_with(STEADY), &released_with(slowdowns));
        let output = sandbox.run(GATE, code);
        assert_has(&output, verdict);
        assert_eq!(output.contains("gate passes"), code == 0, "{output}");
    }
}

#[test]
fn changes_have_students_interval_and_without_a_limit_decide_nothing() {
    let sandbox = with_files(&released_with(&[1.0; 3]), &released_with(&[1.0, 2.0, 4.0]));
    let summary = sandbox.json("bench compare a.json b.json");
    let (row, factor) = (&summary["changes"][0], 2f64.powf(2.919_986 / 3f64.sqrt()));
    assert!(
        row["figure"] == "output tok/s" && row["verdict"].is_null() && summary["gate"].is_null()
    );
    for (end, ratio) in [("estimate", 0.5), ("low", 0.5 / factor), ("high", 0.5 * factor)] {
        assert!((row["interval"][end].as_f64().unwrap() + 1.0 - ratio).abs() < 1e-3, "{row}");
    }
    assert_has(&sandbox.run("bench compare a.json b.json", 0), "-84.5 to +60.9%");
}

#[test]
fn failures_and_latency_fail_the_gate_though_throughput_is_the_same() {
    for (field, value, figure) in [
        ("error", json!("status 500"), "successes -100.0 points"),
        ("ttft_ms", json!(60), "TTFT ms p50 +"),
        ("tpot_ms", json!(30), "TPOT ms p50 +"),
    ] {
        let mut new = released_with(STEADY);
        for run in new["runs"].as_array_mut().unwrap() {
            for request in run["requests"].as_array_mut().unwrap() {
                request[field] = value.clone();
            }
        }
        let sandbox = with_files(&released_with(STEADY), &new);
        assert_has(&sandbox.run(&format!("{GATE} --format json"), 3), figure);
    }
}

#[test]
fn a_clients_jitter_is_allowed_over_all_loads_as_it_is_at_each() {
    let later_by = |ms: u32| {
        let mut file = released_with(&[1.0; 4]);
        for (nth, run) in file["runs"].as_array_mut().unwrap().iter_mut().enumerate() {
            let (concurrency, ttft_ms) = if nth < 2 { (1, 20) } else { (2, 500) };
            run["concurrency"] = concurrency.into();
            for request in run["requests"].as_array_mut().unwrap() {
                request["ttft_ms"] = (ttft_ms + ms).into();
            }
        }
        file
    };
    for (ms, code) in [(9, 0), (12, 3)] {
        assert_has(&with_files(&later_by(0), &later_by(ms)).run(GATE, code), "TTFT ms p50 +");
    }
}

#[test]
fn what_was_not_compared_does_not_pass() {
    type Change = fn(&mut Value);
    let mut base = released_with(&[1.0; 4]);
    (base["runs"][2]["concurrency"], base["runs"][3]["concurrency"]) = (2.into(), 2.into());
    let changes: [(Change, _, _); 4] = [
        (|file| file["runs"] = json!([]), 3, "nothing in common"),
        (|file| file["complete"] = false.into(), 1, "was interrupted"),
        (
            |file| file["runs"].as_array_mut().unwrap().truncate(2),
            1,
            "not measured at concurrency 2",
        ),
        (
            |file| {
                let other = json!({"name": "other", "url": "", "model": "", "labels": {}});
                file["targets"].as_array_mut().unwrap().push(other);
            },
            1,
            "nothing to compare other with",
        ),
    ];
    for (change, code, reason) in changes {
        let mut new = base.clone();
        change(&mut new);
        assert_has(&with_files(&base, &new).run(&format!("{GATE} --format json"), code), reason);
    }
}

#[test]
fn a_search_is_gated_by_its_highest_rate() {
    let searched = |held: Option<f64>| {
        let mut file: Value =
            serde_json::from_str(include_str!("../bench_search_version_1.json")).unwrap();
        let mut search = file["searches"][0].take();
        (search["held"], search["failed"]) = (held.into(), held.map_or(1.0, |it| it * 1.2).into());
        file["searches"] = json!([search, search, search]);
        file
    };
    for (held, code) in [(Some(19.0), 0), (Some(12.0), 3), (None, 3)] {
        let output = with_files(&searched(Some(20.0)), &searched(held)).run(GATE, code);
        assert_has(&output, "highest req/s");
    }
}

#[test]
fn a_gate_needs_two_files_and_a_percentage() {
    let sandbox = with_files(&released_with(STEADY), &released_with(STEADY));
    assert_has(&sandbox.run("bench compare a.json --max-regression 10%", 2), "takes two files");
    assert_has(&sandbox.run("bench compare a.json b.json --max-regression 0.1", 2), "such as 10%");
}
