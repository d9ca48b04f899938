//! The built-in prompts. Together they are about 1,100 tokens that no cache holds, and 450 of
//! output, so that even a server with no GPU is soon done.

use serde_json::{Value, json};

/// Sent with no template. With nothing earlier to attend to, neither positions nor cached keys
/// change what follows one word, so only the weights do.
pub(crate) const WORDS: [&str; 12] =
    ["The", "In", "import", "Once", "A", "Dear", "def", "What", "We", "If", "This", "You"];

/// Each question is asked under both. They mean the same and differ in length, which moves the
/// question to other positions.
pub(crate) const SYSTEMS: [&str; 2] = ["Be brief.", "Be brief, please."];

pub(crate) const QUESTIONS: [&str; 10] = [
    "Why is the sky blue?",
    "Name three rivers in Europe.",
    "Reverse a string in Python.",
    "Say good night in French.",
    "What is 17 times 23?",
    "Begin a sea story.",
    "How do vaccines work?",
    "Count orders in SQL.",
    "Was ist ein Hund?",
    "Suggest a name for a bakery.",
];

/// Their replies end soon, or hold the line breaks and marks that a stop string might match.
pub(crate) const ENDINGS: [&str; 4] = [
    "What is the capital of France?",
    "Say hello.",
    "Repeat exactly: One, two. Three: four!",
    "Write a title, then a numbered list of three fruits.",
];

/// A request's stop string, which almost any reply to the first question holds.
pub(crate) const STOP: &str = "e";

/// Each names a city, and follows `ASK_FOR_TOOL` or `ASK_FOR_JSON`.
pub(crate) const CITIES: [&str; 2] = ["Oslo", "Lima"];
pub(crate) const ASK_FOR_TOOL: &str = "Use the tool to get the weather, in celsius, in";
pub(crate) const ASK_FOR_JSON: &str = "Give the city and a unit of temperature, for";
pub(crate) const TOOL: &str = "get_weather";

/// About 16 tokens each, so the long prompt passes a context of 512 and fits one of 1,024.
const LOG_ENTRIES: usize = 40;

/// Both of the tool's arguments and of the structured output.
pub(crate) fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "city": {"type": "string", "enum": CITIES},
            "unit": {"type": "string", "enum": ["celsius", "fahrenheit"]},
        },
        "required": ["city", "unit"],
        "additionalProperties": false,
    })
}

/// The parts of a template that the questions do not reach, each with its name.
pub(crate) fn shapes() -> [(&'static str, Vec<Value>); 2] {
    let turns = [("user", "Hi."), ("assistant", "Hello."), ("user", "Bye.")];
    let turns = turns.map(|(role, text)| message(role, text));
    [("with no system message", turns[..1].into()), ("of several turns", turns.into())]
}

/// Questions on one text, which a prefix cache computes once.
pub(crate) fn long() -> [String; 4] {
    let people = ["Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivan"];
    let goods = ["apples", "bricks", "candles", "drums", "engines", "feathers", "gloves"];
    let places = ["Oslo", "Lima", "Cairo", "Delhi", "Perth"];
    let entries = (1..=LOG_ENTRIES).map(|day| {
        let [who, what, to] = [&people[..], &goods, &places].map(|list| list[day % list.len()]);
        format!("On day {day}, {who} sent {} {what} to {to}.\n", 10 + day * 37 % 90)
    });
    let log: String = entries.collect();
    ["Who sent drums first?", "Summarize the log.", "What was sent to Lima?", "What happened last?"]
        .map(|question| format!("{log}\n{question}"))
}

pub(crate) fn message(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}
