//! A page for a terminal, and as Markdown.

use comfy_table::{CellAlignment, Table, presets};

use super::{Page, Sheet};

const WIDTH: usize = 100;

impl Page {
    /// It ends in a newline.
    pub fn to_text(&self) -> String {
        let finding =
            |finding: &crate::Finding| wrap("- ", &finding.text) + &wrap("  ", &finding.evidence);
        let findings: String = self.findings.iter().map(finding).collect();
        let notes: String = self.notes.iter().map(|note| wrap("", note)).collect();
        let fact = |(label, text): &(&str, String)| wrap(&format!("{label:<8} "), text);
        let facts: String = self.front.facts.iter().map(fact).collect();
        let tables = self
            .sheets
            .iter()
            .chain(&self.front.sheets)
            .map(|sheet| format!("{}\n{}\n", printable(&sheet.title), table(sheet)));
        let findings = (!findings.is_empty()).then(|| format!("Findings\n{findings}"));
        // What matters most comes last, where a terminal leaves it in view.
        let parts = [facts].into_iter().chain(tables).chain([notes]).chain(findings);
        parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
    }

    pub fn to_markdown(&self) -> String {
        let mut text = format!("# {}\n\n", literal(&self.title));
        let definition = |term: &str, text: &str| format!("**{term}:** {}\n\n", literal(text));
        text.extend(self.front.facts.iter().map(|(label, fact)| definition(label, fact)));
        for finding in &self.findings {
            text += &format!("- **{}** {}\n", literal(&finding.text), literal(&finding.evidence));
        }
        if let Some(folder) = &self.chart_folder {
            for chart in &self.charts {
                text += &format!("\n![{}](<{}/{}>)\n", chart.title, literal(folder), chart.file);
            }
        }
        let line = |cells: &[String]| {
            format!(
                "| {} |\n",
                cells.iter().map(|cell| literal(cell)).collect::<Vec<_>>().join(" | ")
            )
        };
        for sheet in self.front.sheets.iter().chain(&self.sheets) {
            let headings: Vec<_> =
                sheet.headings.iter().map(|heading| heading.replace('\n', " ")).collect();
            let rule = "|---".repeat(sheet.name_columns)
                + &"|--:".repeat(headings.len() - sheet.name_columns);
            text += &format!("\n## {}\n\n{}{rule}|\n", literal(&sheet.title), line(&headings));
            text.extend(sheet.rows.iter().map(|row| line(row)));
        }
        text.extend(self.notes.iter().map(|note| format!("\n{}\n", literal(note))));
        if !self.front.terms.is_empty() {
            text += "\n## Terms\n\n";
            text.extend(self.front.terms.iter().map(|(term, meaning)| definition(term, meaning)));
        }
        text
    }
}

fn table(sheet: &Sheet) -> String {
    let is_tall = sheet.headings.iter().any(|heading| heading.contains('\n'));
    let heading = |text: &String| match text.split_once('\n') {
        Some((first, second)) => format!("{}\n{}", printable(first), printable(second)),
        None => format!("{}{}", if is_tall { "\n" } else { "" }, printable(text)),
    };
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(sheet.headings.iter().map(heading));
    table.add_rows(sheet.rows.iter().map(|row| row.iter().map(|cell| printable(cell))));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((if index == 0 { 0 } else { 2 }, 0));
        if index >= sheet.name_columns {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

fn wrap(first_indent: &str, text: &str) -> String {
    let indent = " ".repeat(first_indent.len());
    let options =
        textwrap::Options::new(WIDTH).initial_indent(first_indent).subsequent_indent(&indent);
    let options = options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(&printable(text), options) + "\n"
}

/// Backends choose model names, and must not be able to steer the operator's terminal with them.
pub(super) fn printable(name: &str) -> String {
    let mut text = String::new();
    for c in name.chars() {
        let reorders_text = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders_text {
            text.extend(c.escape_default());
        } else {
            text.push(c);
        }
    }
    text
}

fn literal(text: &str) -> String {
    let escaped = |c: char| "\\`*_[]<>|~&#!$".contains(c).then_some('\\').into_iter().chain([c]);
    printable(text).chars().flat_map(escaped).collect()
}
