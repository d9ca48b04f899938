//! Prints a benchmark's figures, and saves its charts.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tailwise_analysis::present::{Page, write_rows};
use tailwise_bench::Summary;

use crate::report::Format;
use crate::select::print;

#[derive(clap::Args)]
pub struct Output {
    /// What is under test, and so may differ: engine, version, weights, quantization, revision, template, sampling, context, slots, cache, hardware or a label's key [default: engine]
    #[arg(long, value_name = "FACTOR,...", value_delimiter = ',')]
    pub vary: Vec<String>,
    /// How to print the figures
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
    /// Save each chart there as an SVG file, which Markdown then shows
    #[arg(long, value_name = "FOLDER")]
    charts: Option<PathBuf>,
}

impl Output {
    pub fn show(&self, summary: &Summary) -> anyhow::Result<()> {
        let chart_folder = self.charts.as_ref().map(|folder| folder.display().to_string());
        let page = || Page { chart_folder, ..summary.to_page() };
        match self.format {
            Format::Csv => print(|out| Ok(write_rows(out, summary.rows())?))?,
            format => format.print(summary, &[], page)?,
        }
        let Some(folder) = &self.charts else { return Ok(()) };
        save_charts(summary, folder).with_context(|| format!("cannot write {}", folder.display()))
    }
}

fn save_charts(summary: &Summary, folder: &Path) -> std::io::Result<()> {
    fs::create_dir_all(folder)?;
    summary.charts().iter().try_for_each(|chart| fs::write(folder.join(chart.file), chart.to_svg()))
}
