use serde_json::json;
use tailwise_analysis::{Key, Report};
use tailwise_core::{Outcome, Record, Slo, Verdict};

use crate::support::{request, success, total, traffic};

#[test]
fn the_total_matches_arithmetic_done_on_paper() {
    let expected = json!({
        "requests": 7, "ok": 3, "errors": 1, "client_errors": 1, "rejected": 1, "cancelled": 1,
        "prompt_tokens": 100 + 300 + 2000 + 40,
        "cached_tokens": 200,
        "output_tokens": 50 + 150 + 30 + 10,
        "estimated_requests": 1,
        // 2 + 3 + 3 + 4 + 1 = 13 s on backends, in a window of 10 s.
        "output_tokens_per_s": 24.0,
        "per_user_tokens_per_s": 240.0 / 13.0,
        "mean_concurrency": 1.3,
        "slo_attainment": 0.4, "slo_met": 2, "slo_missed": 3, "slo_unjudged": 0,
        "slo_unjudged_cancelled": 0, "slo_percentile": 99.0, "slo_held": false,
        "ttft_ms": {"mean": 1100.0, "p50": 1100.0, "p95": 2000.0, "p99": 2080.0},
        "tpot_ms": {"mean": 20.0, "p50": 20.0, "p95": 29.0, "p99": 29.8},
        "itl_ms": {"mean": 0.04, "p50": 0.02, "p95": 0.083, "p99": 0.0886},
        "e2e_ms": {"mean": 10_000.0 / 3.0, "p50": 4000.0, "p95": 4000.0, "p99": 4000.0},
        "error_rate": 1.0 / 7.0, "mean_prompt_tokens": 610.0, "mean_output_tokens": 60.0,
        "cache_hit_rate": 0.5, "kv_usage_peak": null, "preemptions": null,
        "few_samples": ["ttft_ms", "tpot_ms", "itl_ms", "e2e_ms"],
        "unstreamed_slo_attainment": 1.0 / 3.0, "unstreamed_slo_met": 1, "unstreamed_slo_missed": 2,
        "failed_over": 0,
        "cost": null, "priced_cost": null, "unpriced_requests": 4,
        "gpu_seconds": null, "gpu_share": null,
    });
    let report = json!(Report::from_records(traffic(), &[]).unwrap());
    assert_eq!((&report["total"], &report["groups"]), (&expected, &json!([])));
}

#[test]
fn a_group_has_its_own_window_and_nulls_for_what_it_never_saw() {
    let report = json!(Report::from_records(traffic(), &[Key::Backend]).unwrap());
    let [big, desk, unrouted] = &report["groups"].as_array().unwrap()[..] else {
        panic!("{report}")
    };
    for (group, field, value) in [
        (big, "backend", json!("big")),
        (big, "output_tokens_per_s", json!(200.0 / 5.0)),
        (big, "mean_concurrency", json!(8.0 / 5.0)),
        (big, "per_user_tokens_per_s", json!(25.0)),
        (desk, "output_tokens_per_s", json!(40.0 / 8.0)),
        (desk, "cached_tokens", json!(null)),
        (desk, "slo_attainment", json!(1.0)),
        (desk, "slo_held", json!(true)),
        (desk, "ttft_ms", json!({"mean": null, "p50": null, "p95": null, "p99": null})),
        (unrouted, "backend", json!(null)),
        (unrouted, "requests", json!(2)),
        (unrouted, "prompt_tokens", json!(0)),
        (unrouted, "per_user_tokens_per_s", json!(null)),
    ] {
        assert_eq!(group.get(field), Some(&value), "{field} of {}", group["backend"]);
    }
}

#[test]
fn no_requests_give_zero_counts_and_no_rates() {
    let row = total([]);
    assert_eq!((row.requests, row.output_tokens, row.cached_tokens), (0, 0, None));
    let rates = [row.output_tokens_per_s, row.mean_concurrency, row.slo_attainment, row.e2e_ms.p99];
    assert_eq!(rates, [None; 4]);
}

#[test]
fn attainment_holds_at_exactly_the_strictest_percentile() {
    let held = |percentile, met| {
        let slo = Slo { percentile, ..Slo::default() };
        let miss = Record { slo, ..request(0, Outcome::Error, Verdict::Missed) };
        total(std::iter::repeat_n(success(), met).chain([miss])).slo_held
    };
    assert_eq!([held(99.9, 999), held(99.9, 998)], [Some(true), Some(false)]);
    assert_eq!([held(50.0, 99), held(50.0, 98)], [Some(true), Some(false)]);
}

#[test]
fn the_slo_is_undecided_only_if_unjudged_cancels_could_turn_it() {
    let held = |met, missed, outcome| {
        let miss = request(0, Outcome::Error, Verdict::Missed);
        let judged = std::iter::repeat_n(success(), met).chain(std::iter::repeat_n(miss, missed));
        total(judged.chain([request(0, outcome, Verdict::Unjudged)])).slo_held
    };
    let left = [(99, 0), (98, 0), (0, 0), (98, 1)].map(|it| held(it.0, it.1, Outcome::Cancelled));
    assert_eq!(left, [Some(true), None, None, Some(false)]);
    assert_eq!(held(1, 0, Outcome::Ok), Some(true));
}
