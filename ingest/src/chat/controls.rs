//! Control tokens: those that a template writes count, and those that a message spells do not.
//!
//! The engine knows each by a name that no text holds (`tokenizer/prepare.rs`). A marker breaks
//! every spelling in the messages before they are rendered, so each whole one that is found
//! afterwards is the template's, and is given that name.

use std::{collections::HashSet, ops::Range};

use aho_corasick::{AhoCorasick, MatchKind};

use super::python::is_space;

/// A token that the tokenizer finds before its model runs.
pub(crate) struct Added {
    pub spelling: String,
    /// What the engine knows it by. That of an ordinary word is its spelling.
    pub name: String,
    pub id: u32,
}

pub(super) struct Controls {
    /// The longest first.
    added: Vec<Added>,
    finder: AhoCorasick,
    /// What a control token starts with, and is longer than.
    starts: HashSet<String>,
    ids: HashSet<u32>,
}

/// A conversation as the engine is given it.
pub(crate) struct Spelled {
    pub text: String,
    /// The parts of the text that have loss.
    pub answers: Vec<Range<usize>>,
    /// Where the control tokens are, and their ids.
    pub controls: Vec<(Range<usize>, u32)>,
    /// Of the text as it was rendered.
    pub bytes: usize,
}

impl Controls {
    pub(super) fn new(mut added: Vec<Added>) -> Result<Self, String> {
        added.retain(|token| !token.spelling.trim().is_empty());
        added.sort_by_key(|token| (std::cmp::Reverse(token.spelling.len()), token.id));
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(added.iter().map(|token| &token.spelling))
            .map_err(|error| error.to_string())?;
        let hidden = || added.iter().filter(|token| token.name != token.spelling);
        let starts = hidden().flat_map(|Added { spelling, .. }| {
            spelling.char_indices().skip(1).map(|(at, _)| spelling[..at].to_string())
        });
        let (starts, ids) = (starts.collect(), hidden().map(|token| token.id).collect());
        Ok(Self { added, finder, starts, ids })
    }

    pub(super) fn is_control(&self, id: u32) -> bool {
        self.ids.contains(&id)
    }

    fn find<'a>(&'a self, text: &'a str) -> impl Iterator<Item = (Range<usize>, &'a Added)> {
        let found = self.finder.find_iter(text).map(|at| (at.range(), &self.added[at.pattern()]));
        found.filter(|(_, token)| token.name != token.spelling)
    }

    /// The added token that `text` starts with.
    pub(super) fn first<'a>(&self, text: &'a str) -> Option<&'a str> {
        let longest = self.added.first()?.spelling.len();
        let found = self.finder.find(&text[..text.ceil_char_boundary(longest)])?;
        (found.start() == 0).then(|| &text[..found.end()])
    }

    /// Where an answer ends within all that is rendered for it, and the token that ends it. After
    /// that token a template may write spaces, and one more that ends the whole text.
    pub(super) fn end_of_turn<'a>(&self, turn: &'a str) -> (usize, Option<&'a str>) {
        let found: Vec<_> = self.finder.find_iter(turn).map(|at| at.range()).collect();
        let end = turn.trim_end_matches(is_space).len();
        match &found[..] {
            [.., before, last] if last.end == end && turn[before.end..last.start] == *"\n" => {
                (before.end, Some(&turn[before.clone()]))
            }
            [.., last] if last.end == end => (end, Some(&turn[last.clone()])),
            _ => (end, None),
        }
    }

    /// `text` with a marker in each control token that it spells, or starts to spell at its end,
    /// where the template may join it to the next. `None` if it needs none.
    pub(super) fn escape(&self, text: &str, marker: char) -> Option<String> {
        let trimmed = text.trim_end_matches(is_space);
        let longest = self.added.first()?.spelling.len();
        let tail = trimmed.ceil_char_boundary(trimmed.len().saturating_sub(longest))..trimmed.len();
        let begun =
            tail.filter(|at| trimmed.get(*at..).is_some_and(|end| self.starts.contains(end)));
        let mut places: Vec<_> = begun.collect();
        // One token may start within another.
        let mut from = 0;
        while let Some((found, _)) = self.find(&text[from..]).next() {
            places.push(from + found.start);
            from = text.ceil_char_boundary(from + found.start + 1);
        }
        places.sort_unstable();
        let (mut escaped, mut from) = (String::new(), 0);
        for at in places.iter().map(|at| text.ceil_char_boundary(at + 1)) {
            escaped.push_str(&text[std::mem::replace(&mut from, at)..at]);
            escaped.push(marker);
        }
        (!places.is_empty()).then(|| escaped + &text[from..])
    }

    /// Names the control tokens in a rendered text, and takes the marker out.
    pub(super) fn spell(&self, rendered: &str, answers: &[Range<usize>], marker: char) -> Spelled {
        let (mut text, mut controls, mut bytes) = (String::new(), Vec::new(), 0);
        let mut edges = answers.iter().flat_map(|span| [span.start, span.end]).peekable();
        let (mut moved, mut from) = (Vec::new(), 0);
        let all = self.find(rendered).map(|(at, token)| (at, Some(token)));
        for (at, token) in all.chain([(rendered.len()..rendered.len(), None)]) {
            let before = text.len();
            while let Some(edge) = edges.next_if(|edge| *edge <= at.start) {
                let edge = edge.max(from);
                text.extend(rendered[std::mem::replace(&mut from, edge)..edge].split(marker));
                moved.push(text.len());
            }
            text.extend(rendered[from..at.start].split(marker));
            bytes += text.len() - before + at.len();
            if let Some(token) = token {
                controls.push((text.len()..text.len() + token.name.len(), token.id));
                text.push_str(&token.name);
            }
            from = at.end;
        }
        let answers = moved.as_chunks::<2>().0.iter().map(|[start, end]| *start..*end).collect();
        Spelled { text, answers, controls, bytes }
    }
}
