//! How each figure changed from one result to another, with its interval.
//!
//! A repeat of each result had the same lengths and arrivals, so the two are compared repeat by
//! repeat. All sums are of the *loss*: a change with its sign turned so that more is worse. It is a
//! logarithm for an amount, and a plain difference for a share.

use distrs::Normal;
use serde::Serialize;
use tailwise_analysis::Row;
use tailwise_analysis::present::{Sheet, figure, percent};

use crate::interval::{Interval, Noise, mean};
use crate::measured::{Measured, Point, ttft_p99};
use crate::search::Search;

/// Each end of a row's interval is then a 95% bound, as in a test of equivalence.
const ALPHA: f64 = 0.1;
/// For the intervals of all rows together. Only one end can fail a gate, so the chance that any row
/// is called worse when none is comes to half of this.
const FAMILY_ALPHA: f64 = 0.04;
/// Rises of up to these many milliseconds are within a client's own jitter, whatever the limit.
pub(crate) const TTFT_JITTER_MS: f64 = 10.0;
pub(crate) const TPOT_JITTER_MS: f64 = 0.5;
const ALL_LOADS: &str = "all";

#[derive(Clone, Copy)]
enum Scale {
    /// More is better.
    Rate,
    /// Less is better. It holds the milliseconds of a rise that never count.
    Latency(f64),
    /// Of the requests; more is better.
    Share,
}

type Pick = fn(&Row) -> Option<f64>;

const FIGURES: [(&str, Scale, Pick); 6] = [
    ("output tok/s", Scale::Rate, |row| row.output_tokens_per_s),
    ("TTFT ms p50", Scale::Latency(TTFT_JITTER_MS), |row| row.ttft_ms.p50),
    (TAIL, Scale::Latency(TTFT_JITTER_MS), ttft_p99),
    ("TPOT ms p50", Scale::Latency(TPOT_JITTER_MS), |row| row.tpot_ms.p50),
    ("SLO attainment", Scale::Share, |row| row.slo_attainment),
    ("successes", Scale::Share, |row| Some(row.ok as f64 / row.requests as f64)),
];
/// It rests on a request or two of each run, so it can show a regression but seldom rule one out.
const TAIL: &str = "TTFT ms p99";

/// One figure of one target at one load, or at all of them together.
#[derive(Serialize)]
pub(crate) struct Change {
    pub backend: String,
    pub load: String,
    pub figure: &'static str,
    pub base: f64,
    pub new: f64,
    /// As a share of `base`, or for a share, as the difference.
    pub change: f64,
    /// Of 90%; `None` with one repeat.
    pub interval: Option<Interval>,
    /// `None` without a limit.
    pub verdict: Option<Verdict>,
    /// The gate cannot pass unless its verdict is `within`.
    #[serde(skip)]
    pub must_be_within: bool,
    #[serde(skip)]
    is_share: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    /// Its interval is inside the limit.
    Within,
    /// Its interval is on both sides of the limit.
    Open,
    /// It got worse, and probably by more than the limit.
    Suspect,
    /// It is past the limit, even allowing for how many rows there are.
    Worse,
}

/// One figure at one load: the base's value and the new one, for each repeat.
struct Repeats {
    load: String,
    values: Vec<[f64; 2]>,
    /// In all repeats of one side.
    requests: f64,
    /// The loss that is inside any limit.
    jitter: f64,
}

/// One figure of one target, at each load that has it.
struct Series<'a> {
    backend: &'a str,
    figure: &'static str,
    scale: Scale,
    loads: Vec<Repeats>,
}

/// `limit` is the share by which a figure may get worse.
pub(crate) fn between(pairs: &[[&Measured; 2]], limit: Option<f64>) -> Vec<Change> {
    let all: Vec<_> = pairs.iter().flat_map(|[base, new]| Series::all_of(base, new)).collect();
    // Bonferroni's correction: each row is one more chance to fail by luck.
    let rows: usize = all.iter().map(|it| it.loads.len() + usize::from(it.loads.len() > 1)).sum();
    all.iter().flat_map(|series| series.changes(limit, FAMILY_ALPHA / rows as f64)).collect()
}

