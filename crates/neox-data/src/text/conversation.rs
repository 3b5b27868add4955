//! Conversations as data sets spell them: OpenAI's and trl's messages, and ShareGPT's.

use serde_json::{Value, json};

use super::json::{self, Object};
use crate::prompts::{Conversation, Turn};

pub(crate) const CONVERSATIONS: [&str; 3] = ["messages", "conversations", "conversation"];
pub(super) const SYSTEM_PROMPTS: [&str; 2] = ["system", "system_prompt"];
/// Each role, and its other spellings.
const ROLES: [(&str, &[&str]); 5] = [
    ("system", &[]),
    ("developer", &[]),
    ("user", &["human", "prompter"]),
    (Turn::ASSISTANT, &["gpt", "chatgpt", "model", "bot", "ai", CALL]),
    ("tool", &["observation", "function", "function_response", "ipython"]),
];
/// ShareGPT's speaker for an assistant whose text is the JSON of tool calls.
const CALL: &str = "function_call";
/// Models and data sets disagree on the name of a turn's reasoning, so it goes under the first two.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// The field `name` as a list of turns, if it is one, or the JSON of one, as in a table's cell.
pub(super) fn listed(name: &str, value: &Value) -> Option<Vec<Value>> {
    match value {
        Value::Array(turns) => Some(turns.clone()),
        Value::String(text) if text.trim_start().starts_with('[') => {
            let turns: Vec<Value> = serde_json::from_str(text).ok()?;
            // An answer may be any other JSON.
            let are_turns = || !turns.is_empty() && turns.iter().all(|it| turn(it.clone()).is_ok());
            (CONVERSATIONS.contains(&name) || are_turns()).then_some(turns)
        }
        _ => None,
    }
}

pub(super) fn system_prompt(record: &Object) -> Option<&str> {
    SYSTEM_PROMPTS.iter().filter_map(|&name| record.get(name)?.as_str()).find(|it| !it.is_empty())
}

/// The turns of the field `name`.
pub(super) fn turns(name: &str, listed: Vec<Value>) -> Result<Vec<Turn>, String> {
    let numbered = listed.into_iter().zip(1..);
    numbered
        .map(|(it, at)| turn(it).map_err(|cause| format!("turn {at} of {name:?} {cause}")))
        .collect()
}

/// `turns`, with the system prompt, tools and template arguments that their `record` has.
pub(super) fn with_extras(mut turns: Vec<Turn>, record: &Object) -> Result<Conversation, String> {
    if let Some(system) = system_prompt(record)
        && turns.first().is_some_and(|first| first.role() != "system")
    {
        turns.insert(0, Turn::system(system));
    }
    let mut extras = match parsed(record, "chat_template_kwargs")? {
        Value::Object(arguments) => arguments,
        _ => Object::new(),
    };
    extras.retain(|_, value| !value.is_null());
    match parsed(record, "tools")? {
        Value::Array(tools) if !tools.is_empty() => {
            drop(extras.insert("tools".into(), tools.into()))
        }
        Value::Array(_) | Value::Null => {}
        other => return Err(format!("the field \"tools\" is {}, not a list", json::kind(&other))),
    }
    Ok(Conversation { turns, extras })
}

/// A field that may be written as JSON inside a string.
fn parsed(record: &Object, name: &str) -> Result<Value, String> {
    match record.get(name) {
        Some(Value::String(text)) if text.trim().is_empty() => Ok(Value::Null),
        Some(Value::String(text)) => {
            text.parse().map_err(|error| format!("the field {name:?} is not JSON: {error}"))
        }
        other => Ok(other.cloned().unwrap_or_default()),
    }
}

fn turn(value: Value) -> Result<Turn, String> {
    let Value::Object(given) = value else {
        return Err(format!("is {}, not an object with a role and content", json::kind(&value)));
    };
    let mut fields = Object::new();
    let has_content = given.keys().any(|name| usual_name(name) == "content");
    // Parquet gives every turn the fields of all the others, as nulls.
    for (name, value) in given.into_iter().filter(|(_, value)| !value.is_null()) {
        fields.insert(usual_name(&name).to_owned(), value);
    }
    let speaker =
        fields.get("role").and_then(Value::as_str).ok_or("has no \"role\" or \"from\"")?;
    let speaker = speaker.trim().to_lowercase();
    let role = ROLES.iter().find(|(role, others)| *role == speaker || others.contains(&&*speaker));
    let (role, _) = role.ok_or_else(|| {
        format!("is by {speaker:?}, and not by the system, the user, the assistant or a tool")
    })?;
    // Calls may be JSON inside a string, and OpenAI once had a single one under another name.
    let calls = match (parsed(&fields, "tool_calls"), parsed(&fields, CALL)) {
        (Err(cause), _) | (_, Err(cause)) => return Err(format!("is faulty: {cause}")),
        (Ok(Value::Null), Ok(Value::Null)) => None,
        (Ok(Value::Null), Ok(call)) => Some(as_calls(call)),
        (Ok(Value::Array(calls)), _) => Some(calls.into()),
        (Ok(call), _) => Some(json!([call])),
    };
    fields.extend(calls.map(|calls| ("tool_calls".to_owned(), calls)));
    if !has_content && !fields.contains_key("tool_calls") {
        return Err("has no \"content\" or \"value\"".to_owned());
    }
    let mut content = fields.get("content").map_or(Ok(String::new()), text)?;
    if speaker == CALL {
        let calls = std::mem::take(&mut content).parse();
        let calls = calls.map_err(|error| format!("is a {CALL}, but not JSON: {error}"))?;
        fields.insert("tool_calls".into(), as_calls(calls));
    }
    if let Some(reasoning) = REASONING.iter().find_map(|name| fields.get(*name)).cloned() {
        fields.extend(REASONING[..2].iter().map(|&name| (name.to_owned(), reasoning.clone())));
    }
    fields.extend([("role".into(), (*role).into()), ("content".into(), content.into())]);
    let is_weightless = fields.get("weight").and_then(Value::as_f64) == Some(0.0);
    Ok(Turn { fields, counts: *role == Turn::ASSISTANT && !is_weightless })
}

/// One function's name and arguments, or a list of them, as `tool_calls`.
fn as_calls(functions: Value) -> Value {
    let all = if let Value::Array(all) = functions { all } else { vec![functions] };
    all.into_iter().map(|function| json!({ "type": "function", "function": function })).collect()
}

fn usual_name(name: &str) -> &str {
    match &*name.trim().to_lowercase() {
        "role" | "from" => "role",
        "content" | "value" => "content",
        _ => name,
    }
}

/// A turn's content, which may be a list of parts.
fn text(content: &Value) -> Result<String, String> {
    let part = |part: &Value| match (part["text"].as_str(), part["type"].as_str()) {
        (Some(text), None | Some("text" | "input_text" | "output_text")) => Ok(text.to_owned()),
        (_, kind) => {
            Err(format!("has a part of type {:?}, and only text is read", kind.unwrap_or("")))
        }
    };
    match content {
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) if parts.iter().all(|it| it.get("type").is_some()) => {
            parts.iter().map(part).collect()
        }
        // A number, or the data that a tool has returned.
        other => Ok(other.to_string()),
    }
}
