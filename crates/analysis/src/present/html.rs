//! A page as one HTML file that runs no script and loads nothing.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::{self, Chart};
use super::text::printable;
use super::{Page, Sheet};
use crate::curve::busiest;

const CONTENT_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

impl Page {
    pub fn to_html(&self) -> String {
        let title = printable(&self.title);
        let drawn = busiest(&self.curves);
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(CONTENT_POLICY);
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) (PreEscaped(chart::STYLE)) }
                h1 { (title) }
                (definitions(&self.front.facts))
                @if !self.findings.is_empty() {
                    h2 { "Findings" }
                    ul.findings {
                        @for finding in &self.findings {
                            li class=(finding.kind) {
                                b { (printable(&finding.text)) } " " (printable(&finding.evidence))
                            }
                        }
                    }
                }
                @for sheet in &self.front.sheets { (table(sheet)) }
                (charts(&chart::of_curves(&drawn), drawn.len() < self.curves.len()))
                (charts(&self.charts, false))
                @for sheet in &self.sheets { (table(sheet)) }
                @for note in &self.notes { p { (printable(note)) } }
                @if !self.front.terms.is_empty() { h2 { "Terms" } }
                (definitions(&self.front.terms))
            }
        };
        page.into_string() + "\n"
    }
}

fn definitions(list: &[(&str, impl AsRef<str>)]) -> Markup {
    html! {
        @if !list.is_empty() {
            dl { @for (term, text) in list { dt { (term) } dd { (printable(text.as_ref())) } } }
        }
    }
}

fn charts(charts: &[Chart], leaves_some_out: bool) -> Markup {
    html! {
        @if let Some(first) = charts.first() {
            h2 { "Charts" }
            p {
                @if leaves_some_out { "Only the busiest backends are drawn. " }
                (chart::marks(charts)) " Point at a dot for its figures."
            }
            (first.legend())
            div.charts { @for chart in charts { (chart.figure()) } }
        }
    }
}

fn table(sheet: &Sheet) -> Markup {
    let class = |column: usize| (column < sheet.name_columns).then_some("name");
    html! {
        h2 { (printable(&sheet.title)) }
        div.wide {
            table {
                tr {
                    @for (column, heading) in sheet.headings.iter().enumerate() {
                        th class=[class(column)] { (printable(&heading.replace('\n', " "))) }
                    }
                }
                @for row in &sheet.rows {
                    tr {
                        @for (column, cell) in row.iter().enumerate() {
                            td class=[class(column)] { (printable(cell)) }
                        }
                    }
                }
            }
        }
    }
}
