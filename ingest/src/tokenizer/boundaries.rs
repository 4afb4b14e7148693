//! Word boundaries for SentencePiece's BPE, as in Llama 2, Mistral and Gemma.
//!
//! Such a tokenizer hands its model a whole document as one word, which no table can remember and
//! whose merging takes forty times its size. But no merge can join two characters that no token
//! holds side by side, so a cut between them leaves the ids as they are.

use serde_json::Value;
use tokenizers::pipeline::Span;

const SPACE: &str = "▁";
const LINE_END: &str = "\n";

pub(super) struct Boundaries {
    /// The characters that some token holds directly before `SPACE`.
    before_space: Vec<char>,
    /// The same for `LINE_END`, or `None` if that is an unknown token, which may fuse with another.
    before_line_end: Option<Vec<char>>,
}

impl Boundaries {
    /// `model` is in the engine's form. This gives `None` if a cut could change an id.
    pub(super) fn of(model: &Value) -> Option<Self> {
        let is_set = |name: &str| {
            model[name] == true || model[name].as_str().is_some_and(|text| !text.is_empty())
        };
        let sees_word_edges =
            ["byte_level", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"];
        if model["type"] != "BPE" || sees_word_edges.into_iter().any(is_set) {
            return None;
        }
        let vocab = model["vocab"].as_object()?;
        // An unknown character is dropped without this token, and its neighbours then meet.
        let unknown = model["unk_token"].as_str()?;
        // A token that stands for another character must not merge, as its spelling hides that one.
        let merges_a_stand_in = |token: &String| {
            (token.contains("<0x") && token.len() > "<0x00>".len())
                || (token.contains(unknown) && token != unknown)
        };
        if !vocab.contains_key(SPACE) || vocab.keys().any(merges_a_stand_in) {
            return None;
        }
        let before = |mark: &str| {
            let mut found = Vec::new();
            for token in vocab.keys() {
                let places = token.match_indices(mark);
                found.extend(places.filter_map(|(at, _)| token[..at].chars().next_back()));
            }
            found.sort_unstable();
            found.dedup();
            found
        };
        let knows_line_end = vocab.contains_key(LINE_END)
            || (is_set("byte_fallback") && vocab.contains_key("<0x0A>"));
        let before_line_end = knows_line_end.then(|| before(LINE_END));
        Some(Self { before_space: before(SPACE), before_line_end })
    }

    /// Appends the words that `span` of `text` can be cut into.
    pub(super) fn cut(&self, text: &str, span: Span, words: &mut Vec<Span>) {
        let (whole, mut start) = (&text[span.range()], span.start);
        for at in memchr::memchr2_iter(SPACE.as_bytes()[0], b'\n', whole.as_bytes()) {
            let joining = match &whole[at..] {
                rest if rest.starts_with(SPACE) => Some(&self.before_space),
                rest if rest.starts_with(LINE_END) => self.before_line_end.as_ref(),
                _ => None,
            };
            if let Some((joining, before)) = joining.zip(whole[..at].chars().next_back())
                && joining.binary_search(&before).is_err()
            {
                let end = span.start + at as u32;
                words.push(Span { start, end });
                start = end;
            }
        }
        words.push(Span { start, end: span.end });
    }
}
