//! What the two engines state of themselves. Many state nothing, which is never a difference.

use std::fmt::Display;

use tailwise_core::EngineKind;

use super::Judge;
use crate::answers::Answers;

const STOPPING: [&str; 2] = ["stop", "num_predict"];

impl Judge<'_> {
    pub(super) fn stated_weights(&self) -> Option<String> {
        let tensors =
            |it: &Answers| it.stated.weights.bytes.filter(|_| it.engine == EngineKind::LlamaCpp);
        self.unlike("a parameter count of", |it| it.stated.weights.parameters)
            .or(self.unlike("the quantization", |it| {
                Some(it.stated.quantization.as_ref()?.to_uppercase())
            }))
            .or(self.unlike("a size in bytes of", tensors))
    }

    pub(super) fn states_same_weights(&self) -> bool {
        let [a, b] = [self.reference, self.other].map(|it| it.stated.weights_id());
        a.is_some() && a == b
    }

    pub(super) fn stated_kv_cache(&self) -> Option<String> {
        self.unlike("a KV cache of", |it| it.kv_cache_type.clone())
    }

    pub(super) fn states_other_template(&self) -> bool {
        self.is_one_engine() && self.unlike("", |it| it.stated.template).is_some()
    }

    pub(super) fn stated_sampling(&self) -> Option<String> {
        self.unlike_settings(|key| !STOPPING.contains(&key))
    }

    pub(super) fn stated_stops(&self) -> Option<String> {
        self.unlike_settings(|key| STOPPING.contains(&key))
    }

    fn unlike_settings(&self, is_wanted: impl Fn(&str) -> bool) -> Option<String> {
        let added: Vec<_> =
            self.defaults.iter().map(|(key, value)| (key.clone(), value.to_string())).collect();
        let wanted = |answers: &Answers| {
            let mut settings = answers.stated.sampling.clone()?.under(answers.engine, &added);
            settings.0.retain(|key, _| is_wanted(key));
            Some(settings)
        };
        let unlike =
            wanted(self.other)?.differences(&wanted(self.reference)?, self.is_one_engine());
        (!unlike.is_empty()).then(|| format!("On {}, {}.", self.other.name, unlike.join(", ")))
    }

    fn unlike<T: PartialEq + Display>(
        &self,
        what: &str,
        fact: impl Fn(&Answers) -> Option<T>,
    ) -> Option<String> {
        let (own, usual) = (fact(self.other)?, fact(self.reference)?);
        (own != usual)
            .then(|| format!("It states {what} {own}, and {} {usual}.", self.reference.name))
    }

    fn is_one_engine(&self) -> bool {
        self.reference.engine == self.other.engine
    }
}
