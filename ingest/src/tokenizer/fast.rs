//! The fast engine, `tokenizers` 1.0, with each thread's table of words in front of its model.

use std::{
    cell::RefCell,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use serde_json::Value;
use tokenizers::Tokenizer as Reference;
use tokenizers_fast::pipeline::{
    Model, PipelineModelScratch, PipelineToken, PipelineTokenizer, Segment, SpecialSegmentIterator,
    normalize_all,
};

use super::{Ids, bpe, guarded, prepare, split::Splitter, words::Words};

/// Both engines must agree on these, and on each added token, or the fast one is not used.
const PROBES: [&str; 4] = [
    "Hello, world! It's 2024; I'LL pay $1,234.50 (or 7½%).\n\nNext\tline\r\n",
    "  def f(x_1):\n        return x_1**2  # ...  \n",
    "Ünï e\u{301} ﬁ Ａ straße İ привет مرحبا हिन्दी 漢字かなカナ 한글 🙂\u{a0}\u{3000}x",
    " ",
];
/// 4 MiB a thread. More gains nothing, as nearly all words that it lacks are new.
const WORD_LINES: usize = 1 << 16;

pub(super) struct Fast {
    engine: PipelineTokenizer,
    /// Tells its scratch from that of the process's other tokenizers.
    number: u64,
    parse_special_tokens: bool,
    /// Ids from here on stand for bytes that the real vocabulary lacks.
    placeholders: Option<u32>,
}

/// What one thread keeps from text to text.
struct Scratch {
    words: Words,
    splitter: Splitter,
    model: PipelineModelScratch,
}

impl Fast {
    pub(super) fn load(mut file: Value, parse_special_tokens: bool) -> tokenizers::Result<Self> {
        static LOADED: AtomicU64 = AtomicU64::new(0);
        tk_convert::canonicalize_value(&mut file)?;
        let placeholders = prepare::fill_in_bytes(&mut file);
        let engine = if bpe::suits(&file) {
            bpe::assemble(file)?
        } else {
            let text = serde_json::to_string(&file)?;
            drop(file);
            tokenizers_fast::from_json(&text)?
        };
        let number = LOADED.fetch_add(1, Relaxed);
        Ok(Self { engine, number, parse_special_tokens, placeholders })
    }

    /// Itself, if it gives the ids of `reference` for the probes.
    pub(super) fn checked(self, reference: &Reference) -> Result<Self, String> {
        let added = reference.get_added_tokens_decoder();
        let added: String =
            added.values().map(|token| format!("a {0}b{0} c\n{0}\n", token.content)).collect();
        let mut scratch = self.scratch(1).map_err(|error| error.to_string())?;
        let mut agrees = |text: &str| {
            let (mut ids, expected) = (Ids::new(), guarded(|| reference.encode_fast(text, false)));
            !self.encode_with(&mut scratch, text, &mut ids)
                || expected.is_ok_and(|expected| ids == expected.get_ids())
        };
        match PROBES.into_iter().all(&mut agrees) && agrees(&added) {
            true => Ok(self),
            false => Err("the fast one gives other ids".into()),
        }
    }

    /// Appends the ids of `text` and says so, or appends nothing.
    pub(super) fn encode(&self, text: &str, ids: &mut Ids) -> bool {
        thread_local!(static SCRATCH: RefCell<Option<(u64, Scratch)>> = const { RefCell::new(None) });
        SCRATCH.with_borrow_mut(|held| {
            if held.as_ref().is_none_or(|(number, _)| *number != self.number) {
                *held = self.scratch(WORD_LINES).ok().map(|scratch| (self.number, scratch));
            }
            held.as_mut().is_some_and(|(_, scratch)| self.encode_with(scratch, text, ids))
        })
    }

    fn scratch(&self, lines: usize) -> shardmill_store::Result<Scratch> {
        let (words, model) = (Words::new(lines)?, self.engine.get_model().init_scratch());
        Ok(Scratch { words, splitter: Splitter::default(), model })
    }

    fn encode_with(&self, scratch: &mut Scratch, text: &str, ids: &mut Ids) -> bool {
        let start = ids.len();
        let highest = |ids| PipelineToken::cast_slice(ids).iter().copied().fold(0, u32::max);
        let done = guarded(|| self.run(scratch, text, ids)).is_ok()
            && self.placeholders.is_none_or(|first| highest(&ids[start..]) < first);
        if !done {
            ids.truncate(start);
        }
        done
    }

    /// The steps of the engine's `encode_into`: added tokens, normalizing, more added tokens, words.
    fn run(&self, scratch: &mut Scratch, text: &str, ids: &mut Ids) -> tokenizers::Result<()> {
        let (Scratch { words, splitter, model }, engine) = (scratch, &self.engine);
        self.between_added_tokens(text, false, ids, |text, offset, ids| {
            let text = normalize_all(engine.get_normalizers(), text, offset)?;
            self.between_added_tokens(&text, true, ids, |text, _, ids| {
                let spans = splitter.words(engine.get_pre_tokenizer(), text)?;
                let new = |word: &str, ids: &mut Ids| {
                    engine.get_model().tokenize_pipeline(word, model, ids)
                };
                words.encode(text, spans, ids, new)
            })
        })
    }

    /// Appends the id of each added token, and gives `take` the other parts with their offsets.
    fn between_added_tokens(
        &self,
        text: &str,
        is_normalized: bool,
        ids: &mut Ids,
        mut take: impl FnMut(&str, usize, &mut Ids) -> tokenizers::Result<()>,
    ) -> tokenizers::Result<()> {
        let (added, as_text) = (self.engine.get_added_vocabulary(), !self.parse_special_tokens);
        for segment in SpecialSegmentIterator::new(text, added, is_normalized, as_text) {
            match segment {
                Segment::SpecialToken(id) => ids.push(id.into()),
                Segment::Text { text, input_offset } => take(text, input_offset, ids)?,
            }
        }
        Ok(())
    }
}
