//! Which fields are read from each record, and how a dotted path finds one.

use std::sync::Arc;

use serde_json::Value;

use crate::fault::Fault;

const FIELDS_SHOWN: usize = 40;
/// The fields that TRL, axolotl or LLaMA-Factory read beside a conversation.
const BESIDE_CONVERSATIONS: [&str; 17] = [
    "system",
    "system_prompt",
    "tools",
    "functions",
    "chat_template_kwargs",
    "image",
    "images",
    "video",
    "videos",
    "audio",
    "audios",
    "label",
    "kto_tag",
    "chosen",
    "labels",
    "completion_mask",
    "assistant_masks",
];

/// What is read from each record.
#[derive(Clone, Debug)]
pub(crate) struct WantedFields {
    pub shape: Shape,
    /// Read only in [`Shape::Text`].
    pub text: String,
    pub id: String,
    /// Read as JSON: the fields of a conversation, and then the metadata.
    pub values: Vec<String>,
    /// The fields that a conversation may have beside it: the place of each in `values`, and its
    /// usual name.
    pub beside: Vec<(usize, &'static str)>,
    /// Where the metadata start in `values`.
    pub metadata: usize,
    /// How many of the first `values` may be parsed while a record is scanned: those that hold the
    /// conversation, or none if another path leads into one of them and so needs its JSON.
    pub parsed_in_scan: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Text,
    /// The values start with the messages.
    Messages,
    /// The values start with the prompt and the completion.
    Pair,
}

/// The dotted paths that the user has given.
#[derive(Clone, Copy)]
pub(crate) struct FieldNames<'a> {
    pub text: &'a str,
    pub id: &'a str,
    pub messages: Option<&'a str>,
    pub prompt: Option<&'a str>,
    pub completion: Option<&'a str>,
}

impl FieldNames<'_> {
    pub(crate) fn shape(self) -> Shape {
        match (self.messages, self.prompt, self.completion) {
            (Some(_), ..) => Shape::Messages,
            (None, None, None) => Shape::Text,
            _ => Shape::Pair,
        }
    }
}

/// What a record holds of the wanted fields.
#[derive(Default)]
pub(crate) struct RawRecord {
    pub text: String,
    pub id: Option<String>,
    /// As JSON, in the order of `WantedFields::values`. Those that it lacks at the end may be left
    /// off.
    pub values: Vec<Option<String>>,
    /// The first values, if they were parsed while the record was scanned. `values` lacks these.
    pub parsed: Vec<minijinja::Value>,
    pub repaired: bool,
}

impl WantedFields {
    /// `metadata` are the dotted paths whose values each `Record` gets, in this order.
    pub(crate) fn new(names: FieldNames, metadata: Vec<String>) -> Self {
        let shape = names.shape();
        let mut values: Vec<String> = match shape {
            Shape::Text => Vec::new(),
            Shape::Messages => vec![names.messages.unwrap_or("messages").into()],
            Shape::Pair => {
                let prompt = names.prompt.unwrap_or("prompt");
                let usual = if prompt == "instruction" { "output" } else { "completion" };
                vec![prompt.into(), names.completion.unwrap_or(usual).into()]
            }
        };
        let conversation = values.len();
        let beside = add_fields_beside(&mut values, shape);
        let first_metadata = values.len();
        values.extend(metadata);
        let others = values[conversation..].iter().map(String::as_str).chain([names.id]);
        let is_shared =
            { others }.any(|path| choose(values[..conversation].iter(), path).is_some());
        Self {
            shape,
            text: names.text.into(),
            id: names.id.into(),
            values,
            beside,
            metadata: first_metadata,
            parsed_in_scan: if is_shared { 0 } else { conversation },
        }
    }

    /// Reads these columns of a table as JSON, and no text. There must be at least one.
    pub(crate) fn columns(values: Vec<String>) -> Self {
        Self {
            shape: Shape::Messages,
            text: String::new(),
            id: "id".into(),
            metadata: values.len(),
            values,
            beside: Vec::new(),
            parsed_in_scan: 0,
        }
    }

    /// A record's metadata, from the fields that a dataset has kept.
    pub(crate) fn metadata_of(&self, kept: &[(Arc<str>, String)]) -> Vec<Value> {
        let value = |path: &String| {
            let (at, rest) = choose(kept.iter().map(|(name, _)| name), path)?;
            let mut value: Value = serde_json::from_str(&kept[at].1).ok()?;
            let steps = rest.into_iter().flat_map(|rest| rest.split('.'));
            let pointer: String = steps
                .map(|step| format!("/{}", step.replace('~', "~0").replace('/', "~1")))
                .collect();
            value.pointer_mut(&pointer).map(Value::take)
        };
        self.values[self.metadata..].iter().map(|path| value(path).unwrap_or_default()).collect()
    }

