//! Splitting English into words.
//!
//! The papers leave open what a word is, and their thresholds depend on it. As in the Penn Treebank
//! and in FineWeb's own pipeline, punctuation marks and clitics are words of their own.

use std::ops::Range;

const ONES: u64 = u64::MAX / 255;

/// The words of one text. Its buffers serve one text after another.
#[derive(Default)]
pub(super) struct Words {
    /// Each word's bytes, or their hash if they are more than eight.
    pub keys: Vec<u64>,
    /// The characters in all words before each word, and last in all of them.
    pub offsets: Vec<u32>,
    /// The words that are only punctuation, and their characters.
    pub marks: usize,
    pub mark_chars: usize,
    /// The words without a letter, marks included.
    pub letterless: usize,
    chars: u32,
    /// The marks that follow the word that is being split, last first.
    suffixes: Vec<Range<usize>>,
}

impl Words {
    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn split(&mut self, text: &str) {
        self.keys.clear();
        self.offsets.clear();
        self.offsets.push(0);
        (self.marks, self.mark_chars, self.letterless, self.chars) = (0, 0, 0, 0);
        let bytes = text.as_bytes();
        let is_gap = |at: usize| bytes.get(at).is_none_or(|byte| *byte <= b' ');
        let mut at = 0;
        while at < bytes.len() {
            if bytes[at] <= b' ' {
                at += 1;
                continue;
            }
            let letters = letters_at(bytes, at);
            let mut end = at + letters;
            if is_gap(end) {
                self.push(key(bytes, at..end), letters);
            } else if letters > 0 && is_gap(end + 1) && ends_a_word(&bytes[at..=end]) {
                self.push(key(bytes, at..end), letters);
                self.push_mark(bytes[end]);
                end += 1;
            } else {
                let mut all = 0;
                while !is_gap(end) {
                    all |= bytes[end];
                    end += 1;
                }
                match all.is_ascii() {
                    true => self.split_token(text, at..end),
                    false => self.split_run(text, at..end),
                }
            }
            at = end + 1;
        }
    }

    fn push(&mut self, key: u64, chars: usize) {
        self.chars += chars as u32;
        self.keys.push(key);
        self.offsets.push(self.chars);
    }

    fn push_mark(&mut self, mark: u8) {
        self.letterless += 1;
        self.marks += 1;
        self.mark_chars += 1;
        self.push(mark.into(), 1);
    }

    #[inline]
    fn push_any(&mut self, text: &str, range: Range<usize>) {
        let bytes = text.as_bytes();
        match bytes[range.clone()] {
            [] => {}
            [mark] if !mark.is_ascii_alphanumeric() => self.push_mark(mark),
            _ if letters_at(bytes, range.start) >= range.len() => {
                self.push(key(bytes, range.clone()), range.len());
            }
            _ => self.push_mixed(text, range),
        }
    }

    fn push_mixed(&mut self, text: &str, range: Range<usize>) {
        let word = &text[range.clone()];
        let chars = if word.is_ascii() { word.len() } else { word.chars().count() };
        if !word.contains(char::is_alphabetic) {
            self.letterless += 1;
            if !word.contains(char::is_numeric) {
                self.marks += 1;
                self.mark_chars += chars;
            }
        }
        self.push(key(text.as_bytes(), range), chars);
    }

    /// Splits what lies between two ASCII spaces, and may hold other spaces.
    fn split_run(&mut self, text: &str, run: Range<usize>) {
        let mut start = run.start;
        for (at, space) in text[run.clone()].match_indices(char::is_whitespace) {
            self.split_token(text, start..run.start + at);
            start = run.start + at + space.len();
        }
        self.split_token(text, start..run.end);
    }

