//! A record's fields to the messages that a template is given.

use minijinja::{Value, context, value::ValueKind};

use crate::{
    fields::{Shape, Wanted},
    json,
};

/// Far above the longest runs of agents.
const MAX_MESSAGES: usize = 10_000;

pub(crate) struct Conversation {
    /// Each an object with a `role`.
    pub(super) messages: Vec<Value>,
    /// The first of the messages that may have loss.
    pub(super) completion: usize,
    pub(super) tools: Value,
    /// Whether it is a prompt and a completion that were both plain text.
    pub(super) plain: bool,
}

impl Conversation {
    /// `values` are a record's, as [`Wanted`] orders them.
    pub(crate) fn parse(values: &[Option<String>], wanted: &Wanted) -> Result<Self, String> {
        let field = |at: usize| {
            let (json, path) = (values[at].as_deref().unwrap_or("null"), &wanted.values[at]);
            let value = serde_json::from_str::<Value>(json);
            value.map_err(|error| format!("its field {path:?} cannot be read: {error}"))
        };
        let wrong = |at: usize, expected: &str| {
            let kind = json::kind(values[at].as_deref().unwrap_or_default());
            format!("its field {:?} is {kind}, not {expected}", wanted.values[at])
        };
        let (messages, completion, plain, tools) = if wanted.shape == Shape::Messages {
            let messages = list(field(0)?).ok_or_else(|| wrong(0, "a list of messages"))?;
            (messages, 0, false, 1)
        } else {
            let half = |at: usize, role: &str| match field(at)? {
                content if content.kind() == ValueKind::String => {
                    Ok((vec![context! { role, content }], true))
                }
                value => list(value).zip(Some(false)).ok_or_else(|| wrong(at, "text or messages")),
            };
            let (prompt, completion) = (half(0, "user")?, half(1, "assistant")?);
            let first = prompt.0.len();
            ([prompt.0, completion.0].concat(), first, prompt.1 && completion.1, 2)
        };
        if messages.len() > MAX_MESSAGES {
            return Err(format!("a conversation may have up to {MAX_MESSAGES} messages; split it"));
        }
        let messages = messages.into_iter().zip(1..).map(|(message, number)| {
            checked(message).map_err(|fault| format!("its message {number} {fault}"))
        });
        let messages = messages.collect::<Result<_, _>>()?;
        let tools = match field(tools)? {
            value if !value.is_true() => Value::from(()),
            value => list(value).ok_or_else(|| wrong(tools, "a list of tools"))?.into(),
        };
        Ok(Self { messages, completion, tools, plain })
    }

    /// The assistant's messages, each with whether it has loss. OpenAI's files mark one that has
    /// none with a weight of 0.
    pub(super) fn answers(&self) -> impl Iterator<Item = (usize, bool)> {
        let answers = self.messages.iter().enumerate().filter(|(_, message)| {
            matches!(attribute(message, "role").as_str(), Some("assistant" | "model"))
        });
        answers.map(|(at, message)| {
            let weight = attribute(message, "weight");
            (at, at >= self.completion && (!weight.is_number() || weight.is_true()))
        })
    }
}

/// Tables often hold a list as the text of its JSON.
fn list(value: Value) -> Option<Vec<Value>> {
    let value =
        value.as_str().map_or(Some(value.clone()), |text| serde_json::from_str(text).ok())?;
    (value.kind() == ValueKind::Seq).then(|| value.try_iter().into_iter().flatten().collect())
}

/// The message, with ShareGPT's names turned into the usual ones.
fn checked(mut message: Value) -> Result<Value, &'static str> {
    if message.kind() != ValueKind::Map {
        return Err("is not an object with a \"role\" and a \"content\"");
    }
    if attribute(&message, "role").is_undefined()
        && let Some(from) = attribute(&message, "from").as_str()
    {
        let role = match from {
            "human" => "user",
            "gpt" => "assistant",
            other => other,
        };
        message =
            with(&with(&message, "role", role.into()), "content", attribute(&message, "value"));
    }
    if attribute(&message, "role").as_str().is_none() {
        return Err("has no \"role\"");
    }
    match attribute(&message, "content").kind() {
        ValueKind::String | ValueKind::Seq => Ok(message),
        _ if attribute(&message, "tool_calls").is_true() => Ok(message),
        ValueKind::None | ValueKind::Undefined => Err("has no \"content\""),
        _ if attribute(&message, "role").as_str() == Some("tool") => Ok(message),
        _ => Err("has a \"content\" that is not text"),
    }
}

pub(super) fn attribute(object: &Value, name: &str) -> Value {
    object.get_attr(name).unwrap_or_default()
}

pub(super) fn entries(object: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    object.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}

/// A copy of an object, with one field set.
pub(super) fn with(object: &Value, name: &str, value: Value) -> Value {
    entries(object).chain([(name.into(), value)]).collect()
}

/// A copy of a value, in which `change` has had its say on each string and each field's name.
pub(super) fn changed(value: &Value, change: &mut dyn FnMut(&str) -> Option<String>) -> Value {
    match value.kind() {
        ValueKind::Map => {
            entries(value).map(|(k, v)| (changed(&k, change), changed(&v, change))).collect()
        }
        ValueKind::Seq => {
            value.try_iter().into_iter().flatten().map(|v| changed(&v, change)).collect()
        }
        _ => value.as_str().and_then(change).map_or_else(|| value.clone(), Value::from),
    }
}
