//! Backends that the admin API has added or removed, over what the file says.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::suggest;
use crate::files::Files;
use crate::validate::{self, MAX_BACKENDS};
use crate::{Backend, Config, Member, file};

#[derive(Clone, Debug, Default)]
pub struct Edits {
    added: BTreeMap<String, Added>,
    removed: BTreeSet<String>,
}

#[derive(Clone, Debug)]
struct Added {
    backend: Backend,
    /// By public name.
    members: Vec<(String, Member)>,
}

/// The backends whose admin edits were dropped, because the config file now covers them.
pub struct Ended {
    pub added: Vec<String>,
    pub removed: Vec<String>,
}

impl Edits {
    /// Adds a backend, or replaces one that was added. `table` has the keys of a
    /// `[backends.NAME]` table, and `models`.
    pub fn add(
        &mut self,
        base: &Config,
        name: &str,
        table: Map<String, Value>,
    ) -> Result<(), String> {
        let added = read(name, table)?;
        check_models(base, &added)?;
        self.added.remove(name);
        let present = self.over(base).backends;
        if present.iter().any(|backend| backend.name == name)
            || base.groups.iter().any(|group| group.name == name)
        {
            return Err(format!(
                "the config file defines {name:?}; change it there, or remove it first"
            ));
        } else if let Some(twin) = present.iter().find(|backend| backend.url == added.backend.url) {
            return Err(format!("{:?} has the same URL, so slots would count twice", twin.name));
        } else if present.len() >= MAX_BACKENDS {
            return Err(format!("there are {MAX_BACKENDS} backends; remove one first"));
        }
        self.added.insert(name.to_owned(), added);
        Ok(())
    }

    /// Restores a stored addition, which was checked when it was made. Call [`Self::rebase`] after.
    pub fn restore(&mut self, name: &str, table: Map<String, Value>) -> Result<(), String> {
        let added = read(name, table)?;
        if let Some((twin, _)) =
            self.added.iter().find(|other| other.1.backend.url == added.backend.url)
        {
            return Err(format!("{twin:?} has the same URL"));
        }
        self.added.insert(name.to_owned(), added);
        Ok(())
    }

    pub fn remove(&mut self, name: &str) {
        if self.added.remove(name).is_none() {
            self.removed.insert(name.to_owned());
        }
    }

    pub fn has_added(&self, name: &str) -> bool {
        self.added.contains_key(name)
    }

    /// The file's backends that are left out.
    pub fn removed(&self) -> impl Iterator<Item = &str> {
        self.removed.iter().map(String::as_str)
    }

    /// Drops the edits that a newly loaded config file makes redundant.
    pub fn rebase(&mut self, base: &Config) -> Ended {
        let is_gone = |name: &String| base.backends.iter().all(|backend| backend.name != *name);
        let removed = self.removed.extract_if(.., is_gone).collect();
        let kept = || base.backends.iter().filter(|backend| !self.removed.contains(&backend.name));
        let in_file = self.added.extract_if(.., |name, added| {
            kept().any(|backend| backend.name == *name || backend.url == added.backend.url)
        });
        Ended { added: in_file.map(|(name, _)| name).collect(), removed }
    }

    pub fn over(&self, base: &Config) -> Config {
        let mut config = base.clone();
        config.backends.retain(|backend| !self.removed.contains(&backend.name));
        config.backends.extend(self.added.values().map(|added| added.backend.clone()));
        for model in &mut config.models {
            let Some(members) = &mut model.members else { continue };
            // A backend that is put back under its name keeps its place in the models.
            members.retain(|member| {
                !self.removed.contains(&member.backend) || self.has_added(&member.backend)
            });
            let joining = self.added.values().flat_map(|added| &added.members);
            for (_, member) in joining.filter(|(public_name, _)| *public_name == model.name) {
                members.retain(|listed| listed.backend != member.backend);
                members.push(member.clone());
            }
        }
        config
    }
}

fn read(name: &str, mut table: Map<String, Value>) -> Result<Added, String> {
    let models = table.remove("models").map(BTreeMap::<String, file::NameOrMember>::deserialize);
    let models = models.transpose().map_err(|error| format!("models: {error}"))?;
    let written: file::Backend = serde_path_to_error::deserialize(Value::Object(table))
        .map_err(|error| error.to_string().trim_start_matches(".: ").to_owned())?;
    // Otherwise anyone who may add a backend could have it sent any secret on this machine.
    if written
        .api_key
        .as_ref()
        .is_some_and(|key| key.starts_with("env:") || key.starts_with("file:"))
    {
        return Err("api_key: send the key itself; env: and file: are for the config file".into());
    }
    if written.discover.is_some() {
        return Err("discover: put this entry in the config file".into());
    }
    if written.tls.is_some() {
        return Err("tls: it names files, so put this backend in the config file".into());
    }
    let backend = validate::backend(name.to_owned(), written, &Files::in_folder(Path::new("")));
    let backend = backend.map_err(|problem| problem.fix)?;
    let mut members = Vec::new();
    for (public_name, file::NameOrMember(member)) in models.unwrap_or_default() {
        let member = crate::model::member(name.to_owned(), member, &public_name)?;
        members.push((public_name, member));
    }
    Ok(Added { backend, members })
}

fn check_models(base: &Config, added: &Added) -> Result<(), String> {
    let listing: Vec<_> = base
        .models
        .iter()
        .filter(|model| model.members.is_some())
        .map(|model| model.name.as_str())
        .collect();
    let unlisted = added.members.iter().find(|(name, _)| !listing.contains(&name.as_str()));
    let Some((name, _)) = unlisted else { return Ok(()) };
    let hint = if listing.is_empty() { "leave it out".into() } else { suggest(name, &listing) };
    Err(format!("models: {name:?} is no model with a list of backends; {hint}"))
}
