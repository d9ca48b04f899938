//! `[models."NAME"]`

use std::collections::HashMap;

use tailwise_core::{OnOverload, Policy, Slo};

use crate::error::{Problem, suggest};
use crate::files::Files;
use crate::tenant::plain;
use crate::validate::{MAX_NAME_BYTES, is_name};
use crate::{Alias, Config, Flags, Member, Model, Routing, TokenizerSource, file, parameters};

pub(crate) fn validate(
    name: String,
    written: file::Model,
    entries: &[&str],
    base_slo: Slo,
    files: &Files,
    flags: &Flags,
) -> Result<Model, Problem> {
    if !is_name(&name) {
        return Err(Problem::new(&["models", &name], bad_model_name()));
    }
    if written.backends.as_ref().is_some_and(|members| members.is_empty()) {
        let fix = "name a backend, or remove the key to use every backend that lists this model";
        return Err(Problem::new(&["models", &name, "backends"], fix));
    }
    let mut members = Vec::new();
    for (backend_name, file::NameOrMember(its)) in written.backends.unwrap_or_default() {
        let key = ["models", &name, "backends", &backend_name];
        if !entries.contains(&backend_name.as_str()) {
            return Err(Problem::new(
                &key,
                format!("no such backend; {}", suggest(&backend_name, entries)),
            ));
        }
        members
            .push(member(backend_name.clone(), its, &name).map_err(|fix| Problem::new(&key, fix))?);
    }
    let tokenizer = match (&flags.tokenizer, written.tokenizer) {
        (None, Some(text)) => Some(
            TokenizerSource::resolve(&text, &files.folder)
                .map_err(|fix| Problem::new(&["models", &name, "tokenizer"], fix))?,
        ),
        (flag, _) => flag.clone(),
    };
    let routing = Routing {
        slo: flags.slo.over(written.slo.over(base_slo)),
        policy: flags.policy.or(written.policy).unwrap_or(Policy::Slo),
        on_overload: written.on_overload.unwrap_or(OnOverload::Defer),
        tokenizer,
    };
    if routing.on_overload == OnOverload::Reject
        && !Routing::can_reject(routing.policy, &routing.slo)
    {
        let fix =
            "\"reject\" needs the slo policy and a ttft or e2e target; set those, or use \"defer\"";
        return Err(Problem::new(&["models", &name, "on_overload"], fix));
    }
    if written.spill.is_some() && !Routing::can_reject(routing.policy, &routing.slo) {
        let fix = "it needs the slo policy and a ttft or e2e target; set those, or use fallback";
        return Err(Problem::new(&["models", &name, "spill"], fix));
    }
    let parameters = parameters::validate(written.defaults, written.caps, written.remove)
        .map_err(|(key, fix)| Problem::new(&["models", &name, key], fix))?;
    Ok(Model {
        name,
        aliases: written.aliases.into_iter().map(Alias).collect(),
        parameters,
        members: Some(members).filter(|members| !members.is_empty()),
        fallback: written.fallback,
        spill: written.spill,
        price: written.price,
        resume: written.resume.unwrap_or(true),
        routing,
    })
}

pub(crate) fn member(
    backend: String,
    written: file::Member,
    public_name: &str,
) -> Result<Member, String> {
    let model = written.model.unwrap_or_else(|| public_name.to_owned());
    is_name(&model)
        .then_some(Member { backend, model, context: written.context })
        .ok_or_else(bad_model_name)
}

fn bad_model_name() -> String {
    format!("use 1 to {MAX_NAME_BYTES} printable characters for a model's name")
}

pub(crate) fn check_other_models(config: &Config) -> Result<(), Problem> {
    let known: Vec<_> = config.models.iter().map(|model| model.name.as_str()).collect();
    for model in &config.models {
        for (key, other) in model.other_models() {
            let fix = if plain(other) == plain(&model.name) {
                "name another model".into()
            } else if !(known.contains(&other) || (config.discover_models && is_name(other))) {
                format!("no such model; {}", suggest(other, &known))
            } else {
                continue;
            };
            return Err(Problem::new(&["models", &model.name, key], fix));
        }
    }
    Ok(())
}

pub(crate) fn check_aliases(config: &Config) -> Result<(), Problem> {
    let mut owners: HashMap<_, _> =
        config.models.iter().map(|model| (plain(&model.name), &model.name)).collect();
    for Model { name, aliases, .. } in &config.models {
        for Alias(alias) in aliases {
            let fix = match owners.insert(plain(alias), name) {
                _ if !is_name(alias) => bad_model_name(),
                Some(owner) => {
                    format!("{alias:?} already names the model {owner:?}; remove it here")
                }
                None => continue,
            };
            return Err(Problem::new(&["models", name, "aliases"], fix));
        }
    }
    Ok(())
}
