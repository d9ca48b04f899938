//! A further name for a model, in which `*` stands for any text.

use std::cmp::Reverse;

use crate::validate::is_name;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Alias(pub(crate) String);

impl Alias {
    pub fn is_exactly(&self, name: &str) -> bool {
        self.0 == name
    }

    pub fn matches(&self, name: &str) -> bool {
        let mut parts = self.0.split('*');
        let rest = name.strip_prefix(parts.next().unwrap_or_default()).filter(|_| is_name(name));
        let Some(last) = parts.next_back() else { return rest == Some("") };
        let rest = rest.and_then(|rest| rest.strip_suffix(last));
        rest.and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)))
            .is_some()
    }

    /// Among aliases that match a name, the lowest value wins: an exact one, and then the pattern
    /// with the most literal text.
    pub fn precedence(&self) -> impl Ord + use<> {
        let stars = self.0.matches('*').count();
        (stars > 0, Reverse(self.0.len() - stars))
    }
}
