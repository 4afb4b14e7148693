//! Where an answer's turn starts and ends, for a template without `{% generation %}` blocks.
//!
//! Between the last piece of text before an answer and the answer's first lies a gap that the
//! template has written. The turn starts where that gap leaves the generation prompt, since the
//! model writes all that follows. Likewise it ends where the gap after its last piece has given
//! what the template writes when the conversation stops there. A turn thus never reaches into
//! another message, however the template rewrites earlier turns.
//!
//! Each such question costs a rendering, so the answers are remembered by the text of the gap.

use std::ops::Range;

use super::{
    controls::Controls,
    dialect::Dialect,
    layout::{Place, Rendering, shared_start},
    message::{Message, Role},
    pieces::Kind,
    python::is_space,
    template::Ending,
};

/// Agents' runs have a few kinds of gaps, unless tools' data makes each one differ.
const MAX_REMEMBERED: usize = 32;

/// How a template opens and closes turns.
#[derive(Clone)]
pub(super) struct Habits {
    /// Whether it writes a generation prompt when it is asked to.
    pub prompts: bool,
    /// Whether it ends a turn itself. Otherwise the next message's header does, as for GLM.
    pub closes: bool,
    /// What it writes after the end of the last turn, such as the token that ends a document.
    pub trailer: String,
}

/// The gaps that have been seen.
#[derive(Default)]
pub(super) struct Gaps {
    before: Vec<GapBefore>,
    after: Vec<GapAfter>,
}

struct GapBefore {
    /// Of the message before the answer.
    role: Role,
    gap: String,
    prompt: String,
    start: usize,
}

struct GapAfter {
    /// Of the message after the answer.
    role: Option<Role>,
    /// The whole gap, or the rest of it from the token that ends the turn.
    rest: String,
    is_whole: bool,
    /// The bytes after the end of the turn.
    outside: usize,
}

pub(super) struct Turns<'a> {
    pub rendering: &'a Rendering<'a>,
    pub text: &'a str,
    pub places: &'a [Place],
    pub controls: &'a Controls,
    pub dialect: &'a Dialect,
    pub habits: &'a Habits,
    /// Those of the trial conversations, if they hold for this one.
    pub known: Option<&'a Gaps>,
    pub seen: Gaps,
}

impl Habits {
    /// From a rendering of a question, an answer, a question and an answer.
    pub(super) fn of(trial: &Rendering, controls: &Controls) -> Option<Self> {
        let last = trial.pieces.len().checked_sub(1).filter(|last| *last >= 3)?;
        let tail = |piece: usize, messages: usize, ending| {
            tail(trial, piece, trial.messages.len() - messages, ending).ok().flatten()
        };
        let prompt = tail(last - 1, 1, Ending::Prompt)?;
        let prompts = Some(&prompt) != tail(last - 1, 1, Ending::Complete).as_ref();
        let (end, between) =
            (tail(last, 0, Ending::Complete)?, tail(last - 2, 0, Ending::Complete)?);
        let first_token = |text: &str| controls.tokens(text).next();
        let shared = end[..boundary(controls, &end, shared_start(&end, &between))].trim_end().len();
        let closed = match first_token(&prompt).map(|token| &prompt[token]) {
            // A template that always writes the generation prompt ends all turns with one token.
            Some(token) if !prompts && end.contains(token) => end.find(token)? + token.len(),
            _ if shared > 0 => shared,
            _ => first_token(&end).map_or(end.trim_end().len(), |token| token.end),
        };
        let trailer = &end[closed..];
        let always_prompts = !trailer.trim().is_empty()
            && prompt.ends_with(trailer)
            && tail(last - 1, 0, Ending::Complete)?.starts_with(&prompt);
        Some(Self {
            prompts: prompts || always_prompts,
            closes: closed > 0,
            trailer: trailer.into(),
        })
    }
}

