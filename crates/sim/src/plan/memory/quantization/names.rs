//! The modules that a quantization config picks: by name, by wildcard, or by `re:` and a regex.

use std::collections::HashSet;

use anyhow::Context;
use fancy_regex::{Regex, escape};

pub struct Names {
    plain: HashSet<String>,
    patterns: Option<Regex>,
}

impl Names {
    pub fn new<'a>(names: impl IntoIterator<Item = &'a str>) -> anyhow::Result<Self> {
        let (mut plain, mut patterns) = (HashSet::new(), Vec::new());
        for name in names {
            if let Some(regex) = name.strip_prefix("re:") {
                patterns.push(format!("(?:{regex})"));
            } else if name.contains('*') {
                let pieces: Vec<_> = name.split('*').map(escape).collect();
                patterns.push(format!(r"{}(?:\.|$)", pieces.join(".*")));
            } else {
                plain.insert(name.trim_matches('.').to_owned());
            }
        }
        let patterns =
            (!patterns.is_empty()).then(|| Regex::new(&format!("^(?:{})", patterns.join("|"))));
        Ok(Self {
            plain,
            patterns: patterns.transpose().context("a module's pattern is not usable")?,
        })
    }

    /// A plain name covers a module if it is any run of the parts of its full name.
    pub fn covers(&self, full_name: &str) -> bool {
        let dots = || full_name.match_indices('.').map(|(at, _)| at);
        let is_named = |start: usize| {
            let mut ends = dots().filter(|end| *end > start).chain([full_name.len()]);
            ends.any(|end| self.plain.contains(&full_name[start..end]))
        };
        !self.plain.is_empty() && dots().map(|at| at + 1).chain([0]).any(is_named)
            || self
                .patterns
                .as_ref()
                .is_some_and(|regex| regex.is_match(full_name).unwrap_or(false))
    }
}
