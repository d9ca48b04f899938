/// What an operator sets, caps and removes in every request for a model. Names are top-level
/// keys of the body.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Parameters {
    /// Each value is JSON.
    pub defaults: Vec<(String, String)>,
    pub caps: Vec<(String, f64)>,
    pub removed: Vec<String>,
}

impl Parameters {
    pub const NONE: &Self = &Self { defaults: Vec::new(), caps: Vec::new(), removed: Vec::new() };

    /// The spellings of the output limit, which count as one parameter. Of two in one request,
    /// engines obey the earlier in this list.
    pub const OUTPUT_LIMITS: [&str; 4] =
        ["n_predict", "max_output_tokens", "max_completion_tokens", "max_tokens"];

    pub fn default_of(&self, names: &[&str]) -> Option<&str> {
        self.defaults.iter().find(|(name, _)| names.contains(&&**name)).map(|(_, json)| &**json)
    }

    pub fn cap_of(&self, names: &[&str]) -> Option<u32> {
        let caps = self.caps.iter().filter(|(name, _)| names.contains(&&**name));
        caps.map(|(_, most)| *most as u32).min()
    }

    /// The output limit that a request has once these apply.
    pub fn output_limit(&self, asked: Option<u32>) -> Option<u32> {
        let names = &Self::OUTPUT_LIMITS;
        let is_removed = self.removed.iter().any(|name| names.contains(&&**name));
        let limit = asked.filter(|_| !is_removed).or_else(|| self.default_of(names)?.parse().ok());
        limit.into_iter().chain(self.cap_of(names)).min()
    }
}
