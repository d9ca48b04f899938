//! Backend entries that stand for many servers: a DNS name's addresses, or a file's lines.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use crate::error::Problem;
use crate::files::Files;
use crate::validate::{self, MAX_BACKENDS};
use crate::values::Spelt;
use crate::{Backend, BackendUrl, Config, file};

/// What each host name resolves to.
pub type Addresses = BTreeMap<String, BTreeSet<IpAddr>>;

#[derive(Clone)]
pub(crate) enum Discover {
    Dns,
    File(PathBuf),
}

#[derive(Clone, Debug)]
pub struct Group {
    pub name: String,
    /// Where its members come from, which stays the same as they change.
    pub source: String,
    /// For DNS. A file's members are among the config's backends from the start.
    template: Option<Backend>,
}

impl Spelt for Discover {
    const EXPECTED: &str = "\"dns\" or \"file:PATH\"";

    fn read(text: &str) -> Result<Self, String> {
        match text.strip_prefix("file:") {
            Some(path) if !path.is_empty() => Ok(Self::File(path.into())),
            None if text == "dns" => Ok(Self::Dns),
            _ => Err(format!("write {}", Self::EXPECTED)),
        }
    }
}

impl Group {
    /// The name to resolve, if its members come from DNS.
    pub fn host(&self) -> Option<&str> {
        self.template.as_ref().map(|template| template.url.host.as_str())
    }
}

/// Returns the group, with the members that are known already.
pub(crate) fn validate(
    name: String,
    discover: Discover,
    written: file::Backend,
    files: &Files,
) -> Result<(Group, Vec<Backend>), Problem> {
    let at = |key: &str, fix: String| Problem::new(&["backends", &name, key], fix);
    let Discover::File(path) = discover else {
        let template = validate::backend(name.clone(), written, files)?;
        let source = format!("dns:{}", template.url);
        return Ok((Group { name, source, template: Some(template) }, Vec::new()));
    };
    if written.url.is_some() {
        return Err(at("url", "the file gives the URLs; remove this".into()));
    }
    let urls = read_urls(&path, files).map_err(|fix| at("discover", fix))?;
    let load = |url| {
        validate::backend(name.clone(), file::Backend { url: Some(url), ..written.clone() }, files)
    };
    // With no members yet, validate the entry on a made-up one, so that mistakes show now.
    if let (true, Ok(url)) = (urls.is_empty(), "https://member".parse()) {
        load(url)?;
    }
    let members = urls.into_iter().map(|url| load(url).map(into_member));
    let members = members.collect::<Result<_, _>>()?;
    let source = format!("file:{}", path.display());
    Ok((Group { name, source, template: None }, members))
}

fn read_urls(path: &Path, files: &Files) -> Result<Vec<BackendUrl>, String> {
    let text = String::from_utf8(files.read(path)?)
        .map_err(|_| format!("{path:?} is not UTF-8 text; save it as UTF-8"))?;
    let mut urls = BTreeMap::new();
    let text = tailwise_core::without_bom(&text);
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (line, number) in lines.zip(1..) {
        let line = line.split('#').next().unwrap_or_default().trim();
        if !line.is_empty() {
            let url: BackendUrl =
                line.parse().map_err(|fix| format!("{path:?}, line {number}: {fix}"))?;
            urls.insert(url.short_name(), url);
        }
    }
    Ok(urls.into_values().collect())
}

fn into_member(template: Backend) -> Backend {
    let name = format!("{}/{}", template.name, template.url.short_name());
    Backend { name, group: Some(template.name.clone()), ..template }
}

impl Config {
    /// Adds a backend for each address of each DNS entry, unless one is already there.
    pub fn with_members(mut self, addresses: &Addresses) -> Self {
        let mut taken: HashSet<_> =
            self.backends.iter().map(|backend| backend.url.to_string()).collect();
        for template in self.groups.iter().filter_map(|group| group.template.as_ref()) {
            for address in addresses.get(&template.url.host).into_iter().flatten() {
                let url = BackendUrl { address: Some(*address), ..template.url.clone() };
                if self.backends.len() < MAX_BACKENDS && taken.insert(url.to_string()) {
                    self.backends.push(into_member(Backend { url, ..template.clone() }));
                }
            }
        }
        self
    }

    /// The names of the `[backends]` tables, which models and experiments refer to.
    pub fn entries(&self) -> Vec<&str> {
        let single = self.backends.iter().filter(|backend| backend.group.is_none());
        single
            .map(|backend| &*backend.name)
            .chain(self.groups.iter().map(|group| &*group.name))
            .collect()
    }
}
