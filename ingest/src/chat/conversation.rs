//! A record's fields to the messages, the tools and the variables that a template is given.

use minijinja::{Value, value::ValueKind};
use shardmill_store::{checksum, literal};

use super::{
    message::{Message, Role},
    values::{attribute, decoded, entries, is_absent, items, list, one_or_more},
};
use crate::{
    fault::Fault,
    fields::{Shape, WantedFields},
    json,
};

/// Far above the longest runs of agents.
const MAX_MESSAGES: usize = 10_000;
/// The arguments of `apply_chat_template` that are no variables of the template.
const RESERVED: [&str; 8] = [
    "messages",
    "conversation",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "padding",
    "truncation",
    "max_length",
];

#[derive(Default)]
pub(crate) struct Conversation {
    pub(super) messages: Vec<Message>,
    pub(super) settings: Settings,
    /// Whether it is only a prompt and a completion that were both plain text.
    pub(super) plain: bool,
    /// Why it cannot be trained on. This is said only once the record has passed the filters.
    pub(super) refusal: Option<Fault>,
}

/// What a template is given besides the messages.
#[derive(Clone, Default)]
pub(super) struct Settings {
    /// A list that is not empty.
    pub tools: Option<Value>,
    /// An object that is not empty.
    pub variables: Option<Value>,
}

/// The values of a record, as [`WantedFields`] orders them.
struct RecordFields<'a> {
    /// The first values, where the scan of the record has parsed them already.
    parsed: &'a [Value],
    values: &'a [Option<String>],
    wanted: &'a WantedFields,
}

impl Conversation {
    /// The texts of its messages, thoughts and calls included, with a line break after each.
    pub(crate) fn text(&self) -> String {
        let mut text = String::new();
        let mut left: Vec<_> = self.messages.iter().rev().map(|it| it.value.clone()).collect();
        while let Some(value) = left.pop() {
            let from = left.len();
            match (value.as_str(), value.kind()) {
                (Some(part), _) => text.extend([part, "\n"]),
                (_, ValueKind::Seq) => left.extend(items(&value)),
                (_, ValueKind::Map) => {
                    let is_label = |key: &Value| matches!(key.as_str(), Some("role" | "type"));
                    left.extend(entries(&value).filter(|(key, _)| !is_label(key)).map(|it| it.1));
                }
                _ => {}
            }
            left[from..].reverse();
        }
        text
    }

    pub(crate) fn parse(
        parsed: &[Value],
        values: &[Option<String>],
        wanted: &WantedFields,
    ) -> Result<Self, String> {
        let fields = RecordFields { parsed, values, wanted };
        let (mut messages, plain) = match wanted.shape {
            Shape::Messages => {
                let given = list(fields.get(0)?);
                (parse_all(given.ok_or_else(|| fields.wrong(0, "a list of messages"))?, 0)?, false)
            }
            _ => fields.pair()?,
        };
        // A system message among the messages counts first, as it does in axolotl and
        // LLaMA-Factory.
        if let Some((at, system)) = fields.find(&["system", "system_prompt"])?
            && messages.first().is_some_and(|first| first.role != Role::System)
        {
            let message =
                Message::parse(minijinja::context! { role => "system", content => system });
            messages.insert(0, message.map_err(|_| fields.wrong(at, "text"))?);
        }
        if messages.len() > MAX_MESSAGES {
            return Err(format!("a conversation may have up to {MAX_MESSAGES} messages; split it"));
        }
        let mut settings = match fields.find(&["chat_template_kwargs"])? {
            Some((_, variables)) => Settings::parse(variables)
                .map_err(|fault| format!("its field \"chat_template_kwargs\" {fault}"))?,
            None => Settings::default(),
        };
        if let Some((at, given)) = fields.find(&["tools", "functions"])? {
            let given = tools(given).map_err(|()| fields.wrong(at, "a list of tools"))?;
            settings.tools = settings.tools.or(given);
        }
        let plain = plain && messages.len() == 2 && settings.tools.is_none();
        Ok(Self { refusal: fields.refusal(&messages), messages, settings, plain })
    }