impl<'a> Series<'a> {
    fn all_of(base: &Measured, new: &'a Measured) -> Vec<Self> {
        let backend = &new.target;
        if !base.searches.is_empty() || !new.searches.is_empty() {
            // Where no rate held, the lowest that failed is more than the truth.
            let rate = |search: &Search| search.failed.map(|failed| search.held.unwrap_or(failed));
            let searches = base.searches.iter().zip(&new.searches);
            let values: Option<Vec<_>> =
                searches.map(|(a, b)| Some([rate(a)?, rate(b)?])).collect();
            let series = values.filter(|values| !values.is_empty()).map(|values| {
                let loads =
                    vec![Repeats { load: "search".into(), values, requests: 0.0, jitter: 0.0 }];
                Self { backend, figure: "highest req/s", scale: Scale::Rate, loads }
            });
            return Vec::from_iter(series);
        }
        let series = |(figure, scale, pick): (_, Scale, Pick)| {
            let repeats = |(base, new): (&Point, &Point)| {
                let rows = base.repeats.iter().zip(&new.repeats);
                let values: Vec<_> =
                    rows.map(|(a, b)| Some([pick(a)?, pick(b)?])).collect::<Option<_>>()?;
                let requests = (new.repeats[0].requests * values.len() as u64) as f64;
                let is_usable = values.iter().all(|both| scale.loss(*both).is_finite());
                let (load, jitter) = (new.short_load().into(), scale.jitter(&values));
                is_usable.then_some(Repeats { load, values, requests, jitter })
            };
            let loads: Vec<_> = base.points_shared_with(new).filter_map(repeats).collect();
            let mut values = loads.iter().flat_map(|load| &load.values).flatten();
            // That every request succeeded in both results needs no rows.
            let is_telling = values.any(|value| !matches!(scale, Scale::Share) || *value < 1.0);
            is_telling.then_some(Self { backend, figure, scale, loads })
        };
        FIGURES.into_iter().filter_map(series).collect()
    }

    fn changes(&self, limit: Option<f64>, family_alpha: f64) -> Vec<Change> {
        let mut changes = self.rows(&self.loads, limit, family_alpha);
        if self.loads.len() > 1 {
            changes.extend(self.rows(&[self.at_all_loads()], limit, family_alpha));
        }
        if let Some(overall) = changes.last_mut() {
            overall.must_be_within = self.figure != TAIL;
        }
        changes
    }

    fn at_all_loads(&self) -> Repeats {
        let of_repeat = |repeat: usize| {
            let values = self.loads.iter().map(|load| load.values.get(repeat).copied());
            Some(self.scale.means(&values.collect::<Option<Vec<_>>>()?))
        };
        // The mean of shares is as unsure as one share of the harmonic mean of their counts.
        let inverses: f64 = self.loads.iter().map(|load| load.requests.recip()).sum();
        let requests = (self.loads.len() as f64).powi(2) / inverses;
        // The same milliseconds weigh most at the lightest load, which the mean latency would hide.
        let jitter = mean(&self.loads.iter().map(|load| load.jitter).collect::<Vec<_>>());
        let values = (0..).map_while(of_repeat).collect();
        Repeats { load: ALL_LOADS.into(), values, requests, jitter }
    }

    /// The noise is judged from all of `loads` together.
    fn rows(&self, loads: &[Repeats], limit: Option<f64>, family_alpha: f64) -> Vec<Change> {
        let scale = self.scale;
        let losses: Vec<Vec<_>> = loads
            .iter()
            .map(|load| load.values.iter().map(|it| scale.loss(*it)).collect())
            .collect();
        let all: Vec<_> = losses.iter().map(Vec::as_slice).collect();
        let noises = [ALPHA, family_alpha].map(|alpha| (alpha, Noise::of(&all, alpha)));
        let row = |(load, losses): (&Repeats, &Vec<f64>)| {
            let ([base, new], loss) = (scale.means(&load.values), mean(losses));
            // A few repeats of a share can agree by chance, so it is at least as unsure as a count.
            let least_error = match scale {
                Scale::Share => ((base * (1.0 - base) + new * (1.0 - new)) / load.requests).sqrt(),
                _ => 0.0,
            };
            let half_width = |(alpha, noise): &(f64, Noise)| {
                let least = Normal::ppf(1.0 - alpha / 2.0, 0.0, 1.0) * least_error;
                noise.half_width(losses, losses.len()).max(least)
            };
            let widths = (losses.len() > 1).then(|| noises.each_ref().map(half_width));
            let interval = widths.map(|[width, _]| {
                let [a, b] = [loss - width, loss + width].map(|loss| scale.change(loss));
                Interval { estimate: scale.change(loss), low: a.min(b), high: a.max(b) }
            });
            Change {
                backend: self.backend.into(),
                load: load.load.clone(),
                figure: self.figure,
                base,
                new,
                change: scale.change(loss),
                interval,
                verdict: limit
                    .map(|limit| Verdict::of(loss, widths, scale.allowed(limit).max(load.jitter))),
                must_be_within: false,
                is_share: matches!(scale, Scale::Share),
            }
        };
        loads.iter().zip(&losses).map(row).collect()
    }
}

