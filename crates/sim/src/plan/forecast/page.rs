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
            let context = it.context.map_or("-".into(), |tokens| tokens.to_string());
            let sizes =
                [it.slots.to_string(), it.kv_tokens.to_string(), context, percent(it.fit_error)];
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
            "context",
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
        page.add_rows("", [&self.recorded, &self.replayed].into_iter().chain(&self.forecast));
        let withheld = self.withheld.iter().map(|why| Finding {
            kind: "withheld",
            text: "Part of the forecast is withheld.".into(),
            evidence: why.clone(),
        });
        let findings = [
            Some(self.verdict()),
            self.refusals(),
            self.highest_rate(),
            self.bound(),
            Some(self.accuracy()),
        ];
        page.findings = findings.into_iter().flatten().chain(withheld).collect();
        page
    }

    fn verdict(&self) -> Finding {
        let (kind, verdict) = match self.holds {
            Some(true) => ("slo_held", "In simulation the SLO holds"),
            Some(false) => ("slo_failed", "In simulation the SLO does not hold"),
            None => ("undecided", "The records do not tell whether the SLO holds"),
        };
        let evidence = match (&self.forecast, self.holds) {
            (Some(row), Some(false)) if row.slo_held == Some(true) => {
                "The recorded requests meet it, but in a longer run a queue builds up.".into()
            }
            (Some(row), _) => format!(
                "{} of {} requests meet it, at {}.",
                row.slo_met,
                row.requests,
                in_context(row)
            ),
            (None, Some(false)) => "It fails even if larger batches cost no time.".into(),
            (None, _) => "See below for what is not known.".into(),
        };
        Finding {
            kind,
            text: format!("{verdict} at {} requests a second.", figure(Some(self.rate))),
            evidence,
        }
    }

    fn refusals(&self) -> Option<Finding> {
        let row = self.forecast.as_ref().filter(|row| row.client_errors > 0)?;
        Some(Finding {
            kind: "too_long",
            text: format!("{} of {} requests would be refused.", row.client_errors, row.requests),
            evidence: "No backend of this fleet has the context for them. They count as misses."
                .into(),
        })
    }

    fn highest_rate(&self) -> Option<Finding> {
        let rate = self.capacity.or(self.capacity_at_least).filter(|rate| *rate > 0.0)?;
        let bound = if self.capacity.is_some() { "" } else { "at least " };
        Some(Finding {
            kind: "capacity",
            text: format!(
                "This fleet would hold the SLO up to {bound}{} requests a second.",
                figure(Some(rate))
            ),
            evidence: format!(
                "That is {} times the recorded traffic, with the same bursts and lengths.",
                figure(Some(rate / self.recorded_rate))
            ),
        })
    }

    fn bound(&self) -> Option<Finding> {
        let (capacity, ceiling) = self.capacity.zip(self.ceiling)?;
        Some(Finding {
            kind: "ceiling",
            text: format!(
                "No routing could take it past about {} requests a second.",
                figure(Some(ceiling))
            ),
            evidence: format!(
                "That needs even arrivals, full batches and one shared cache. The capacity is {} of it.",
                percent(capacity / ceiling)
            ),
        })
    }

    fn accuracy(&self) -> Finding {
        let error = |(field, name, pick): &Figure| match *field {
            "slo_attainment" => {
                let points = (pick(&self.replayed)? - pick(&self.recorded)?) * 100.0;
                Some(format!("{name} {points:+.0} points"))
            }
            _ => Some(format!("{name} {:+.0}%", self.errors[field]? * 100.0)),
        };
        Finding {
            kind: "forecast_error",
            text: "The forecast is as good as its replay of the recorded period.".into(),
            evidence: format!(
                "Its errors there: {}.",
                COMPARED.iter().filter_map(error).collect::<Vec<_>>().join(", ")
            ),
        }
    }
}
