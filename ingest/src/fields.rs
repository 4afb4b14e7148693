//! Which fields are read from each record, and how a dotted path finds one.

use shardmill_store::{Error, Result};

use crate::{Format, Options};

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
pub(crate) struct Wanted {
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
    pub format: Option<Format>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Text,
    /// The values start with the messages.
    Messages,
    /// The values start with the prompt and the completion.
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
        for (flag, is_given) in [
            ("--chat-template", options.chat_template.is_some()),
            ("--chat-template-kwargs", options.chat_template_kwargs.is_some()),
        ] {
            if shape == Shape::Text && is_given {
                return Err(Error::invalid(format!(
                    "{flag} needs --messages-field, or --prompt-field and --completion-field"
                )));
            }
        }
        let named = |given: &Option<String>, usual: &str| given.as_deref().unwrap_or(usual).into();
        let mut values: Vec<String> = match shape {
            Shape::Text => Vec::new(),
            Shape::Messages => vec![named(messages_field, "messages")],
            Shape::Pair => {
                let prompt: String = named(prompt_field, "prompt");
                let usual = if prompt == "instruction" { "output" } else { "completion" };
                vec![prompt, named(completion_field, usual)]
            }
        };
        let beside = add_fields_beside(&mut values, shape);
        let first = values.len();
        values.extend_from_slice(metadata);
        let (text, id) = (options.text_field.clone(), options.id_field.clone());
        Ok(Self { shape, text, id, values, beside, metadata: first, format: options.format })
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

/// Adds the paths of the fields that may stand beside those in `paths`, and gives
/// [`Wanted::beside`]. Beside a nested field, they are looked for there and then at the top.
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
        None if has("instruction") && has("output") => {
            ", or read Alpaca's pairs with --prompt-field instruction".into()
        }
        None => String::new(),
    };
    let more = if found.len() > FIELDS_SHOWN { " and more" } else { "" };
    let names: Vec<_> = found.iter().take(FIELDS_SHOWN).map(|name| format!("{name:?}")).collect();
    let names = names.join(", ");
    format!("it has no {noun} {wanted:?}, only {names}{more}; choose one with {flag}{hint}")
}
