//! Conversations to text, as the tokenizer's chat template writes them.

mod answers;
mod controls;
mod conversation;
mod python;
mod template;

use std::{
    collections::{BTreeMap, HashSet},
    ops::RangeInclusive,
};

use self::{
    answers::Search,
    controls::Controls,
    conversation::{attribute, changed},
    template::Template,
};
pub(crate) use self::{
    controls::{Added, Spelled},
    conversation::Conversation,
};

/// Of the last plane for private use. Each conversation gets three that it does not hold.
const MARKERS: RangeInclusive<char> = '\u{10FF00}'..='\u{10FFFD}';

pub(crate) struct Chat {
    /// `None` if a prompt and its completion are only joined.
    template: Option<Template>,
    controls: Controls,
}

impl Chat {
    /// `templates` are by name, and `tokens` by the variable that a template has for each.
    pub(crate) fn new(
        templates: BTreeMap<String, String>,
        tokens: BTreeMap<String, String>,
        added: Vec<Added>,
    ) -> Result<Self, String> {
        let template = (!templates.is_empty()).then(|| Template::new(templates, tokens));
        Ok(Self { template: template.transpose()?, controls: Controls::new(added)? })
    }

    pub(crate) fn has_template(&self) -> bool {
        self.template.is_some()
    }

    pub(crate) fn is_control(&self, id: u32) -> bool {
        self.controls.is_control(id)
    }

    /// `None` for a conversation in which nothing is said.
    pub(crate) fn render(&self, conversation: &Conversation) -> Result<Option<Spelled>, String> {
        if conversation.messages.is_empty() {
            return Ok(None);
        }
        let Some(template) = &self.template else { return joined(conversation) };
        if !conversation.answers().any(|(_, loss)| loss) {
            return Err("it has no message of the \"assistant\" to learn from".into());
        }
        let [marker, start, end] = unused_markers(conversation)?;
        let escape = |value| changed(value, &mut |text| self.controls.escape(text, marker));
        let conversation = &Conversation {
            messages: conversation.messages.iter().map(escape).collect(),
            tools: escape(&conversation.tools),
            ..*conversation
        };
        let search = Search { chat: self, template, conversation, markers: [start, end] };
        let (text, answers) = search.render()?;
        Ok(Some(self.controls.spell(&text, &answers, marker)))
    }
}

fn joined(conversation: &Conversation) -> Result<Option<Spelled>, String> {
    let ([prompt, completion], true) = (&*conversation.messages, conversation.plain) else {
        return Err("messages need a chat template; give one with --chat-template".into());
    };
    let [prompt, completion] = [prompt, completion].map(|m| attribute(m, "content").to_string());
    let (start, text) = (prompt.len(), prompt + &completion);
    let (answers, bytes) = (Vec::from_iter(Some(start..text.len())), text.len());
    Ok((bytes > 0).then_some(Spelled { text, answers, controls: Vec::new(), bytes }))
}

fn unused_markers(conversation: &Conversation) -> Result<[char; 3], String> {
    let mut used = HashSet::new();
    for value in conversation.messages.iter().chain([&conversation.tools]) {
        changed(value, &mut |text| {
            let places = memchr::memchr_iter(0xF4, text.as_bytes());
            used.extend(places.filter_map(|at| text[at..].chars().next()));
            None
        });
    }
    let unused: Vec<_> = MARKERS.filter(|marker| !used.contains(marker)).take(3).collect();
    unused.try_into().map_err(|_| "it holds nearly all of U+10FF00 to U+10FFFD; remove them".into())
}
