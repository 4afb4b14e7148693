//! A dataset's documents as this tokenizer would have made them.
//!
//! With the same vocabulary the ids are copied, and at most the start and end tokens change. With
//! another, the text is decoded and tokenized again, provided that the ids still hold all of it.

use std::{borrow::Cow, collections::BTreeMap, ops::Range, sync::Arc};

use parking_lot::Mutex;
use shardmill_shards::{Dataset, TokenizerInfo, Tokens};
use shardmill_store::{Error, Result};

use super::{
    Encoded, Files, Ids, Tokenizer, definition::Definition, files::TOKENIZER, mask::loss_mask,
    vocabulary::Vocabulary,
};
use crate::{Options, Special, chat::Spelled, fault::Fault, input::StoredDocument};

/// A tokenizer that does not give one of these back has lost text that a corpus is sure to hold.
const PROBES: [(&str, &str); 6] = [
    ("spaces", "a, b . c-d  e   f "),
    ("capital letters", "A Capital"),
    ("line breaks and tabs", "a\nb\n\n\tc\r\nd\n"),
    ("accents", "café naïve"),
    ("ligatures and full-width forms", "a ﬁ ² … Ａ，\u{a0}b"),
    ("rare characters", "a 中文 ภาษา 𓀀 🦀 ꙮ"),
];
/// Most tokenizers in use lose one of these, and the text still says the same.
const MINOR_PROBES: [(&str, &str); 4] = [
    ("control characters", "a\u{4}b"),
    ("a space at a document's start", " a"),
    ("the difference between ▁ and a space", "a▁b"),
    ("the difference between composed and decomposed accents", "e\u{301}"),
];

/// What is known of the tokenizer of some input datasets.
struct Decoding {
    /// One of those datasets, which decodes for all.
    dataset: Dataset,
    /// The ids that a document may start with.
    start: Ids,
    /// The ids of the special tokens, rising.
    special: Ids,
    loses: Vec<&'static str>,
    minor_losses: Vec<&'static str>,
}

/// The tokenizers of the input datasets, each loaded when it is first needed.
#[derive(Default)]
pub(super) struct Decodings(Mutex<Vec<Arc<Decoding>>>);

impl Decodings {
    fn of(&self, dataset: &Dataset) -> Result<Arc<Decoding>> {
        let theirs = &dataset.manifest().tokenizer;
        let is_same = |known: &&Arc<Decoding>| {
            let known = &known.dataset.manifest().tokenizer;
            (known.hash, known.bos) == (theirs.hash, theirs.bos)
                && known
                    .files
                    .values()
                    .map(|it| it.hash)
                    .eq(theirs.files.values().map(|it| it.hash))
        };
        let mut loaded = self.0.lock();
        if let Some(known) = loaded.iter().find(is_same) {
            return Ok(Arc::clone(known));
        }
        let decoding = Arc::new(Decoding::load(dataset)?);
        loaded.push(Arc::clone(&decoding));
        Ok(decoding)
    }
}

impl Decoding {
    fn load(dataset: &Dataset) -> Result<Self> {
        let bos = dataset.manifest().tokenizer.bos;
        let files = Files::stored_in(dataset)?;
        let options = Options { eos: Some("none".into()), ..Options::default() };
        let tokenizer = Tokenizer::load(&files, &options).or_else(|_| {
            Tokenizer::load(&files, &Options { bos: Some("none".into()), ..options.clone() })
        })?;
        let is_lost = |text: &str| {
            let mut ids = Ids::new();
            tokenizer.engine.encode(text, &mut ids).is_err()
                || dataset.decode(&ids).ok().is_none_or(|decoded| decoded != text)
        };
        let lost = |probes: &[(&'static str, &str)]| {
            probes.iter().filter(|(_, text)| is_lost(text)).map(|(what, _)| *what).collect()
        };
        let added = Vocabulary::complete(&mut Definition::read(&files)?, &files)?.added;
        // Imported documents may have the usual start token although their dataset names none.
        let has_usual_start = bos.is_none() || bos == tokenizer.info.bos;
        Ok(Self {
            dataset: dataset.clone(),
            special: added.values().filter(|token| token.special).map(|token| token.id).collect(),
            loses: lost(&PROBES),
            minor_losses: lost(&MINOR_PROBES),
            start: if has_usual_start { tokenizer.start } else { Ids::from_iter(bos) },
        })
    }

    /// Where a document's ids are without its start and end tokens.
    fn body(&self, ids: &[u32], eos: Option<u32>) -> Range<usize> {
        let end = ids.len() - usize::from(ids.last() == eos.as_ref());
        let start = if ids[..end].starts_with(&self.start) { self.start.len() } else { 0 };
        start..end
    }

    fn decode(&self, ids: &[u32]) -> Result<String, Fault> {
        self.dataset.decode(ids).map_err(|error| error.to_string().into())
    }
}

impl StoredDocument {
    fn tokenizer(&self) -> &TokenizerInfo {
        &self.dataset.manifest().tokenizer
    }