    /// What is said in it apart from the system prompt, and a hash of all that is not said: the
    /// system prompt, the tools, the variables, and which messages have loss. What is said comes in
    /// two halves, of which the second starts at the last line of the last question.
    pub(crate) fn dialogue(&self) -> ([String; 2], u64) {
        let Settings { tools, variables } = &self.settings;
        let mut said = String::new();
        let mut setting = format!("{tools:?} {variables:?}");
        let mut answers = 0;
        let mut ending = 0;
        for message in &self.messages {
            let content = message.text().unwrap_or_else(|| message.get("content").to_string());
            if message.role == Role::System {
                setting.push_str(&content);
                continue;
            }
            answers += usize::from(message.role == Role::Assistant);
            if message.role == Role::Assistant && !(message.loss && message.without_loss.is_empty())
            {
                setting.push_str(&format!(" {answers} {:?}", message.without_loss));
            }
            said.push_str(message.get("reasoning_content").as_str().unwrap_or_default());
            if message.role == Role::User {
                ending = said.len() + content.trim_end().rfind('\n').map_or(0, |at| at + 1);
            }
            said.push_str(&content);
            for call in items(&message.get("tool_calls")) {
                said.push_str(&attribute(&call, "function").to_string());
            }
            said.push('\n');
        }
        let ending = said.split_off(ending);
        ([said, ending], checksum(0, setting.as_bytes()))
    }
}

impl Settings {
    /// From the keywords of `apply_chat_template`. A fault reads on from their name.
    pub(super) fn parse(keywords: Value) -> Result<Self, String> {
        let keywords = decoded(keywords);
        if keywords.kind() != ValueKind::Map && !keywords.is_none() {
            return Err("is not a JSON object of the template's variables".into());
        }
        if let Some(name) = RESERVED.iter().find(|name| attribute(&keywords, name).is_true()) {
            return Err(format!("sets {name:?}, which is no variable of a template; remove it"));
        }
        let tools = tools(attribute(&keywords, "tools"));
        let tools = tools.map_err(|()| "has \"tools\" that are not a list of tools")?;
        let variables: Value =
            entries(&keywords).filter(|(name, _)| name.as_str() != Some("tools")).collect();
        Ok(Self { tools, variables: Some(variables).filter(Value::is_true) })
    }
}

