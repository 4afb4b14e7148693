//! The datasets that an ingest reads: those among its inputs, and those of `dedup_against`.

use shardmill_shards::{Dataset, TokenizerInfo};
use shardmill_store::{Error, Result};

use super::history;
use crate::{
    Dedup, Options,
    fields::{Shape, choose},
    input::{self, Part, Stores, dataset},
    select::DETECTED_LANGUAGE,
    tasks::OtherShard,
    tokenizer::Tokenizer,
};

pub(super) struct Datasets {
    pub inputs: Vec<Dataset>,
    /// Whether there are other inputs too.
    has_files: bool,
    against: Vec<Dataset>,
    pub other_shards: Vec<OtherShard>,
}

impl Datasets {
    pub(super) fn open(options: &Options, files: &[Part]) -> Result<Self> {
        let stores = &mut Stores::new(options.storage_timeout);
        let inputs = files.iter().filter_map(|file| dataset::open(file, stores).transpose());
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        let mut against = Vec::new();
        let mut other_shards = Vec::<OtherShard>::new();
        for location in &options.dedup_against {
            let options = Options { inputs: vec![location.clone()], ..options.clone() };
            let is_out = location.trim_end_matches('/') == options.out.trim_end_matches('/');
            let found = match is_out {
                true => vec![dataset::pin(location, stores)?],
                false => input::find(&options)?,
            };
            for whole in found {
                let Some(other) = dataset::open(&whole, stores)? else {
                    let why = format!("takes datasets, and {location} is none");
                    return Err(Error::option("dedup_against", why).with_hint("ingest it first"));
                };
                let shards =
                    dataset::divide(&whole, &other).into_iter().zip(&other.manifest().shards);
                for (part, shard) in shards {
                    let start = other_shards.last().map_or(0, |last| last.documents.end);
                    other_shards
                        .push(OtherShard { part, documents: start..start + shard.documents });
                }
                against.push(other);
            }
        }
        Ok(Self { has_files: inputs.len() < files.len(), inputs, against, other_shards })
    }

    /// Whether copies of all that `dataset` holds are left out.
    pub(super) fn is_against(&self, dataset: &Dataset) -> bool {
        self.against.iter().any(|it| it.manifest().content_hash == dataset.manifest().content_hash)
    }

    fn tokenizers(&self) -> impl Iterator<Item = &TokenizerInfo> {
        self.inputs.iter().map(|dataset| &dataset.manifest().tokenizer)
    }

    /// Without a tokenizer of its own, an ingest frames its documents as this dataset does. One of
    /// conversations does not show how a text starts.
    pub(super) fn model(&self, options: &Options) -> Option<&TokenizerInfo> {
        let of_texts = self.tokenizers().find(|tokenizer| tokenizer.turn_ends.is_empty());
        let any = self.tokenizers().next().filter(|_| !self.has_files);
        of_texts.or(any).filter(|_| options.tokenizer.is_empty() && options.shape() == Shape::Text)
    }

    /// A tokenizer that is not loaded, if all that these options ask for is to copy ids.
    pub(super) fn copier(&self, options: &Options) -> Result<Option<Tokenizer>> {
        let Some(first) = self.model(options) else { return Ok(None) };
        let is_alike =
            |it: &TokenizerInfo| (it.hash, it.bos, it.eos) == (first.hash, first.bos, first.eos);
        let others = self.against.iter().map(|dataset| &dataset.manifest().tokenizer);
        if self.has_files
            || options.append
            || options.dedup == Some(Dedup::Near)
            || options.given_bos().or(options.given_eos()).is_some()
            || !self.tokenizers().chain(others).all(is_alike)
        {
            return Ok(None);
        }
        let mut tokenizer = Tokenizer::of_bare_ids(&self.inputs[0].manifest().tokenizer)?;
        // Only the record of the ingest that made the dataset spells these tokens.
        let made = history::read(&self.inputs[0]).into_iter().flat_map(|it| [it.bos, it.eos]);
        for known in made.flatten() {
            let ours = [&mut tokenizer.bos, &mut tokenizer.eos].into_iter().flatten();
            ours.filter(|it| it.id == known.id).for_each(|it| it.token.clone_from(&known.token));
        }
        Ok(Some(tokenizer))
    }

    /// Fails unless each dataset can be read with `tokenizer`.
    pub(super) fn check(
        &self,
        tokenizer: &Tokenizer,
        options: &Options,
        needs_text: bool,
    ) -> Result<()> {
        if let Some(first) = self.inputs.first().filter(|_| options.tokenizer.is_empty()) {
            let name = first.store().location();
            let differs = |it: &&Dataset| it.manifest().tokenizer.hash != tokenizer.info.hash;
            let why = match self.inputs.iter().find(differs) {
                Some(other) => {
                    Some(format!("has another vocabulary than {}", other.store().location()))
                }
                None if self.has_files && first.manifest().tokenizer.files.is_empty() => {
                    Some("was stored without a tokenizer, and other inputs need one".into())
                }
                None => None,
            };
            if let Some(why) = why {
                return Err(Error::invalid(format!("{name} {why}")).with_hint("give a {tokenizer}"));
            }
        }
        for dataset in &self.inputs {
            tokenizer.check_stored(dataset, options, needs_text)?;
            check_filters(dataset, options)?;
        }
        // No start or end token of these is changed.
        let options = Options { bos: None, eos: None, ..options.clone() };
        self.against.iter().try_for_each(|dataset| tokenizer.check_stored(dataset, &options, false))
    }

    /// Adds what the manifests say of the ids that are copied.
    pub(super) fn describe(&self, ours: &mut TokenizerInfo) {
        let copied: Vec<_> = self.tokenizers().filter(|theirs| theirs.hash == ours.hash).collect();
        if !self.has_files && copied.len() == self.inputs.len() {
            let mut engines: Vec<_> =
                copied.iter().flat_map(|it| it.engine.split(" and ")).collect();
            engines.sort_unstable();
            engines.dedup();
            ours.engine = engines.join(" and ");
        }
        for theirs in copied {
            ours.pad = ours.pad.or(theirs.pad);
            for id in &theirs.turn_ends {
                if !ours.turn_ends.contains(id) {
                    ours.turn_ends.push(*id);
                }
            }
        }
    }
}

/// Fails if a filter would drop all of a dataset, only because that did not keep the field.
fn check_filters(dataset: &Dataset, options: &Options) -> Result<()> {
    let kept = &dataset.manifest().fields;
    let is_known = |field: &String| {
        *field == options.id_field
            || field == DETECTED_LANGUAGE
            || choose(kept.iter(), field).is_some()
    };
    let Some(blind) =
        options.filter.iter().find(|it| !it.clauses.iter().any(|it| is_known(&it.field)))
    else {
        return Ok(());
    };
    let name = dataset.store().location();
    let message =
        format!("the filter {blind} tests a field that {name} has not kept; it has {kept:?}");
    Err(Error::invalid(message).with_hint("ingest the original files with {keep_field}"))
}