    pub(crate) fn tokens(&self) -> Tokens {
        let empty = Tokens::new(self.dataset.manifest().token_width);
        Tokens { ids: self.entry().ids.into(), flips: self.flips.clone(), ..empty }
    }
}

impl Tokenizer {
    /// One that can only copy ids, and so needs no files.
    pub(crate) fn of_bare_ids(info: &TokenizerInfo) -> Result<Self> {
        let options = Options { eos: Some("none".into()), ..Options::default() };
        let special = |id: Option<u32>| {
            id.map(|id| Special { token: String::new(), id, source: "the dataset".into() })
        };
        let unused = Self::load(&Files::without_tokens(), &options)?;
        let info = TokenizerInfo { files: BTreeMap::new(), ..info.clone() };
        Ok(Self { eos: special(info.eos), bos: special(info.bos), info, ..unused })
    }

    /// Fails unless the documents of `dataset` can be given this tokenizer's ids, and, if
    /// `needs_text`, be decoded.
    pub(crate) fn check_stored(
        &self,
        dataset: &Dataset,
        options: &Options,
        needs_text: bool,
    ) -> Result<()> {
        let manifest = dataset.manifest();
        let theirs = &manifest.tokenizer;
        let name = dataset.store().location();
        let refuse =
            |why: String, hint| Err(Error::invalid(format!("{name} {why}")).with_hint(hint));
        let is_same = theirs.hash == self.info.hash;
        let is_templated = self.chat.as_ref().is_some_and(|chat| chat.has_template());
        let has_masks = manifest.loss_tokens < manifest.tokens;
        let is_given_another = (options.given_eos().is_some() && theirs.eos != self.info.eos)
            || (options.given_bos().is_some() && theirs.bos != self.info.bos);
        if is_templated && !(is_same && theirs.eos == self.info.eos) {
            return refuse(
                "has another vocabulary or end token than the conversations beside it".into(),
                "ingest it alone with this {tokenizer} and {eos} first",
            );
        } else if is_same && has_masks && is_given_another {
            return refuse(
                "holds conversations, whose start and end tokens cannot be changed".into(),
                "leave out {bos} and {eos}, or ingest the original records",
            );
        } else if !needs_text && self.copies(theirs, false) {
            return Ok(());
        } else if !theirs.files.contains_key(TOKENIZER) {
            return refuse(
                "was stored without a tokenizer, so its text is not known, and its ids only go \
                 with those of the same vocabulary size and end token"
                    .into(),
                "import it again with its {tokenizer}",
            );
        } else if !is_same && !theirs.turn_ends.is_empty() {
            return refuse(
                format!("holds conversations in the chat template of {}", theirs.name),
                "ingest the original records with the new {tokenizer}",
            );
        }
        let decoding = self.decodings.of(dataset)?;
        if (needs_text || !is_same) && !decoding.loses.is_empty() {
            let lost = decoding.loses.join(", nor ");
            return refuse(
                format!("cannot give its text back, since {} does not keep {lost}", theirs.name),
                "ingest the original files",
            );
        }
        if !is_same && !decoding.minor_losses.is_empty() {
            let lost = decoding.minor_losses.join(", nor ");
            log::warn!(
                "{name} is tokenized again as it decodes: {} does not keep {lost}",
                theirs.name
            );
        }
        Ok(())
    }

    /// Whether a document's ids stay as they are. A chat template has framed a conversation.
    fn copies(&self, theirs: &TokenizerInfo, is_conversation: bool) -> bool {
        let is_templated = self.chat.as_ref().is_some_and(|chat| chat.has_template());
        theirs.hash == self.info.hash
            && (is_conversation
                || is_templated
                || (theirs.bos, theirs.eos) == (self.info.bos, self.info.eos))
    }