impl RecordFields<'_> {
    fn get(&self, at: usize) -> Result<Value, String> {
        if let Some(value) = self.parsed.get(at) {
            return Ok(value.clone());
        }
        let json = self.values[at].as_deref().unwrap_or("null");
        let path = &self.wanted.values[at];
        serde_json::from_str(json)
            .map_err(|error| format!("its field {path:?} cannot be read: {error}"))
    }

    /// The places of the fields with these names that the record has.
    fn places(&self, names: &[&str]) -> impl Iterator<Item = usize> {
        let beside = self.wanted.beside.iter().filter(|(at, _)| self.values[*at].is_some());
        beside.filter(|(_, name)| names.contains(name)).map(|(at, _)| *at)
    }

    /// The first field with one of these names that is neither null nor empty, and its place.
    fn find(&self, names: &[&str]) -> Result<Option<(usize, Value)>, String> {
        for at in self.places(names) {
            let value = self.get(at)?;
            if !is_absent(&value) && value.len() != Some(0) {
                return Ok(Some((at, value)));
            }
        }
        Ok(None)
    }

    fn wrong(&self, at: usize, expected: &str) -> String {
        let parsed = self.parsed.get(at).and_then(|value| serde_json::to_string(value).ok());
        let kind = json::kind(parsed.as_deref().or(self.values[at].as_deref()).unwrap_or_default());
        let is_beside = self.wanted.beside.iter().any(|(beside, _)| *beside == at);
        let remedy = if is_beside { "; rename the field if it means something else" } else { "" };
        format!("its field {:?} is {kind}, not {expected}{remedy}", self.wanted.values[at])
    }

    /// The messages of a prompt and its completion, and whether both were plain text.
    fn pair(&self) -> Result<(Vec<Message>, bool), String> {
        let mut messages = self.history()?;
        let halves = [(self.prompt()?, "user"), (self.get(1)?, "assistant")];
        let plain = halves.iter().all(|(half, _)| half.as_str().is_some());
        for (at, (half, role)) in halves.into_iter().enumerate() {
            let mut half = match half.kind() {
                ValueKind::String => vec![Message::new(role, half)],
                ValueKind::Seq => parse_all(items(&half).collect(), messages.len())?,
                _ => return Err(self.wrong(at, "text or messages")),
            };
            for message in half.iter_mut().filter(|_| at == 0) {
                (message.loss, message.without_loss) = (false, Vec::new());
            }
            messages.append(&mut half);
        }
        Ok((messages, plain))
    }

    /// Alpaca's prompt is its `instruction`, and its `input` on the next line.
    fn prompt(&self) -> Result<Value, String> {
        let prompt = self.get(0)?;
        let Some((at, other)) = self.find(&["instruction", "input"])? else { return Ok(prompt) };
        if !matches!(other.kind(), ValueKind::String | ValueKind::Number) {
            return Err(self.wrong(at, "text"));
        }
        let is_input = self.places(&["input"]).any(|input| input == at);
        Ok(match prompt.as_str() {
            None if prompt.is_none() => other.to_string().into(),
            None => return Err(self.wrong(0, "text, as Alpaca's fields are")),
            Some("") => other.to_string().into(),
            Some(instruction) if is_input => format!("{instruction}\n{other}").into(),
            Some(input) => format!("{other}\n{input}").into(),
        })
    }

    /// LLaMA-Factory's earlier turns, whose answers have loss.
    fn history(&self) -> Result<Vec<Message>, String> {
        let Some((at, history)) = self.find(&["history"])? else { return Ok(Vec::new()) };
        let turn = |turn: Value| match &*items(&turn).collect::<Vec<_>>() {
            [prompt, answer] if prompt.as_str().and(answer.as_str()).is_some() => Some([
                Message::new("user", prompt.clone()),
                Message::new("assistant", answer.clone()),
            ]),
            _ => None,
        };
        let turns = list(history).and_then(|turns| turns.into_iter().map(turn).collect());
        let turns: Vec<_> =
            turns.ok_or_else(|| self.wrong(at, "a list of pairs of a prompt and an answer"))?;
        Ok(turns.into_iter().flatten().collect())
    }

    /// What other trainers would make use of in this record, and a dataset cannot hold.
    fn refusal(&self, messages: &[Message]) -> Option<Fault> {
        let ends_in_answer = messages.last().is_some_and(|last| last.role == Role::Assistant);
        for &(at, name) in &self.wanted.beside {
            let Some(json) = self.values[at].as_deref() else { continue };
            let path = &self.wanted.values[at];
            let is_set = !matches!(json, "null" | "false" | "\"\"" | "\"[]\"")
                && json.strip_prefix('[').is_none_or(|rest| rest.trim_start() != "]");
            let fault: Fault = match name {
                "image" | "images" | "video" | "videos" | "audio" | "audios" if is_set => {
                    "holds more than text, which cannot be tokenized; remove it".into()
                }
                // A `label` of 0 is more often a class than a verdict.
                "kto_tag" if matches!(json, "0" | "0.0" | "\"0\"") => Fault::new(
                    "is 0, which marks an answer to avoid",
                    format!("keep the others with {{filter}} '{} == 1'", literal(path)),
                ),
                "label" | "kto_tag" if matches!(json, "false" | "\"false\"" | "\"False\"") => {
                    Fault::new(
                        "is false, which marks an answer to avoid",
                        format!(
                            "keep the others with {{filter}} '{} == true', or remove the field",
                            literal(path)
                        ),
                    )
                }
                "chosen" if is_set && !ends_in_answer => Fault::new(
                    "holds the last answer",
                    "add it to the messages, or read pairs with {prompt_field} and \
                     {completion_field}",
                ),
                "labels" if json.contains("-100") => MASK_OF_OTHER_TOKENS.into(),
                "completion_mask" | "assistant_masks" if is_set => MASK_OF_OTHER_TOKENS.into(),
                _ => continue,
            };
            return Some(fault.map_cause(|cause| format!("its field {path:?} {cause}")));
        }
        None
    }
}

const MASK_OF_OTHER_TOKENS: &str = "is a loss mask over tokens that were made elsewhere; remove it, and set \"weight\": 0 on the \
     answers that are to have no loss";

/// `before` messages come before these.
fn parse_all(messages: Vec<Value>, before: usize) -> Result<Vec<Message>, String> {
    let parse = |(message, number)| {
        Message::parse(message).map_err(|fault| format!("its message {number} {fault}"))
    };
    messages.into_iter().zip(before + 1..).map(parse).collect()
}

/// A list of tools, unless it is empty. The list, or each tool, may be given as JSON text.
fn tools(given: Value) -> Result<Option<Value>, ()> {
    let given = decoded(given);
    if !given.is_true() {
        return Ok(None);
    }
    let tools: Vec<_> = one_or_more(given).ok_or(())?.into_iter().map(decoded).collect();
    tools.iter().all(|tool| tool.kind() == ValueKind::Map).then(|| Some(tools.into())).ok_or(())
}
