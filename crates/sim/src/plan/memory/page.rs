use tailwise_analysis::Finding;
use tailwise_analysis::present::{Page, Sheet, percent};

use super::{Memory, WeightsSource};

const MIB: f64 = (1u64 << 20) as f64;
const GIB: f64 = (1u64 << 30) as f64;

impl Memory {
    pub fn to_page(&self) -> Page {
        let weights = match self.weights_source {
            WeightsSource::Config => "weights, from the config",
            WeightsSource::Files => "weights, from the files",
            WeightsSource::Flag => "weights, as given",
        };
        let parts = [
            (weights, self.weights_bytes),
            ("KV cache", self.kv_cache_bytes),
            ("activations and runtime", self.overhead_bytes),
            ("headroom", self.headroom_bytes),
            ("GPU memory", self.total_bytes),
        ];
        let rows = parts.map(|(name, bytes)| {
            let share = bytes as f64 / self.total_bytes as f64;
            vec![name.into(), format!("{:.1}", bytes as f64 / GIB), percent(share)]
        });
        let Self { requests, context, .. } = *self;
        let parameters = self
            .parameters
            .map(|count| format!("It has {:.2} billion parameters. ", count as f64 / 1e9));
        let per_request = match self.kv_bytes_per_request as f64 {
            bytes if bytes < GIB => format!("{:.1} MiB", bytes / MIB),
            bytes => format!("{:.2} GiB", bytes / GIB),
        };
        let finding = Finding {
            kind: if requests > 0 { "slo_held" } else { "slo_failed" },
            text: match requests {
                _ if self.kv_cache_bytes == 0 => "The model does not fit.".into(),
                1 => format!("One request of {context} tokens fits at once."),
                _ => format!("{requests} requests of {context} tokens fit at once."),
            },
            evidence: format!(
                "{}Such a request takes {per_request} of KV cache.",
                parameters.unwrap_or_default()
            ),
        };
        let headings = ["", "GiB", "share"].map(Into::into).into();
        let sheet = Sheet { title: "Memory".into(), headings, name_columns: 1, rows: rows.into() };
        Page {
            title: "Tailwise memory plan".into(),
            findings: vec![finding],
            sheets: vec![sheet],
            notes: self.notes.clone(),
            ..Page::default()
        }
    }
}
