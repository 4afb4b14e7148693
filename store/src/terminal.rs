//! Keeping users' text from steering a terminal.

use std::{borrow::Cow, fmt::Write, io::IsTerminal};

/// `text` as it may be written to `stream`: exact in a pipe or a file, and on a terminal with its
/// control characters escaped. Line ends and tabs stay.
pub fn for_stream<'a>(text: &'a str, stream: &impl IsTerminal) -> Cow<'a, str> {
    escaped(text, stream, |rest| rest.starts_with(['\n', '\t']) || rest.starts_with("\r\n"))
}

/// The same for a name or a table's cell, which must also stay on its line.
pub fn for_line<'a>(text: &'a str, stream: &impl IsTerminal) -> Cow<'a, str> {
    escaped(text, stream, |_| false)
}

/// `stays` gets the text from a control character on.
fn escaped<'a>(text: &'a str, stream: &impl IsTerminal, stays: fn(&str) -> bool) -> Cow<'a, str> {
    if !stream.is_terminal() {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for (at, character) in text.char_indices() {
        // The two overrides of direction can make a name read as another.
        let steers = character.is_control() || matches!(character, '\u{202d}' | '\u{202e}');
        if steers && !stays(&text[at..]) {
            // This is JSON's escape too, so a line of JSON keeps its meaning.
            let _ = write!(shown, "\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown.into()
}