impl Turns<'_> {
    /// The parts of the text that the assistant writes in the messages that have loss, in order.
    pub(super) fn answers(&mut self) -> Result<Vec<Range<usize>>, String> {
        let (places, Rendering { messages, pieces, .. }) = (self.places, self.rendering);
        let message = |place: &Place| pieces[place.piece].message;
        let (mut answers, mut first, mut latest) = (Vec::<Range<usize>>::new(), 0, None);
        for run in places.chunk_by(|a, b| message(a) == message(b)) {
            let (at, last) = (message(&run[0]), first + run.len() - 1);
            if messages[at].loss {
                // Gemma 4 writes the results of a message's calls before the rest of that message.
                let goes_on = latest.replace(at) == Some(at);
                let start = if goes_on { run[0].whole.start } else { self.start(first)? };
                let start = start.max(answers.last().map_or(0, |answer| answer.end));
                answers.push(start..self.end(last)?.max(start));
            }
            first = last + 1;
        }
        Ok(answers)
    }

    fn message(&self, place: &Place) -> usize {
        self.rendering.pieces[place.piece].message
    }

    /// Where the turn starts whose first piece is at `place`.
    fn start(&mut self, place: usize) -> Result<usize, String> {
        let (own, before) = (&self.places[place], place.checked_sub(1).map(|at| &self.places[at]));
        let (at, from) = (self.message(own), before.map_or(0, |before| before.whole.end));
        let gap = &self.text[from..own.core.start];
        let previous = before.map(|before| self.message(before)).filter(|before| before + 1 == at);
        let role = previous.map(|previous| self.rendering.messages[previous].role);
        let all = self.known.into_iter().chain([&self.seen]).flat_map(|gaps| &gaps.before);
        let known = all.filter(|known| Some(known.role) == role).find_map(|known| {
            let whole = gap.starts_with(&known.prompt).then_some(known.prompt.len());
            whole.or((gap == known.gap).then_some(known.start))
        });
        if let Some(start) = known {
            return Ok(from + start);
        }
        if let Some(start) = (at == 0).then(|| self.end_of_header(gap)).flatten() {
            return Ok(from + start);
        }
        let Some(prompt) = self.prompt(at, before)? else {
            return match self.rendering.pieces[own.piece].kind {
                Kind::Call => Err(self.rendering.not_shown(own.piece)),
                _ => Ok(self.text[..own.whole.start].trim_end_matches(' ').len().max(from)),
            };
        };
        let (start, _) = aligned(self.controls, gap, &prompt);
        if let Some(role) = role.filter(|_| self.seen.before.len() < MAX_REMEMBERED) {
            self.seen.before.push(GapBefore { role, gap: gap.into(), prompt, start });
        }
        Ok(from + start)
    }

    /// Where the header ends in the gap before an answer that opens the conversation. The gap may
    /// hold the template's own system prompt, which a rendering of no messages would not show.
    fn end_of_header(&self, gap: &str) -> Option<usize> {
        let usual = self.known?.before.iter().filter(|known| known.role == Role::User);
        let found = usual.flat_map(|known| {
            let header = &known.gap[..known.start];
            let tokens = self.controls.tokens(header).map(|token| token.start);
            let starts = tokens.chain(header.match_indices('\n').map(|(at, _)| at + 1));
            let ends = starts.map(|at| &header[at..]).filter(|end| !end.trim().is_empty());
            ends.filter_map(|end| Some((end.len(), gap.rfind(end)? + end.len())))
        });
        found.max().map(|(_, end)| end)
    }

    /// What the template writes after the piece at `before` when the model is to give message `at`.
    fn prompt(&self, at: usize, before: Option<&Place>) -> Result<Option<String>, String> {
        let Rendering { messages, pieces, markers, .. } = self.rendering;
        if at == 0 || before.is_some_and(|before| self.message(before) >= at) {
            return Ok(None);
        }
        let marked = before.map_or(0..0, |before| before.piece..before.piece + 1);
        let mut messages = markers.put(&messages[..at], pieces, marked);
        // Without a generation prompt, the header is what comes before a plain answer.
        if !self.habits.prompts {
            let mut marks = String::new();
            markers.mark(pieces.len(), &mut marks);
            let mut answer = Message::new("assistant", format!("{marks}a{marks}"));
            self.dialect.adapt_content(&mut answer);
            messages.push(answer.value);
        }
        let ending = if self.habits.prompts { Ending::Prompt } else { Ending::Complete };
        let Some(mut rendered) = self.rendering.marked(messages, ending)? else { return Ok(None) };
        if !self.habits.prompts {
            let answer = rendered.found.pop_if(|(piece, _)| *piece == pieces.len());
            let Some((_, answer)) = answer else { return Ok(None) };
            rendered.text.truncate(rendered.text[..answer.start].trim_end_matches(' ').len());
        }
        let from = match (before, rendered.found.pop()) {
            (None, _) => 0,
            (Some(before), Some((_, core))) if core.end <= rendered.text.len() => {
                self.rendering.widened(&rendered.text, before.piece, core).whole.end
            }
            _ => return Ok(None),
        };
        Ok(Some(rendered.text.split_off(from)))
    }

    /// Where the turn ends whose last piece is at `place`.
    fn end(&mut self, place: usize) -> Result<usize, String> {
        let (own, after) = (&self.places[place], self.places.get(place + 1));
        let (at, to) =
            (self.message(own), after.map_or(self.text.len(), |after| after.whole.start));
        let gap = &self.text[own.whole.end..to];
        let role = self.rendering.messages.get(at + 1).map(|next| next.role);
        let is_usual = after.map(|after| self.message(after)) == role.map(|_| at + 1);
        let all = self.known.into_iter().chain([&self.seen]).flat_map(|gaps| &gaps.after);
        let all = all.filter(|known| is_usual && known.role == role);
        let fits = |known: &&GapAfter| match known.is_whole {
            true => gap == known.rest,
            false => gap.ends_with(&known.rest),
        };
        if let Some(known) = { all }.find(fits) {
            return Ok(to - known.outside);
        }
        let closing = match tail(self.rendering, own.piece, at + 1, Ending::Complete)? {
            Some(tail) => tail,
            None if self.rendering.pieces[own.piece].kind != Kind::Call => String::new(),
            None => return Err(self.rendering.not_shown(own.piece)),
        };
        let closing = closing.strip_suffix(&self.habits.trailer).unwrap_or(&closing);
        let closing = closing.trim_end_matches(is_space);
        let (mut end, is_all) = aligned(self.controls, gap, closing);
        if !is_all || closing.is_empty() || !self.habits.closes {
            // An earlier turn ends with another token than the last, or with the next header.
            let rest = gap[end..].trim_start_matches(is_space);
            let token = self.controls.tokens(rest).next().filter(|token| token.start == 0);
            end = token.map_or(end, |token| gap.len() - rest.len() + token.end);
        }
        if is_usual && self.seen.after.len() < MAX_REMEMBERED {
            let token = self.controls.tokens(&gap[..end]).last().filter(|token| token.end == end);
            let rest = gap[token.as_ref().map_or(0, |token| token.start)..].into();
            let (is_whole, outside) = (token.is_none(), gap.len() - end);
            self.seen.after.push(GapAfter { role, rest, is_whole, outside });
        }
        Ok(own.whole.end + end)
    }
}

