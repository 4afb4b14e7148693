//! The quality rules of Gopher, C4 and FineWeb, which are all meant for English.

mod c4;
mod fineweb;
mod gopher;
mod repetition;
mod words;

use std::{borrow::Cow, cell::RefCell};

use self::{c4::LineEnds, repetition::Repeats, words::Words};
use super::{language, script};
use crate::Quality;

/// A thread keeps its buffers only after texts up to this size.
const KEPT_TEXT_BYTES: usize = 1 << 20;

/// The rule that a text fails, and by how much.
pub(super) struct Failure {
    pub rule: &'static str,
    pub cause: String,
}

type Outcome<T = ()> = Result<T, Failure>;

#[derive(Default)]
struct Buffers {
    words: Words,
    repeats: Repeats,
}

thread_local! {
    static BUFFERS: RefCell<Buffers> = RefCell::default();
}

/// Gives what is left of the text, if the rules keep it but remove some of it.
pub(super) fn check(quality: Quality, original: &str) -> Outcome<Option<String>> {
    if !script::is_latin(original) {
        return Ok(None);
    }
    let text = match memchr::memchr(b'\r', original.as_bytes()) {
        Some(_) => Cow::from(original.replace("\r\n", "\n")),
        None => Cow::from(original),
    };
    let left = match text.len() > KEPT_TEXT_BYTES {
        true => apply(quality, &text, &mut Buffers::default()),
        false => BUFFERS.with_borrow_mut(|buffers| apply(quality, &text, buffers)),
    };
    Ok(left?.filter(|left| left != original))
}

fn apply(quality: Quality, text: &str, buffers: &mut Buffers) -> Outcome<Option<String>> {
    let is_foreign = || language::detect(text).is_some_and(|code| code != "en");
    match quality {
        Quality::Gopher => gopher::check(text, buffers, is_foreign).map(|()| None),
        Quality::C4 => c4::clean(text, LineEnds::Punctuated, &mut buffers.words).map(Some),
        Quality::Fineweb => {
            gopher::check(text, buffers, is_foreign)?;
            let left = c4::clean(text, LineEnds::Any, &mut buffers.words)?;
            fineweb::check(&left, buffers).map(|()| Some(left))
        }
    }
}

fn at_most(rule: &'static str, part: usize, whole: usize, limit: f64, what: &str) -> Outcome {
    let share = part as f64 / whole.max(1) as f64;
    if share > limit { Err(failure(rule, share, what, "over", limit)) } else { Ok(()) }
}

fn at_least(rule: &'static str, part: usize, whole: usize, limit: f64, what: &str) -> Outcome {
    let share = part as f64 / whole.max(1) as f64;
    if share < limit { Err(failure(rule, share, what, "under", limit)) } else { Ok(()) }
}

fn failure(rule: &'static str, share: f64, what: &str, side: &str, limit: f64) -> Failure {
    let cause = format!("{:.1}% {what}, which is {side} {:.0}%", 100.0 * share, 100.0 * limit);
    Failure { rule, cause }
}

/// [`str::split`], with vector instructions.
fn split<'a>(text: &'a str, separator: &'static str) -> impl Iterator<Item = &'a str> {
    let ends = memchr::memmem::find_iter(text.as_bytes(), separator).chain([text.len()]);
    let mut start = 0;
    ends.map(move |end| &text[std::mem::replace(&mut start, end + separator.len())..end])
}

fn is_terminal(c: char) -> bool {
    matches!(c, '.' | '!' | '?' | '。' | '！' | '？' | '．' | '‼' | '‽' | '⁇' | '⁈' | '⁉')
}