    pub(crate) fn keeps_ids(&self, document: &StoredDocument) -> bool {
        !document.is_edited && self.copies(document.tokenizer(), document.is_conversation)
    }

    /// A document's text, without its start and end tokens.
    pub(crate) fn text_of(&self, document: &StoredDocument) -> Result<String, Fault> {
        let decoding = self.decodings.of(&document.dataset).map_err(|error| error.to_string())?;
        let ids = document.tokens().to_vec();
        decoding.decode(&ids[decoding.body(&ids, document.tokenizer().eos)])
    }

    /// Puts in `ids` those of a document that does not keep its own, and its loss mask in `mask`,
    /// which stays empty if it has none.
    pub(crate) fn encode_stored(
        &self,
        document: &StoredDocument,
        ids: &mut Ids,
        mask: &mut Vec<bool>,
    ) -> Result<Option<Encoded>, Fault> {
        let decoding = self.decodings.of(&document.dataset).map_err(|error| error.to_string())?;
        let tokens = document.tokens();
        let all = tokens.to_vec();
        let body = decoding.body(&all, document.tokenizer().eos);
        let old = &all[body.clone()];
        mask.clear();
        if document.tokenizer().hash == self.info.hash && !document.is_edited {
            ids.clone_from(&self.start);
            ids.extend(old.iter().chain(&self.info.eos));
            return Ok(
                (!old.is_empty()).then_some(Encoded { tokens: ids.len() as u64, text_bytes: 0 })
            );
        }
        self.check_special(&decoding, old, !document.is_conversation)?;
        let text = document.text.clone().map_or_else(|| decoding.decode(old), Ok)?;
        let Some(encoded) = self.encode(&text, ids)? else { return Ok(None) };
        if document.is_conversation {
            let old_mask = tokens.mask();
            let answers = answers(&decoding, old, &old_mask[body.clone()], &text)?;
            let spelled = Spelled { text, answers, ..Spelled::default() };
            let new = &ids[self.start.len()..ids.len() - usize::from(self.info.eos.is_some())];
            mask.resize(self.start.len(), false);
            mask.extend(loss_mask(&self.engine, self.unknown, None, &spelled, new)?);
            mask.resize(ids.len(), old_mask.get(body.end).copied().unwrap_or(true));
        }
        Ok(Some(encoded))
    }

    /// Refuses a special token within a document that would become plain text. In a conversation,
    /// a message that only spells one would become that token, so there none may stand.
    fn check_special(&self, decoding: &Decoding, ids: &[u32], is_text: bool) -> Result<(), Fault> {
        let Some((&first, &last)) = decoding.special.first().zip(decoding.special.last()) else {
            return Ok(());
        };
        let is_special =
            |id: &&u32| (first..=last).contains(*id) && decoding.special.binary_search(id).is_ok();
        for id in ids.iter().filter(is_special) {
            let token = decoding.decode(&[*id])?;
            let mut ours = Ids::new();
            self.engine.encode(&token, &mut ours)?;
            let is_kept = ours.iter().any(|id| self.engine.token(*id).as_ref() == Some(&token));
            if !(is_text && is_kept) {
                let hint = match is_text {
                    true => "give {parse_special_tokens} and a {tokenizer} that has that token",
                    false => "ingest the original records with the new {tokenizer}",
                };
                return Err(Fault::new(format!("it holds the special token {token:?}"), hint));
            }
        }
        Ok(())
    }
}

/// The parts of `text`, which `ids` decode to, that have loss.
fn answers(
    decoding: &Decoding,
    ids: &[u32],
    mask: &[bool],
    text: &str,
) -> Result<Vec<Range<usize>>, Fault> {
    let mut answers = Vec::new();
    let (mut tokens, mut start) = (0, 0);
    for run in mask.chunk_by(|a, b| a == b) {
        tokens += run.len();
        // A token may decode differently at the start of a text, so each run is decoded with all
        // before it. A character that an edge cuts goes with the later run.
        let before = match tokens == ids.len() {
            true => Cow::Borrowed(text),
            false => decoding.decode(&ids[..tokens])?.into(),
        };
        let same = before.chars().zip(text.chars()).take_while(|(a, b)| a == b);
        let end = same.map(|(character, _)| character.len_utf8()).sum::<usize>().max(start);
        answers.extend(run[0].then_some(start..end));
        start = end;
    }
    Ok(answers)
}
