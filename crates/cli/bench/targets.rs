//! Targets, with their labels and keys, from the flags that name them.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail, ensure};
use tailwise_bench::TargetSpec;
use tailwise_config::BackendUrl;
use tailwise_core::Labels;

pub fn new(
    urls: &[String],
    models: &[String],
    labels: &[String],
) -> anyhow::Result<Vec<TargetSpec>> {
    let target = |text: &String| {
        let (name, url) = named_url(text)?;
        let name = name.map_or_else(|| url.short_name(), Into::into);
        Ok(TargetSpec { name, url: url.to_string(), model: None, labels: Labels::new() })
    };
    described(urls.iter().map(target).collect::<anyhow::Result<_>>()?, models, labels)
}

/// An earlier result's targets, at new URLs where those are given. Its labels are left behind, since
/// nothing shows that they are still true.
pub fn again(
    earlier: &[TargetSpec],
    urls: &[String],
    models: &[String],
    labels: &[String],
) -> anyhow::Result<Vec<TargetSpec>> {
    let bare = |target: &TargetSpec| TargetSpec { labels: Labels::new(), ..target.clone() };
    let mut targets: Vec<_> = earlier.iter().map(bare).collect();
    let names: Vec<_> = earlier.iter().map(|target| target.name.as_str()).collect();
    let mut moved = Vec::new();
    for text in urls {
        let (name, url) = named_url(text)?;
        let at = names.iter().position(|known| names.len() == 1 || Some(*known) == name);
        let at = at.with_context(|| format!("write --url NAME=URL, with one of {names:?}"))?;
        ensure!(!moved.contains(&at), "--url: {} is given two URLs", names[at]);
        moved.push(at);
        let target = &mut targets[at];
        // A name that was made from the old URL would now mislead.
        let was_unnamed =
            target.url.parse().is_ok_and(|old: BackendUrl| old.short_name() == target.name);
        if name.is_some() || was_unnamed {
            target.name = name.map_or_else(|| url.short_name(), Into::into);
        }
        target.url = url.to_string();
    }
    described(targets, models, labels)
}

fn named_url(text: &str) -> anyhow::Result<(Option<&str>, BackendUrl)> {
    let (name, url) = text.split_once('=').filter(|(name, _)| !name.contains('/')).unzip();
    let url = url.unwrap_or(text).parse().map_err(|why: String| {
        anyhow!("--url: {}", why.replace("as api_key", "with --api-key-env"))
    })?;
    ensure!(
        name.is_none_or(tailwise_config::is_name),
        "--url: write NAME=URL with a printable name"
    );
    Ok((name, url))
}

fn described(
    mut targets: Vec<TargetSpec>,
    models: &[String],
    labels: &[String],
) -> anyhow::Result<Vec<TargetSpec>> {
    ensure!(
        models.len() <= 1 || models.len() == targets.len(),
        "give --model once, or once for each --url"
    );
    for (target, model) in targets.iter_mut().zip(models.iter().cycle()) {
        target.model = Some(model.clone());
    }
    for label in labels {
        let (key, value) = label.split_once('=').context("write --label KEY=VALUE")?;
        let (owner, key) =
            key.rsplit_once(':').map_or((None, key), |(owner, key)| (Some(owner), key));
        let mut owners = targets
            .iter_mut()
            .filter(|target| owner.is_none_or(|owner| target.name == owner))
            .peekable();
        ensure!(owners.peek().is_some(), "--label {label}: no --url has that name");
        owners.for_each(|target| drop(target.labels.insert(key.into(), value.into())));
    }
    Ok(targets)
}

/// Maps target names to environment variables. A variable given without a target name is accepted
/// only if that cannot send the key to a second server.
pub fn key_variables(
    flags: &[String],
    targets: &[TargetSpec],
) -> anyhow::Result<BTreeMap<String, String>> {
    let server = |target: &TargetSpec| {
        target.url.parse().ok().map(|url: BackendUrl| (url.tls, url.host, url.port))
    };
    let is_one_server = targets.windows(2).all(|pair| server(&pair[0]) == server(&pair[1]));
    let names: Vec<_> = targets.iter().map(|target| target.name.as_str()).collect();
    let mut variables = BTreeMap::new();
    for flag in flags {
        let (owners, variable) = match flag.rsplit_once('=') {
            Some((name, variable)) if names.contains(&name) => (vec![name], variable),
            None if is_one_server => (names.clone(), flag.as_str()),
            _ => bail!(
                "say whose key it is: write --api-key-env NAME=VARIABLE, with one of {names:?}"
            ),
        };
        for name in owners {
            let earlier = variables.insert(name.to_owned(), variable.to_owned());
            ensure!(earlier.is_none(), "--api-key-env: {name} is given two keys");
        }
    }
    Ok(variables)
}
