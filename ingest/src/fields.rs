//! Which fields are read from each record, and how a dotted path finds one.

use shardmill_store::{Error, Result};

use crate::{Format, Options};

const FIELDS_SHOWN: usize = 40;

/// What is read from each record.
#[derive(Clone, Debug)]
pub(crate) struct Wanted {
    pub shape: Shape,
    /// Read only in [`Shape::Text`].
    pub text: String,
    pub id: String,
    /// Read as JSON: the fields of a conversation, and then the metadata.
    pub values: Vec<String>,
    /// Where the metadata start in `values`.
    pub metadata: usize,
    pub format: Option<Format>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Text,
    /// The values start with the messages and the tools.
    Messages,
    /// The values start with the prompt, the completion and the tools.
    Pair,
}

impl Shape {
    pub(crate) fn of(options: &Options) -> Self {
        match (&options.messages_field, &options.prompt_field, &options.completion_field) {
            (Some(_), ..) => Self::Messages,
            (None, None, None) => Self::Text,
            _ => Self::Pair,
        }
    }
}

impl Wanted {
    /// `metadata` are the dotted paths whose values each `Record` gets, in this order.
    pub(crate) fn new(options: &Options, metadata: &[String]) -> Result<Self> {
        let Options { messages_field, prompt_field, completion_field, .. } = options;
        let shape = Shape::of(options);
        if messages_field.is_some() && (prompt_field.is_some() || completion_field.is_some()) {
            return Err(Error::invalid(
                "give --messages-field, or --prompt-field and --completion-field, but not both",
            ));
        }
        if shape == Shape::Text && options.chat_template.is_some() {
            return Err(Error::invalid(
                "--chat-template needs --messages-field, or --prompt-field and --completion-field",
            ));
        }
        let named = |given: &Option<String>, usual: &str| given.as_deref().unwrap_or(usual).into();
        let mut values: Vec<String> = match shape {
            Shape::Text => Vec::new(),
            Shape::Messages => vec![named(messages_field, "messages"), "tools".into()],
            Shape::Pair => vec![
                named(prompt_field, "prompt"),
                named(completion_field, "completion"),
                "tools".into(),
            ],
        };
        let first = values.len();
        values.extend_from_slice(metadata);
        let (text, id) = (options.text_field.clone(), options.id_field.clone());
        Ok(Self { shape, text, id, values, metadata: first, format: options.format })
    }

    /// The fields that every record must have, each with the flag that names it.
    pub(crate) fn required(&self) -> Vec<(&str, &'static str)> {
        match self.shape {
            Shape::Text => vec![(&self.text, "--text-field")],
            Shape::Messages => vec![(&self.values[0], "--messages-field")],
            Shape::Pair => {
                vec![(&self.values[0], "--prompt-field"), (&self.values[1], "--completion-field")]
            }
        }
    }
}

/// Which of `names` a path starts with, and the rest of the path if there is any.
///
/// A name may itself hold dots. Where none is spelled as in the path, one that differs in case or
/// in the spaces around it will do, if it is the only one.
pub(crate) fn choose(
    names: impl Iterator<Item: AsRef<str>> + Clone,
    path: &str,
) -> Option<(usize, Option<&str>)> {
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
    a.trim().chars().flat_map(char::to_lowercase).eq(b.trim().chars().flat_map(char::to_lowercase))
}

/// Says that a field or column is missing, and which ones there are.
pub(crate) fn missing(
    noun: &str,
    (wanted, flag): (&str, &str),
    found: impl IntoIterator<Item: AsRef<str>>,
) -> String {
    let short = |name: &str| name.chars().take(80).collect::<String>();
    let found: Vec<_> =
        found.into_iter().take(FIELDS_SHOWN + 1).map(|name| short(name.as_ref())).collect();
    if found.is_empty() {
        return format!("it has no {noun} {wanted:?}, nor any other");
    }
    let has = |name: &str| found.iter().any(|found| found == name);
    let hint = match ["messages", "conversations"].into_iter().find(|name| has(name)) {
        _ if flag != "--text-field" => String::new(),
        Some(name) => format!(", or read conversations with --messages-field {name}"),
        None if has("prompt") && has("completion") => {
            ", or read pairs with --prompt-field prompt --completion-field completion".into()
        }
        None => String::new(),
    };
    let more = if found.len() > FIELDS_SHOWN { " and more" } else { "" };
    let names: Vec<_> = found.iter().take(FIELDS_SHOWN).map(|name| format!("{name:?}")).collect();
    let names = names.join(", ");
    format!("it has no {noun} {wanted:?}, only {names}{more}; choose one with {flag}{hint}")
}