    fn split_token(&mut self, text: &str, Range { mut start, mut end }: Range<usize>) {
        while let length @ 1.. = prefix(&text[start..end]) {
            self.push_any(text, start..start + length);
            start += length;
        }
        while let length @ 1.. = suffix(&text[start..end]) {
            self.suffixes.push(end - length..end);
            end -= length;
        }
        let (token, base) = (&text[start..end], start);
        let mut at = letters_at(text.as_bytes(), start).max(1);
        if at < token.len() && !is_address(token) {
            while at < token.len() {
                let length = infix(token, at);
                if length > 0 {
                    self.push_any(text, start..base + at);
                    start = base + at + length;
                    self.push_any(text, base + at..start);
                }
                at += length.max(1);
                at += letters_at(text.as_bytes(), base + at);
            }
        }
        self.push_any(text, start..end);
        while let Some(range) = self.suffixes.pop() {
            self.push_any(text, range);
        }
    }
}

/// Eight bytes, with zeros past the end.
#[inline]
fn load(bytes: &[u8], at: usize) -> u64 {
    match bytes[at..].first_chunk() {
        Some(eight) => u64::from_le_bytes(*eight),
        None => bytes[at..].iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte)),
    }
}

/// The number of ASCII letters from `start` on, counted eight at a time.
#[inline]
fn letters_at(bytes: &[u8], start: usize) -> usize {
    let mut at = start;
    loop {
        let eight = load(bytes, at);
        let lower = (eight | (ONES * 0x20)) & (ONES * 0x7F);
        let from_a = lower + ONES * u64::from(0x80 - b'a');
        let past_z = lower + ONES * u64::from(0x7F - b'z');
        let others = (!from_a | past_z | eight) & (ONES * 0x80);
        if others != 0 {
            return at - start + others.trailing_zeros() as usize / 8;
        }
        at += 8;
    }
}

/// The key of a word that is not empty.
#[inline]
pub(super) fn key(bytes: &[u8], Range { mut start, end }: Range<usize>) -> u64 {
    let mut hash = 0;
    while end - start > 8 {
        hash = mix(hash ^ load(bytes, start));
        start += 8;
    }
    hash ^ (load(bytes, start) & (u64::MAX >> (64 - 8 * (end - start))))
}

#[inline]
pub(super) fn mix(value: u64) -> u64 {
    let product = u128::from(value ^ 0x243F_6A88_85A3_08D3) * 0x9E37_79B9_7F4A_7C15;
    product as u64 ^ (product >> 64) as u64
}

/// Whether `c` is a word of its own at either end of another.
#[inline]
fn stands_alone(c: char) -> bool {
    const MARKS: [bool; 128] = {
        let (mut table, mut marks) = ([false; 128], b",:;!?()[]{}<>_#*&'\"`".as_slice());
        while let [mark, rest @ ..] = marks {
            table[*mark as usize] = true;
            marks = rest;
        }
        table
    };
    match MARKS.get(c as usize) {
        Some(is_mark) => *is_mark,
        None => !c.is_alphanumeric() && !('\u{300}'..'\u{370}').contains(&c),
    }
}

/// Whether the last byte, after ASCII letters, is plainly a word of its own. No abbreviation is as
/// long.
#[inline]
fn ends_a_word(token: &[u8]) -> bool {
    match token {
        [_, _, _, _, .., b'a'..=b'z', b'.'] => true,
        [.., last] => last.is_ascii() && stands_alone(char::from(*last)),
        [] => false,
    }
}

/// The bytes of the mark that `token` starts with.
fn prefix(token: &str) -> usize {
    match token.as_bytes() {
        [b'.', b'.', ..] => token.len() - token.trim_start_matches('.').len(),
        [b'+', b'0'..=b'9', ..] => 0,
        [b'%' | b'=' | b'$' | b'+', ..] => 1,
        _ => token.chars().next().filter(|c| stands_alone(*c)).map_or(0, char::len_utf8),
    }
}

/// The bytes of the mark or the clitic that `token` ends with.
fn suffix(token: &str) -> usize {
    match token.as_bytes() {
        [.., b'.', b'.'] => token.len() - token.trim_end_matches('.').len(),
        [.., b'0'..=b'9', b'+' | b'$' | b'%'] => 1,
        [.., b'A'..=b'Z', b'A'..=b'Z', b'.'] => 1,
        [.., b'A'..=b'Z' | b'/' | b'\\' | b'=' | b'$' | b'@' | b'~' | b'^', b'.'] => 0,
        [_, .., b'.'] => usize::from(!is_abbreviation(token)),
        [.., last] if last.is_ascii_alphabetic() => clitic(token),
        _ => token.chars().next_back().filter(|c| stands_alone(*c)).map_or(0, char::len_utf8),
    }
}

