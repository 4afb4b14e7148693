//! Where the assistant's answers are in a rendered conversation.
//!
//! A template with `{% generation %}` says so itself. Otherwise the conversation is rendered once
//! more, with markers around each answer's content. An answer that is more than its content, as a
//! call of a tool is, or whose markers the template cuts off, is found as what the conversation up
//! to it adds to the prompt before it.

use std::ops::Range;

use minijinja::Value;

use super::{
    Chat, Conversation,
    conversation::{attribute, with},
    python::is_space,
    template::Template,
};

/// The fields that give a message more to say than its content.
const MORE: [&str; 5] =
    ["tool_calls", "function_call", "reasoning_content", "reasoning", "thinking"];

pub(super) struct Search<'a> {
    pub chat: &'a Chat,
    pub template: &'a Template,
    pub conversation: &'a Conversation,
    /// Two characters that the conversation does not hold.
    pub markers: [char; 2],
}

impl Search<'_> {
    /// The text, and the parts of it that have loss.
    pub(super) fn render(&self) -> Result<(String, Vec<Range<usize>>), String> {
        let Conversation { messages, tools, .. } = self.conversation;
        let answers: Vec<_> = self.conversation.answers().collect();
        let marked = self.template.render(messages, tools, false, Some(self.markers))?;
        let (text, tagged) = self.unmark(&marked);
        let spans = match tagged {
            Some(tagged) if tagged.len() == answers.len() => tagged,
            Some(tagged) if !tagged.is_empty() && answers.iter().all(|(_, loss)| *loss) => {
                return Ok((text, tagged));
            }
            _ => self.search(&text, &answers)?,
        };
        let spans = spans.into_iter().zip(answers).filter(|(_, (_, loss))| *loss);
        Ok((text, spans.map(|(span, _)| span).collect()))
    }

    fn search(&self, text: &str, answers: &[(usize, bool)]) -> Result<Vec<Range<usize>>, String> {
        let messages = &self.conversation.messages;
        let is_simple = |at: &usize| {
            attribute(&messages[*at], "content").as_str().is_some()
                && MORE.iter().all(|name| !attribute(&messages[*at], name).is_true())
        };
        let all = answers.iter().map(|(at, _)| *at);
        // Templates cut an answer at the end of its thoughts, and test an empty one.
        let is_safe = |at: &usize| {
            let content = attribute(&messages[*at], "content");
            content
                .as_str()
                .is_some_and(|text| !text.trim().is_empty() && !text.contains("</think>"))
        };
        let simple: Vec<_> = all.clone().filter(is_simple).filter(is_safe).collect();
        let found =
            self.contents(text, &simple, false).or_else(|| self.contents(text, &simple, true));
        let mut found = simple.into_iter().zip(found.into_iter().flatten()).peekable();
        let mut spans = Vec::<Range<usize>>::new();
        for at in all {
            let from = spans.last().map_or(0, |span| span.end);
            let span = match found.next_if(|(simple, _)| *simple == at) {
                Some((_, content)) => Some(self.with_end_of_turn(text, content)),
                None => self.added(text, at, from)?.or_else(|| {
                    let content = self.contents(text, &[at], true)?.pop()?;
                    Some(self.with_end_of_turn(text, content))
                }),
            };
            spans.push(span.ok_or_else(|| {
                format!(
                    "the chat template does not show where its message {} is; give --chat-template \
                     one with {{% generation %}} around each answer",
                    at + 1
                )
            })?);
        }
        Ok(spans)
    }

    /// Where the contents of some messages are in `text`, if markers there change nothing else.
    /// For a template that trims, `inside` puts them within a content's outer spaces.
    fn contents(&self, text: &str, these: &[usize], inside: bool) -> Option<Vec<Range<usize>>> {
        let ([start, end], mut messages) = (self.markers, self.conversation.messages.clone());
        for &at in these {
            let content = attribute(&messages[at], "content");
            let content = content.as_str()?;
            let rest = if inside { content.trim_start_matches(is_space) } else { content };
            let core = if inside { rest.trim_end_matches(is_space) } else { rest };
            let (before, after) = (&content[..content.len() - rest.len()], &rest[core.len()..]);
            let marked = Value::from(format!("{before}{start}{core}{end}{after}"));
            messages[at] = with(&messages[at], "content", marked);
        }
        let marked = self.template.render(&messages, &self.conversation.tools, false, None).ok()?;
        let (unmarked, spans) = self.unmark(&marked);
        spans.filter(|spans| unmarked == text && spans.len() == these.len())
    }

    /// What message `at` adds to the prompt before it, as found in `text` after `from`.
    fn added(&self, text: &str, at: usize, from: usize) -> Result<Option<Range<usize>>, String> {
        let Conversation { messages, tools, .. } = self.conversation;
        let Ok(prompt) = self.template.render(&messages[..at], tools, true, None) else {
            return Ok(None);
        };
        let answered = self.template.render(&messages[..=at], tools, false, None)?;
        let start = shared_start(&prompt, &answered);
        let (end, end_of_turn) = self.chat.controls.end_of_turn(&answered[start..]);
        let answer = &answered[start..start + end];
        Ok(if answer.is_empty() {
            None
        } else if text.starts_with(&answered[..start + end]) {
            Some(start..start + end)
        } else if let Some(token) = end_of_turn.filter(|_| text.starts_with(&answered[..start])) {
            // The template writes an earlier answer in another way than the last.
            text[start..].find(token).map(|at| start..start + at + token.len())
        } else {
            // It has moved something, such as the tools, to a later turn.
            text[from..].find(answer).map(|at| from + at..from + at + answer.len())
        })
    }

    /// The model also writes the spaces before a content, and the token that ends its turn.
    fn with_end_of_turn(&self, text: &str, content: Range<usize>) -> Range<usize> {
        let start = text[..content.start].trim_end_matches(' ').len();
        let rest = text[content.end..].trim_start_matches(is_space);
        let end = self.chat.controls.first(rest).map(|token| text.len() - rest.len() + token.len());
        start..end.unwrap_or(content.end)
    }

    /// A text without the markers, and what they enclose if they come in pairs.
    fn unmark(&self, marked: &str) -> (String, Option<Vec<Range<usize>>>) {
        let (mut text, mut places) = (String::with_capacity(marked.len()), Vec::new());
        let (mut from, mut paired) = (0, true);
        // Both start with this byte, as all of the last planes do.
        for at in memchr::memchr_iter(0xF4, marked.as_bytes()) {
            if let Some(marker) = marked[at..].chars().next().filter(|c| self.markers.contains(c)) {
                text.push_str(&marked[std::mem::replace(&mut from, at + marker.len_utf8())..at]);
                paired &= marker == self.markers[places.len() % 2];
                places.push(text.len());
            }
        }
        text.push_str(&marked[from..]);
        let (pairs, odd) = places.as_chunks::<2>();
        (text, (paired && odd.is_empty()).then(|| pairs.iter().map(|[a, b]| *a..*b).collect()))
    }
}

fn shared_start(a: &str, b: &str) -> usize {
    a.floor_char_boundary(a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count())
}
