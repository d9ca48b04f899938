//! What a reader of a published benchmark needs.

use super::*;

#[test]
fn the_page_says_how_it_was_measured_and_its_charts_stand_alone() {
    let (mut file, sandbox) = (released_with(&[1.0, 1.1, 0.9]), Sandbox::new());
    file["targets"][0]["name"] = "<b>&".into();
    file["runs"].as_array_mut().unwrap().iter_mut().for_each(|run| run["target"] = "<b>&".into());
    sandbox.write("r.json", &file.to_string());
    let [html, markdown] = ["html", "markdown --charts img"]
        .map(|format| sandbox.run(&format!("bench compare r.json --format {format}"), 0));
    for part in [
        "2026-12-25T09:52:30Z",
        "tailwise bench --url",
        "after 3 of warm-up; seed 0",
        "TTFT 2000 ms, TPOT 100 ms, for 99% of requests",
        "requests a second",
        "goodput",
        "Speed for each user against total",
    ] {
        assert_has(&html, part);
        assert_has(&markdown, part);
    }
    assert!(html.contains(r#"download="frontier.svg""#) && !html.contains("<b>&"));
    assert_has(&markdown, "](<img/frontier.svg>)");
    let chart = std::fs::read_to_string(sandbox.path("img/frontier.svg")).unwrap();
    for part in ["<svg xmlns=", ".s0 {", r#"class="error-bar""#, ">&lt;b&gt;&amp;</text>"] {
        assert_has(&chart, part);
    }
}

#[test]
fn goodput_leaves_out_misses_and_the_csv_says_what_was_measured() {
    let (mut file, sandbox) = (released_with(&[1.0]), Sandbox::new());
    file["runs"][0]["requests"][0]["ttft_ms"] = 2500.into();
    sandbox.write("r.json", &file.to_string());
    let csv = sandbox.run("bench compare r.json --format csv", 0);
    let mut rows = csv::Reader::from_reader(csv.as_bytes());
    let row: std::collections::HashMap<String, String> =
        rows.deserialize().next().unwrap().unwrap();
    assert_eq!([&row["engine"], &row["quantization"]], ["ollama", "Q8_0"]);
    // From the first request's start to the last one's end.
    let seconds = (224.25 + 73.432 - 0.247) / 1e3;
    for (column, requests) in [("requests_per_s", 4.0), ("goodput_per_s", 3.0)] {
        assert!((row[column].parse::<f64>().unwrap() - requests / seconds).abs() < 1e-3, "{row:?}");
    }
}
