//! The hosted APIs that are known by their address.

/// Each domain, with the header for its key if that is not `Authorization`.
const PROVIDERS: [(&str, Option<&str>); 20] = [
    ("api.openai.com", None),
    ("api.anthropic.com", Some("x-api-key")),
    ("openai.azure.com", Some("api-key")),
    ("services.ai.azure.com", Some("api-key")),
    ("cognitiveservices.azure.com", Some("api-key")),
    ("generativelanguage.googleapis.com", None),
    ("openrouter.ai", None),
    ("api.together.xyz", None),
    ("api.together.ai", None),
    ("api.groq.com", None),
    ("api.mistral.ai", None),
    ("api.deepseek.com", None),
    ("api.fireworks.ai", None),
    ("api.deepinfra.com", None),
    ("api.cerebras.ai", None),
    ("api.sambanova.ai", None),
    ("api.x.ai", None),
    ("api.moonshot.ai", None),
    ("api.z.ai", None),
    ("router.huggingface.co", None),
];

pub(crate) struct Provider {
    pub key_header: Option<&'static str>,
}

impl Provider {
    pub fn at(host: &str) -> Option<Self> {
        let is_in = |domain| {
            host.strip_suffix(domain)
                .is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
        };
        let (_, key_header) = PROVIDERS.into_iter().find(|(domain, _)| is_in(*domain))?;
        Some(Self { key_header })
    }
}
