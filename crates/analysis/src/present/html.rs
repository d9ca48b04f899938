//! A page as one HTML file that runs no script and loads nothing.

use super::chart::{CHARTS, chart, legend};
use super::text::printable;
use super::{Page, Sheet};
use crate::curve::busiest;

impl Page {
    pub fn to_html(&self) -> String {
        let title = escape(&self.title);
        let mut html = format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <title>{title}</title>\n<style>\n{}</style>\n<h1>{title}</h1>\n",
            include_str!("page.css")
        );
        if !self.findings.is_empty() {
            html += "<h2>Findings</h2>\n<ul class=\"findings\">\n";
            for it in &self.findings {
                let (text, evidence) = (escape(&it.text), escape(&it.evidence));
                html += &format!("<li class=\"{}\"><b>{text}</b> {evidence}</li>\n", it.kind);
            }
            html += "</ul>\n";
        }
        let curves = busiest(&self.curves);
        let charts: String = CHARTS.iter().filter_map(|kind| chart(kind, &curves)).collect();
        if !charts.is_empty() {
            let which = if curves.len() < self.curves.len() {
                "Only the busiest backends are drawn. "
            } else {
                ""
            };
            html += &format!(
                "<h2>As load grows</h2>\n<p>{which}A hollow point missed the SLO. Point at one for \
                 its figures.</p>\n{}<div class=\"charts\">\n{charts}</div>\n",
                legend(&curves)
            );
        }
        html.extend(self.sheets.iter().map(table));
        html.extend(self.notes.iter().map(|note| format!("<p>{}</p>\n", escape(note))));
        html + "</html>\n"
    }
}

fn table(sheet: &Sheet) -> String {
    let line = |tag: &str, cells: &[String]| {
        let cell = |(at, text): (usize, &String)| {
            let class = if at < sheet.name_columns { " class=\"name\"" } else { "" };
            format!("<{tag}{class}>{}</{tag}>", escape(text))
        };
        format!("<tr>{}</tr>\n", cells.iter().enumerate().map(cell).collect::<String>())
    };
    let headings: Vec<_> =
        sheet.headings.iter().map(|heading| heading.replace('\n', " ")).collect();
    let rows: String = sheet.rows.iter().map(|row| line("td", row)).collect();
    let (title, headings) = (escape(&sheet.title), line("th", &headings));
    format!("<h2>{title}</h2>\n<div class=\"wide\"><table>\n{headings}{rows}</table></div>\n")
}

pub(super) fn escape(text: &str) -> String {
    printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}