impl Verdict {
    /// `widths` are half those of the row's own interval, and of the one that allows for all rows.
    fn of(loss: f64, widths: Option<[f64; 2]>, allowed: f64) -> Self {
        match widths {
            Some([_, wide]) if loss - wide > allowed => Self::Worse,
            Some([own, _]) if loss + own <= allowed => Self::Within,
            Some([own, wide]) if loss - own > allowed || loss > allowed.max(wide) => Self::Suspect,
            _ => Self::Open,
        }
    }
}

impl Scale {
    fn loss(self, [base, new]: [f64; 2]) -> f64 {
        match self {
            Self::Rate => (base / new).ln(),
            Self::Latency(_) => (new / base).ln(),
            Self::Share => base - new,
        }
    }

    fn change(self, loss: f64) -> f64 {
        match self {
            Self::Rate => (-loss).exp_m1(),
            Self::Latency(_) => loss.exp_m1(),
            Self::Share => (-loss).clamp(-1.0, 1.0),
        }
    }

    /// The greatest loss that is inside `limit`.
    fn allowed(self, limit: f64) -> f64 {
        match self {
            Self::Rate => -(-limit).ln_1p(),
            Self::Latency(_) => limit.ln_1p(),
            Self::Share => limit,
        }
    }

    fn jitter(self, values: &[[f64; 2]]) -> f64 {
        match self {
            Self::Latency(ms) => (ms / self.means(values)[0]).ln_1p(),
            _ => 0.0,
        }
    }

    /// Of each side. It is the geometric mean for an amount, whose noise scales with it.
    fn means(self, values: &[[f64; 2]]) -> [f64; 2] {
        [0, 1].map(|side| {
            let values = values.iter().map(|both| both[side]);
            match self {
                Self::Share => mean(&values.collect::<Vec<_>>()),
                _ => mean(&values.map(f64::ln).collect::<Vec<_>>()).exp(),
            }
        })
    }
}

impl Change {
    pub fn describe(&self) -> String {
        let Self { backend, figure, .. } = self;
        let load = if self.load == ALL_LOADS { "all loads" } else { &self.load };
        let [.., change, interval] = self.cells();
        let interval = self.interval.map(|_| format!(" ({interval})")).unwrap_or_default();
        format!("{backend}, {load}: {figure} {change}{interval}")
    }

    /// The base, the new value, the change and its interval.
    fn cells(&self) -> [String; 4] {
        let value = |value| if self.is_share { percent(value) } else { figure(Some(value)) };
        let unit = if self.is_share { " points" } else { "%" };
        let signed = |change: f64| format!("{:+.1}", 100.0 * change + 0.0);
        let ends =
            self.interval.map(|it| format!("{} to {}{unit}", signed(it.low), signed(it.high)));
        [value(self.base), value(self.new), signed(self.change) + unit, ends.unwrap_or("-".into())]
    }
}

pub(crate) fn sheet(changes: &[Change], [base, new]: [&str; 2]) -> Option<Sheet> {
    let row = |change: &Change| {
        let names = [&change.backend, change.figure, &change.load].map(String::from);
        let verdict = change.verdict.map(|verdict| format!("{verdict:?}").to_lowercase());
        names.into_iter().chain(change.cells()).chain(verdict).collect()
    };
    let headings = ["backend", "figure", "load", "base", "new", "change", "90% interval"];
    let verdict = changes.first()?.verdict.map(|_| "verdict");
    Some(Sheet {
        title: format!("Changes from {base} to {new}"),
        headings: headings.into_iter().chain(verdict).map(Into::into).collect(),
        name_columns: 3,
        rows: changes.iter().map(row).collect(),
    })
}
