//! The fields of a config. It remembers which were read, so that the rest can be checked.

use std::cell::RefCell;
use std::collections::HashSet;

use anyhow::{Context, ensure};
use serde_json::{Map, Value};

/// Several times as many as any model has.
pub const MAX_LAYERS: usize = 1024;

pub struct Config {
    fields: Map<String, Value>,
    read: RefCell<HashSet<String>>,
}

impl Config {
    pub fn new(fields: Map<String, Value>) -> Self {
        Self { fields, read: RefCell::default() }
    }

    /// The first that is set of several names for one field, which `names` has between bars.
    pub fn get<'a>(&self, names: &'a str) -> Option<(&'a str, &Value)> {
        self.read.borrow_mut().extend(names.split('|').map(String::from));
        let set = |name| Some((name, self.fields.get(name).filter(|value| !value.is_null())?));
        names.split('|').find_map(set)
    }

    pub fn has(&self, names: &str) -> bool {
        names.split('|').any(|name| self.fields.get(name).is_some_and(|value| !value.is_null()))
    }

    /// Zero, which configs write for a part that the model lacks, is `None`.
    pub fn optional(&self, names: &str) -> anyhow::Result<Option<f64>> {
        let number = self.get(names).map(|(name, value)| whole(name, value)).transpose()?;
        Ok(number.filter(|number| *number > 0.0))
    }

    pub fn number(&self, names: &str) -> anyhow::Result<f64> {
        self.optional(names)?.with_context(|| format!("it has no {}", names.replace('|', " or ")))
    }

    /// A number for all layers, or a list with one for each.
    pub fn of_layer(&self, names: &str, layer: usize) -> anyhow::Result<Option<f64>> {
        match self.get(names) {
            Some((name, Value::Array(_))) => {
                self.entry(name, layer)?.map(|value| whole(name, value)).transpose()
            }
            field => field.map(|(name, value)| whole(name, value)).transpose(),
        }
    }

    /// A layer's entry in a list with one for each.
    pub fn entry(&self, names: &str, layer: usize) -> anyhow::Result<Option<&Value>> {
        let Some((name, list)) = self.get(names) else { return Ok(None) };
        list.get(layer).map(Some).with_context(|| format!("{name} has no entry for layer {layer}"))
    }

    /// Whether a list of numbers has this one. `None` if there is no such field.
    pub fn lists(&self, names: &str, number: usize) -> anyhow::Result<Option<bool>> {
        let Some((name, list)) = self.get(names) else { return Ok(None) };
        let list = list.as_array().with_context(|| format!("{name} is not a list"))?;
        Ok(Some(list.iter().any(|entry| *entry == number)))
    }

    pub fn flag(&self, names: &str) -> anyhow::Result<Option<bool>> {
        let flag = |(name, value): (&str, &Value)| {
            value.as_bool().with_context(|| format!("{name} is neither true nor false"))
        };
        self.get(names).map(flag).transpose()
    }

    pub fn is_on(&self, names: &str) -> anyhow::Result<bool> {
        Ok(self.flag(names)? == Some(true))
    }

    pub fn text(&self, names: &str) -> Option<&str> {
        self.get(names)?.1.as_str()
    }

    pub fn table(&self, names: &str) -> Option<Self> {
        Some(Self::new(self.get(names)?.1.as_object()?.clone()))
    }

    pub fn layers(&self, names: &str) -> anyhow::Result<usize> {
        let layers = self.number(names)? as usize;
        ensure!(layers <= MAX_LAYERS, "it has {layers} layers, and at most {MAX_LAYERS} are sized");
        Ok(layers)
    }

    pub fn unread(&self) -> impl Iterator<Item = (&str, &Value)> {
        let fields = self.fields.iter().map(|(name, value)| (name.as_str(), value));
        fields.filter(|(name, _)| !self.read.borrow().contains(*name))
    }
}

fn whole(name: &str, value: &Value) -> anyhow::Result<f64> {
    let is_whole = |number: &f64| number.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(number);
    value.as_f64().filter(is_whole).with_context(|| format!("{name} is not a whole number"))
}