    /// The fields that every record must have, each with the option that names it.
    pub(crate) fn required(&self) -> Vec<(&str, &'static str)> {
        match self.shape {
            Shape::Text => vec![(&self.text, "text_field")],
            Shape::Messages => vec![(&self.values[0], "messages_field")],
            Shape::Pair => {
                vec![(&self.values[0], "prompt_field"), (&self.values[1], "completion_field")]
            }
        }
    }
}

/// Adds the paths of the fields that may stand beside those in `paths`, and gives
/// [`WantedFields::beside`]. Beside a nested field, they are looked for there and then at the top.
fn add_fields_beside(paths: &mut Vec<String>, shape: Shape) -> Vec<(usize, &'static str)> {
    let Some(first) = paths.first().cloned() else { return Vec::new() };
    let (parent, name) = first.split_at(first.rfind('.').map_or(0, |dot| dot + 1));
    let mut names = Vec::from(BESIDE_CONVERSATIONS);
    if shape == Shape::Pair {
        names.push("history");
        // Alpaca's prompt is in two fields, and either stands for both.
        names.extend(is_alike(name, "instruction").then_some("input"));
        names.extend(is_alike(name, "input").then_some("instruction"));
    }
    let mut beside = Vec::new();
    for name in names {
        for path in [format!("{parent}{name}"), name.into()] {
            if !paths.iter().any(|taken| is_alike(taken, &path)) {
                beside.push((paths.len(), name));
                paths.push(path);
            }
        }
    }
    beside
}

/// Which of `names` a path starts with, and the rest of the path if there is any.
///
/// A name may itself hold dots. Where none is spelled as in the path, one that differs in case or
/// in the spaces around it will do, if it is the only one.
pub(crate) fn choose(
    names: impl Iterator<Item: AsRef<str>> + Clone,
    path: &str,
) -> Option<(usize, Option<&str>)> {
    names.clone().next()?;
    let parts = || {
        let dotted = path.rmatch_indices('.').map(|(at, _)| (&path[..at], Some(&path[at + 1..])));
        [(path, None)].into_iter().chain(dotted)
    };
    let exact = parts().find_map(|(first, rest)| {
        let same = names.clone().enumerate().filter(|(_, name)| name.as_ref() == first);
        Some((same.last()?.0, rest))
    });
    exact.or_else(|| {
        parts().find_map(|(first, rest)| {
            let mut alike =
                names.clone().enumerate().filter(|(_, name)| is_alike(name.as_ref(), first));
            alike.next().filter(|_| alike.next().is_none()).map(|(at, _)| (at, rest))
        })
    })
}

fn is_alike(a: &str, b: &str) -> bool {
    if a.is_ascii() && b.is_ascii() {
        return a.trim().eq_ignore_ascii_case(b.trim());
    }
    a.trim().chars().flat_map(char::to_lowercase).eq(b.trim().chars().flat_map(char::to_lowercase))
}

/// Says that a field or column is missing, and which ones there are.
pub(crate) fn missing(
    noun: &str,
    (wanted, option): (&str, &str),
    found: impl IntoIterator<Item: AsRef<str>>,
) -> Fault {
    let short = |name: &str| name.chars().take(80).collect::<String>();
    let found: Vec<_> =
        found.into_iter().take(FIELDS_SHOWN + 1).map(|name| short(name.as_ref())).collect();
    if found.is_empty() {
        return format!("it has no {noun} {wanted:?}, nor any other").into();
    }
    let has = |name: &str| found.iter().any(|found| found == name);
    let hint = match ["messages", "conversations"].into_iter().find(|name| has(name)) {
        _ if option != "text_field" => String::new(),
        Some(name) => format!(", or read conversations with {{messages_field={name}}}"),
        None if has("prompt") && has("completion") => {
            ", or read pairs with {prompt_field=prompt} {completion_field=completion}".into()
        }
        None if has("instruction") && has("output") => {
            ", or read Alpaca's pairs with {prompt_field=instruction}".into()
        }
        None => String::new(),
    };
    let more = if found.len() > FIELDS_SHOWN { " and more" } else { "" };
    let names: Vec<_> = found.iter().take(FIELDS_SHOWN).map(|name| format!("{name:?}")).collect();
    let names = names.join(", ");
    Fault::new(
        format!("it has no {noun} {wanted:?}, only {names}{more}"),
        format!("choose one with {{{option}}}{hint}"),
    )
}
