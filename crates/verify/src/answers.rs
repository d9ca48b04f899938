//! Everything that is asked of one server, and what it said.

use serde_json::{Value, json};
use tailwise_core::EngineKind;
use tailwise_engines::{ModelFacts, ProbeError};

use crate::Settings;
use crate::pool::{Member, Pool, facts_of};
use crate::prompts::{self, CITIES, ENDINGS, QUESTIONS, STOP, SYSTEMS, TOOL, WORDS};
use crate::reply::Reply;
use crate::session::{Failure, Outcome, Session};

/// Output limits, in tokens. Like servers often part within this many, and nothing after that can
/// be compared.
pub(crate) const SHORT_TOKENS: u32 = 6;
/// Most sampled replies have left the greedy one by then.
const SAMPLED_TOKENS: u32 = 4;
pub(crate) const ENDING_TOKENS: u32 = 24;
/// A call or an object of `prompts::schema` takes about 25.
const SCHEMA_TOKENS: u32 = 48;
/// Added for a model that reasons before a reply whose content is judged.
const REASONING_TOKENS: u32 = 512;

/// Each list is in the order of its prompts, so two servers' lists pair up.
pub(crate) struct Answers {
    pub name: String,
    pub engine: EngineKind,
    pub stated: ModelFacts,
    pub kv_cache_type: Option<String>,
    /// Empty if the server takes no prompt without a template.
    pub words: Vec<Reply>,
    /// Each question under the first system message, and then under the second.
    pub short: Vec<Reply>,
    /// The same requests with no temperature. Empty if they were refused.
    pub sampled: Vec<Reply>,
    pub shapes: Vec<Outcome>,
    pub long: Vec<Outcome>,
    pub endings: Vec<Reply>,
    /// The first question, with a stop string.
    pub stopped: Outcome,
    /// Empty, like `structured`, if the server ended no reply of its own accord.
    pub tools: Vec<Outcome>,
    pub structured: Vec<Outcome>,
    pub own: Vec<Outcome>,
}

impl Answers {
    pub async fn collect(
        pool: &Pool,
        member: &Member,
        settings: &Settings,
    ) -> Result<Self, Failure> {
        match &member.facts {
            Err(ProbeError::Unauthorized(_)) if pool.name.is_none() => {
                return Err(Failure::Error("it refused the key; see --api-key-env".into()));
            }
            // A server that lists no models will do, if the model is named.
            Err(error) if member.model.is_empty() => return Err(Failure::Error(error.to_string())),
            _ => {}
        }
        let session = Session::open(member, &pool.defaults, settings.timeout).await?;
        let ask = |text: &str| session.messages(SYSTEMS[0], text);
        let (short, sampled) = short_and_sampled(&session).await?;
        let endings = greedy(&session, ENDINGS.map(ask), ENDING_TOKENS).await?;
        let endings: Vec<_> = endings.into_iter().collect::<Result<_, _>>()?;
        // llama.cpp with --ignore-eos dies when a grammar is complete and it may not end the reply.
        let can_end = session.reasons || endings.iter().any(|reply| !reply.is_cut_off);
        let cities = if can_end { &CITIES[..] } else { &[] };
        let stop = json!({"temperature": 0, "stop": [STOP]});
        let tool = json!({
            "name": TOOL, "description": "The weather in a city", "parameters": prompts::schema(),
        });
        let tools = json!({"temperature": 0, "tools": [{"type": "function", "function": tool}]});
        let schema = json!({"name": "weather", "strict": true, "schema": prompts::schema()});
        let format = json!({"type": "json_schema", "json_schema": schema});
        let format = json!({"temperature": 0, "response_format": format});
        let own = settings.own_prompts.iter().map(|prompt| prompt.messages.clone());
        let own_limit = settings.max_tokens.saturating_add(to_reason(&session));
        Ok(Self {
            name: member.backend.name.clone(),
            engine: member.engine(),
            kv_cache_type: member.facts.as_ref().ok().and_then(|it| it.kv_cache_type.clone()),
            short,
            sampled,
            endings,
            stopped: session.chat(&ask(QUESTIONS[0]), SHORT_TOKENS, stop).await?,
            words: words(&session).await?,
            shapes: greedy(&session, prompts::shapes().map(|(_, messages)| messages), 1).await?,
            long: greedy(&session, prompts::long().map(|text| ask(&text)), SHORT_TOKENS).await?,
            tools: for_each_city(&session, cities, prompts::ASK_FOR_TOOL, tools).await?,
            structured: for_each_city(&session, cities, prompts::ASK_FOR_JSON, format).await?,
            own: greedy(&session, own, own_limit).await?,
            // Asked last, as Ollama tells little of a model that is not loaded.
            stated: stated(member).await.unwrap_or_default(),
        })
    }

    pub fn has_logprobs(&self) -> bool {
        self.short.iter().any(|reply| !reply.steps.is_empty())
    }

    /// The replies at temperature 0 to built-in prompts that every server took.
    pub fn greedy(&self) -> impl Iterator<Item = &Reply> {
        self.short.iter().chain(&self.endings)
    }
}

async fn greedy(
    session: &Session<'_>,
    prompts: impl IntoIterator<Item = Vec<Value>>,
    max_tokens: u32,
) -> Result<Vec<Outcome>, Failure> {
    let mut outcomes = Vec::new();
    for messages in prompts {
        outcomes.push(session.greedy(&messages, max_tokens).await?);
    }
    Ok(outcomes)
}

/// Each prompt is sampled straight after its greedy reply, while it is in the cache.
async fn short_and_sampled(session: &Session<'_>) -> Result<(Vec<Reply>, Vec<Reply>), Failure> {
    let (mut short, mut sampled) = (Vec::new(), Vec::new());
    for system in SYSTEMS {
        for question in QUESTIONS {
            let messages = session.messages(system, question);
            short.push(session.greedy(&messages, SHORT_TOKENS).await??);
            // A seed of its own for each keeps the draws independent and a run repeatable.
            let seed = json!({"seed": short.len()});
            sampled.push(session.ranked(&messages, SAMPLED_TOKENS, seed).await?.ok());
        }
    }
    Ok((short, sampled.into_iter().collect::<Option<_>>().unwrap_or_default()))
}

async fn words(session: &Session<'_>) -> Result<Vec<Reply>, Failure> {
    /// The word, perhaps in two pieces, and a BOS token. More is a template.
    const MOST_TOKENS: u64 = 3;
    let mut replies = Vec::new();
    for word in WORDS {
        match session.next_token(word).await? {
            Ok(reply) if reply.prompt_tokens.is_some_and(|count| count <= MOST_TOKENS) => {
                replies.push(reply);
            }
            _ => return Ok(Vec::new()),
        }
    }
    Ok(replies)
}

async fn for_each_city(
    session: &Session<'_>,
    cities: &[&str],
    request: &str,
    fields: Value,
) -> Result<Vec<Outcome>, Failure> {
    let (mut outcomes, limit) = (Vec::new(), SCHEMA_TOKENS + to_reason(session));
    for city in cities {
        let messages = session.messages(SYSTEMS[0], &format!("{request} {city}."));
        outcomes.push(session.chat(&messages, limit, fields.clone()).await?);
    }
    Ok(outcomes)
}

fn to_reason(session: &Session) -> u32 {
    if session.reasons { REASONING_TOKENS } else { 0 }
}

async fn stated(member: &Member) -> Option<ModelFacts> {
    facts_of(&member.backend).await.ok()?.model(&member.model).cloned()
}
