use tailwise_analysis::present::{Page, Sheet, figure, percent};
use tailwise_analysis::{Finding, in_context};

use super::{Backend, COMPARED, Figure, Forecast};

impl Forecast {
    pub fn to_page(&self) -> Page {
        let mut page = Page {
            title: "Tailwise forecast (simulated)".into(),
            notes: self.notes.clone(),
            ..Page::default()
        };
        let row = |it: &Backend| {
            let timings = [
                it.delay_ms,
                it.prefill_tokens_per_s,
                it.step_ms,
                it.per_sequence_ms,
                it.per_1k_context_ms,
            ];
            let sizes = [it.slots.to_string(), it.kv_tokens.to_string(), percent(it.fit_error)];
            [it.name.clone(), it.count.to_string()]
                .into_iter()
                .chain(timings.map(|it| figure(Some(it))))
                .chain(sizes)
                .collect()
        };
        let headings = [
            "backend",
            "count",
            "delay\nms",
            "prefill\ntok/s",
            "step\nms",
            "ms a\nstream",
            "ms a 1k\ncontext",
            "slots",
            "KV\ntokens",
            "fit\nerror",
        ];
        let (headings, rows) =
            (headings.map(Into::into).into(), self.backends.iter().map(row).collect());
        page.sheets.push(Sheet {
            title: "The fleet, as fitted".into(),
            headings,
            name_columns: 1,
            rows,
        });
        page.add_rows("", [&self.recorded, &self.replayed, &self.forecast].into_iter());

        let [rate, capacity] = [self.rate, self.capacity].map(|it| figure(Some(it)));
        let holds = self.forecast.slo_held == Some(true);
        let error = |(field, name, pick): &Figure| match *field {
            "slo_attainment" => {
                let points = (pick(&self.replayed)? - pick(&self.recorded)?) * 100.0;
                Some(format!("{name} {points:+.0} points"))
            }
            _ => Some(format!("{name} {:+.0}%", self.errors[field]? * 100.0)),
        };
        page.findings = vec![
            Finding {
                kind: if holds { "slo_held" } else { "slo_failed" },
                text: format!(
                    "In simulation the SLO {} at {rate} requests a second.",
                    if holds { "holds" } else { "does not hold" }
                ),
                evidence: format!(
                    "{} of {} requests meet it, at {}.",
                    self.forecast.slo_met,
                    self.forecast.requests,
                    in_context(&self.forecast)
                ),
            },
            Finding {
                kind: "capacity",
                text: format!("This fleet would hold the SLO up to {capacity} requests a second."),
                evidence: format!(
                    "That is {} times the recorded traffic, with the same bursts and lengths.",
                    figure(Some(self.capacity / self.recorded_rate))
                ),
            },
            Finding {
                kind: "forecast_error",
                text: "The forecast is as good as its replay of the recorded period.".into(),
                evidence: format!(
                    "Its errors there: {}.",
                    COMPARED.iter().filter_map(error).collect::<Vec<_>>().join(", ")
                ),
            },
        ];
        page
    }
}