/// What follows a piece when only the first `messages` are rendered.
fn tail(
    rendering: &Rendering,
    piece: usize,
    messages: usize,
    ending: Ending,
) -> Result<Option<String>, String> {
    let Rendering { markers, pieces, .. } = rendering;
    let messages = markers.put(&rendering.messages[..messages], pieces, piece..piece + 1);
    Ok(rendering.marked(messages, ending)?.and_then(|mut rendered| {
        let (_, core) = rendered.found.into_iter().next()?;
        let end = rendering.widened(&rendered.text, piece, core).whole.end;
        Some(rendered.text.split_off(end))
    }))
}

/// How much of `gap` spells `expected`, and whether that reaches the end of `expected`. Where the
/// two differ, they are taken up again at the next added token that both hold.
fn aligned(controls: &Controls, gap: &str, mut expected: &str) -> (usize, bool) {
    let mut rest = gap;
    loop {
        let same = shared_start(rest, expected);
        if same == expected.len() {
            return (gap.len() - rest.len() + same, true);
        }
        let same = boundary(controls, rest, same);
        (rest, expected) = (&rest[same..], &expected[same..]);
        let again = controls.tokens(expected).find_map(|token| {
            Some((rest.find(&expected[token.clone()])? + token.len(), token.end))
        });
        let Some((here, there)) = again else { return (gap.len() - rest.len(), false) };
        (rest, expected) = (&rest[here..], &expected[there..]);
    }
}

/// The last place up to `at` that is not within an added token, a tag or a word of `text`.
fn boundary(controls: &Controls, text: &str, at: usize) -> usize {
    if let Some(token) = controls.tokens(text).find(|token| token.end >= at && token.start < at) {
        return if token.end == at { at } else { token.start };
    }
    let (before, after) = text.split_at(at);
    let word = before.trim_end_matches(|c: char| !is_space(c) && !"<>[]".contains(c));
    if word.ends_with(['<', '[']) && !after.is_empty() {
        word.len() - 1
    } else if after.starts_with(char::is_alphanumeric) {
        before.trim_end_matches(char::is_alphanumeric).len()
    } else {
        at
    }
}
