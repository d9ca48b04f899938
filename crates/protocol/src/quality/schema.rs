//! Whether JSON fits a JSON Schema that a client wrote.
//!
//! The validator never sees that schema. It gets a copy without references, regular expressions
//! and the other keywords that can take more than linear time. The copy admits all that the
//! original does, so a misfit is always a real one.

use serde_json::{Map, Value};

/// Of subschemas and listed values, with references written out. Larger schemas are rare.
const MAX_NODES: usize = 1024;
/// Deeper parts, as of a schema that refers to itself, admit anything.
const MAX_DEPTH: usize = 16;
/// Nodes times bytes of JSON. It keeps the worst case to milliseconds.
const MAX_WORK: usize = 1 << 21;
const MAX_SCHEMA_BYTES: usize = 64 << 10;
const BYTES_PER_NODE: usize = 64;

const COUNTS: [&str; 6] =
    ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];
const BOUNDS: [&str; 4] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];

/// `Some(false)` if `json` does not parse or does not fit. `None` if it parses, and the schema is
/// invalid or too large to check it against.
pub fn fits_schema(json: &str, schema: &str) -> Option<bool> {
    let Ok(value) = serde_json::from_str::<Value>(json) else { return Some(false) };
    let root =
        serde_json::from_str(Some(schema).filter(|it| it.len() <= MAX_SCHEMA_BYTES)?).ok()?;
    let room = MAX_NODES.min(MAX_WORK / json.len().max(1));
    let schema = Simplifier { root: &root, room }.copy(&root, 0)?;
    Some(jsonschema::draft202012::new(&schema).ok()?.is_valid(&value))
}

struct Simplifier<'a> {
    root: &'a Value,
    /// The nodes that may still be copied.
    room: usize,
}

impl Simplifier<'_> {
    /// `None` once there is no more room.
    fn copy(&mut self, schema: &Value, depth: usize) -> Option<Value> {
        self.take(1)?;
        let Some(schema) = schema.as_object().filter(|_| depth < MAX_DEPTH) else {
            return Some(Value::Bool(*schema != false));
        };
        let (mut copy, mut all_of) = (Map::new(), Vec::new());
        // OpenAPI's way to allow null, which some engines follow.
        if schema.get("nullable").is_some_and(|it| *it == true) {
            return Some(true.into());
        }
        for (key, value) in schema {
            self.take(1)?;
            let kept = match (key.as_str(), value) {
                ("type" | "enum" | "const" | "required", _) => {
                    let nodes = value.as_array().map_or(0, Vec::len);
                    self.take(nodes + value.to_string().len() / BYTES_PER_NODE)?;
                    value.clone()
                }
                (key, Value::Number(_)) if COUNTS.contains(&key) || BOUNDS.contains(&key) => {
                    value.clone()
                }
                ("properties", Value::Object(properties)) => {
                    let each = properties.iter().map(|(name, property)| {
                        self.take(name.len() / BYTES_PER_NODE)?;
                        Some((name.clone(), self.copy(property, depth + 1)?))
                    });
                    Value::Object(each.collect::<Option<_>>()?)
                }
                // Without the patterns, it would also apply to the members that they match.
                ("additionalProperties", _) if schema.contains_key("patternProperties") => continue,
                ("additionalProperties" | "items", _) => self.copy(value, depth + 1)?,
                ("prefixItems", Value::Array(items)) => self.copy_each(items, depth)?.into(),
                // Two simplified choices may both fit where only one original does.
                ("anyOf" | "oneOf", Value::Array(choices)) => {
                    all_of.push(serde_json::json!({"anyOf": self.copy_each(choices, depth)?}));
                    continue;
                }
                ("allOf", Value::Array(parts)) => {
                    all_of.extend(self.copy_each(parts, depth)?);
                    continue;
                }
                ("$ref", Value::String(reference)) => {
                    self.take(reference.len() / BYTES_PER_NODE)?;
                    // Only a part of this same schema is followed.
                    let root = self.root;
                    if let Some(part) = reference.strip_prefix('#').and_then(|it| root.pointer(it))
                    {
                        all_of.push(self.copy(part, depth + 1)?);
                    }
                    continue;
                }
                _ => continue,
            };
            copy.insert(key.clone(), kept);
        }
        if !all_of.is_empty() {
            copy.insert("allOf".into(), all_of.into());
        }
        Some(copy.into())
    }

    fn copy_each(&mut self, schemas: &[Value], depth: usize) -> Option<Vec<Value>> {
        schemas.iter().map(|schema| self.copy(schema, depth + 1)).collect()
    }

    fn take(&mut self, nodes: usize) -> Option<()> {
        self.room = self.room.checked_sub(nodes)?;
        Some(())
    }
}
