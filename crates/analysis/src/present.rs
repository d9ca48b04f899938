//! Figures for people: one page of findings, tables and charts, as text, Markdown or HTML.

mod chart;
mod csv;
mod front;
mod html;
mod plot;
mod sheet;
mod spill;
mod text;

use crate::{Curve, Finding, Report, Scope};
pub use chart::Chart;
pub use csv::{spreadsheet_cell, write_rows};
pub use front::Front;
pub use plot::{Axis, Dot, plot};
pub use sheet::{Sheet, sheets};

const UNOBSERVED: &str = "-";

#[derive(Default)]
pub struct Page {
    pub title: String,
    pub front: Front,
    pub findings: Vec<Finding>,
    /// Only HTML draws them.
    pub curves: Vec<Curve>,
    /// They share their series. HTML draws them, and Markdown shows their files.
    pub charts: Vec<Chart>,
    /// Where the charts' files were saved, if they were.
    pub chart_folder: Option<String>,
    pub sheets: Vec<Sheet>,
    pub notes: Vec<String>,
}

impl Report {
    pub fn to_page(&self) -> Page {
        let mut page = Page { title: "Tailwise report".into(), ..Page::default() };
        page.findings.clone_from(&self.findings);
        if self.total.requests == 0 {
            if self.scope != Scope::default() {
                page.front.facts = self.scope.facts();
            }
            page.front.sheets = spill::sheets(self.spills());
            page.notes.push("No recorded request is in this period and passes the filters.".into());
            return page;
        }
        page.front = Front::of(self);
        page.add_rows("", self.groups.iter().chain([&self.total]));
        page.explain_marks(self.summaries.iter().map(|summary| &summary.row));
        page.sheets.extend(sheet::labels(&self.curves));
        page.add_curves(&self.curves);
        page.notes.extend(self.notes());
        page
    }

    /// Why figures are missing or rough, and how to get them.
    fn notes(&self) -> impl Iterator<Item = String> {
        let Self { scope, total, .. } = self;
        let is_partly_priced = total.cost.is_none() && total.priced_cost.is_some();
        let notes = [
            (
                scope.from_rollups,
                "Some of this comes from rollups. Counts, tokens and costs are exact. Percentiles are within 0.8%, and left out for months that have no hourly rollups.",
            ),
            (
                is_partly_priced,
                "A row with unpriced requests has no whole cost: their model had no price at the time.",
            ),
        ];
        let withheld = self.token_cost.as_ref().and_then(|cost| cost.withheld);
        let newest = scope.curves_of_newest.map(|newest| {
            format!(
                "Curves, and findings about backends and misses, need records. They are of the last \
                 {newest} of the period's {} requests. --exact reads every record that is left.",
                total.requests
            )
        });
        (notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.into()))
            .chain(newest)
            .chain(withheld.map(|why| format!("The cost of a million tokens is not given: {why}.")))
    }
}

impl Page {
    /// `qualifier` ends the title of each of their tables.
    pub fn add_rows<'a>(
        &mut self,
        qualifier: &str,
        rows: impl Iterator<Item = &'a crate::Row> + Clone,
    ) {
        self.sheets.extend(sheets(qualifier, rows.clone()));
        self.explain_marks(rows);
    }

    fn add_curves(&mut self, curves: &[Curve]) {
        self.sheets.extend(sheet::of_curves(curves));
        self.explain_marks(curves.iter().flat_map(|curve| &curve.points));
        self.curves = curves.to_vec();
    }

    fn explain_marks<'a>(&mut self, mut rows: impl Iterator<Item = &'a crate::Row> + Clone) {
        let marks = [
            (
                rows.clone().any(|row| row.estimated_requests > 0),
                "~ Includes estimates: the engine gave no token count for some requests.",
            ),
            (
                rows.any(|row| !row.few_samples.is_empty()),
                "* Under 100 samples: too few for a P99, which is then about the worst seen.",
            ),
        ];
        for (_, note) in marks.iter().filter(|(is_used, _)| *is_used) {
            if !self.notes.iter().any(|known| known == note) {
                self.notes.push((*note).into());
            }
        }
    }
}

pub fn figure(value: Option<f64>) -> String {
    match value {
        None => UNOBSERVED.into(),
        Some(value @ ..1.0) => format!("{value:.2}"),
        Some(value @ ..100.0) => format!("{value:.1}"),
        Some(value) => format!("{value:.0}"),
    }
}

/// For money and hours: to the hundredth, or to three digits if it is less than 1.
pub(crate) fn amount(value: f64) -> String {
    let digits = if value > 0.0 { (2.0 - value.log10().floor()).clamp(2.0, 9.0) } else { 2.0 };
    format!("{value:.*}", digits as usize)
}

pub fn percent(share: f64) -> String {
    format!("{:.*}%", usize::from(share > 0.0 && share < 0.1), share * 100.0)
}

pub(crate) fn level(concurrency: f64) -> String {
    format!("{:.0}", concurrency.max(1.0))
}
