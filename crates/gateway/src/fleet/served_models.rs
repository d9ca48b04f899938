//! Joins the config with a backend's facts: what it serves, under which names and limits.

use tailwise_config::{Backend, Config, Model};
use tailwise_core::EngineKind;
use tailwise_engines::{Cache, Facts, ModelFacts, quirks};
use tailwise_scheduler::{CacheSize, Capacity, Context, ModelLimit, ServedModel, Slots};

pub(crate) struct NamedModel {
    pub public_name: String,
    pub deployment: ServedModel,
    /// Where a tokenizer for it might be found.
    pub origin: Option<String>,
}

pub(crate) fn capacity(backend: &Backend, facts: &Facts) -> Capacity {
    let slots = match (backend.slots.or(facts.slots), quirks(facts.engine).default_slots) {
        (Some(slots), _) => Slots::Known(slots),
        (None, Some(slots)) => Slots::Presumed(slots),
        (None, None) => Slots::Unknown,
    };
    let context =
        facts.models.iter().min_by_key(|model| model.unloaded).and_then(|model| model.context);
    let kv_limit = match backend.kv_tokens {
        _ if facts.engine != EngineKind::LlamaCpp => None,
        // Slots that each have their own context cannot overflow together.
        Some(tokens) => {
            let split =
                context.zip(facts.slots).map(|(context, slots)| context.saturating_mul(slots));
            Some(tokens).filter(|tokens| split.is_none_or(|split| *tokens < split))
        }
        None => context.filter(|_| facts.kv_overflow_is_fatal),
    };
    let is_hosted = facts.engine == EngineKind::Hosted;
    let model_limit = match facts.max_models {
        Some(models) => ModelLimit::Known(models),
        None if quirks(facts.engine).swaps_models => ModelLimit::Unknown,
        None => ModelLimit::None,
    };
    Capacity { slots, kv_limit, model_limit, is_hosted }
}

pub(crate) fn of(config: &Config, backend: &Backend, facts: &Facts) -> Vec<NamedModel> {
    let mut served = Vec::new();
    let mut mapped: Vec<&str> = Vec::new();
    // What a provider lists costs money and takes prompts off the premises.
    let must_be_mapped = facts.engine == EngineKind::Hosted;
    for model in &config.models {
        let (name, context, listed) = match model.member(backend) {
            Some(member) => (&member.model, member.context, facts.model(&member.model)),
            None if model.members.is_none() && !must_be_mapped => {
                let same = |listed: &&ModelFacts| {
                    ModelFacts::plain(&listed.id) == ModelFacts::plain(&model.name)
                };
                let Some(listed) = facts.models.iter().find(same) else { continue };
                (&listed.id, None, Some(listed))
            }
            None => continue,
        };
        if listed.is_some() || !quirks(facts.engine).lists_every_model {
            mapped.extend(listed.map(|listed| listed.id.as_str()));
            served.push(served_model(
                &model.name,
                name,
                context.or(backend.context),
                listed,
                backend,
                facts,
            ));
        }
    }
    let discovered = facts.models.iter().filter(|_| config.discover_models && !must_be_mapped);
    for listed in discovered.filter(|listed| !mapped.contains(&listed.id.as_str())) {
        let name = ModelFacts::plain(&listed.id);
        let has_the_name = |model: &Model| {
            ModelFacts::plain(&model.name) == name
                || model.aliases.iter().any(|alias| alias.is_exactly(name))
        };
        if !config.models.iter().any(has_the_name) {
            served.push(served_model(
                name,
                &listed.id,
                backend.context,
                Some(listed),
                backend,
                facts,
            ));
        }
    }
    let lost = config.left_out.iter().filter(|(_, entry)| entry == backend.entry());
    lost.for_each(|(model, _)| served.retain(|it| it.public_name != *model));
    served
}

/// The public name and the backend's own name of each model that it serves.
pub fn served_names(config: &Config, backend: &Backend, facts: &Facts) -> Vec<(String, String)> {
    let served = of(config, backend, facts).into_iter();
    served.map(|model| (model.public_name, model.deployment.model.to_string())).collect()
}

fn served_model(
    public_name: &str,
    own_name: &str,
    configured_context: Option<u32>,
    listed: Option<&ModelFacts>,
    backend: &Backend,
    facts: &Facts,
) -> NamedModel {
    let quirks = quirks(facts.engine);
    let is_local = listed.is_none_or(|listed| !listed.is_remote);
    let context = match (configured_context, listed.and_then(|listed| listed.context)) {
        (Some(configured), Some(real)) if quirks.truncates => Context::Known(configured.min(real)),
        (Some(context), _) | (None, Some(context)) => Context::Known(context),
        (None, None) => {
            quirks.default_context.filter(|_| is_local).map_or(Context::Unknown, Context::Presumed)
        }
    };
    let cache = match (facts.cache, backend.kv_tokens) {
        (Cache::Off, _) => CacheSize::Tokens(0),
        (_, Some(tokens)) => CacheSize::Tokens(tokens),
        (Cache::PerSlot, None) => CacheSize::PerSlot,
        (Cache::Recent, None) => facts.kv_tokens.map_or(CacheSize::PRESUMED, CacheSize::Tokens),
    };
    NamedModel {
        public_name: public_name.to_owned(),
        origin: listed.and_then(|listed| listed.origin.clone()),
        deployment: ServedModel {
            model: listed.and_then(|listed| listed.selector.as_deref()).unwrap_or(own_name).into(),
            context,
            cache,
            kv_tokens: backend.kv_tokens.or(facts.kv_tokens).filter(|_| !quirks.has_slots),
            truncates: quirks.truncates && is_local,
            buffers_tool_calls: quirks.buffers_tool_calls,
            text_prompts_only: quirks.text_prompts_only,
            lacks: quirks.lacks,
            unloaded: listed.is_some_and(|listed| listed.unloaded),
            // Whether a model that it does not list is loaded cannot be seen.
            is_swappable: listed.is_some() && is_local,
        },
    }
}