fn clitic(token: &str) -> usize {
    let stem = token.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let Some(word) = stem.strip_suffix(['\'', '’']) else { return 0 };
    match &token[stem.len()..] {
        "s" | "S" | "m" | "d" | "ll" | "re" | "ve" => token.len() - word.len(),
        "t" if word.ends_with('n') => token.len() - word.len() + 1,
        _ => 0,
    }
}

fn is_abbreviation(token: &str) -> bool {
    matches!(token.as_bytes(), [b'a'..=b'z', b'.'])
        || matches!(token, "e.g." | "i.e." | "a.m." | "p.m." | "vs." | "Inc." | "Ltd." | "Co.")
        || matches!(token, "Mr." | "Mrs." | "Ms." | "Dr." | "Prof." | "St." | "Jr." | "Gen.")
}

/// A link or a mail address is one word.
fn is_address(token: &str) -> bool {
    let bytes = token.as_bytes();
    let (host, path) = bytes.split_at(bytes.iter().position(|b| *b == b'/').unwrap_or(bytes.len()));
    let top = host.iter().rev().take_while(|byte| byte.is_ascii_lowercase()).count();
    match &host[..host.len() - top] {
        [.., b':'] => path.starts_with(b"//") && path.contains(&b'.'),
        [.., last, b'.'] => top > 1 && last.is_ascii_alphanumeric(),
        _ => false,
    }
}

/// The bytes of the mark at `at`, if it stands between two words.
fn infix(token: &str, at: usize) -> usize {
    let bytes = token.as_bytes();
    if bytes[at].is_ascii_alphanumeric() || !token.is_char_boundary(at) {
        return 0;
    }
    let rest = &token[at..];
    let Some((before, mark)) = token[..at].chars().next_back().zip(rest.chars().next()) else {
        return 0;
    };
    let length = match mark {
        '.' => rest.len() - rest.trim_start_matches('.').len(),
        '-' if !before.is_alphanumeric() => return 0,
        '-' => (rest.len() - rest.trim_start_matches('-').len()).min(3),
        _ => mark.len_utf8(),
    };
    let after = rest[length..].chars().next().unwrap_or(' ');
    let is_quote = |c| matches!(c, '\'' | '"' | '`' | ',' | '’' | '”' | '“');
    let in_formula = before.is_ascii_digit() && after.is_ascii_digit();
    let between_words = before.is_alphanumeric() && after.is_alphabetic();
    let splits = match mark {
        '.' if length > 1 => true,
        '.' => {
            (before.is_lowercase() || is_quote(before)) && (after.is_uppercase() || is_quote(after))
        }
        ',' => before.is_alphabetic() && after.is_alphabetic(),
        '-' => between_words || in_formula,
        '+' | '*' | '^' => in_formula,
        ':' | '<' | '>' | '=' | '/' | '~' | '–' | '—' => between_words,
        // Ellipses, box drawings, dingbats and emoji.
        '…' | '\u{FFFD}' | '\u{2300}'..='\u{27BF}' | '\u{1F000}'..='\u{1FAFF}' => true,
        _ => false,
    };
    if splits { length } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_and_clitics_are_words_of_their_own() {
        let mut words = Words::default();
        words.split("(Mr. Lee's) well-known café,\u{a0}e.g. isn’t 3.5% at www.a-b.org/x... Extraordinarily so.");
        let expected = "( Mr. Lee 's ) well - known café , e.g. is n’t 3.5 % at www.a-b.org/x ... \
                        Extraordinarily so .";
        let keys = expected.split(' ').map(|word| key(word.as_bytes(), 0..word.len()));
        assert_eq!(words.keys, keys.collect::<Vec<_>>());
        assert_eq!((words.marks, words.letterless), (7, 8));
    }
}
