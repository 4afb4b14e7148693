//! The stages that judge a document by its text: language, quality and decontamination.

mod decontaminate;
mod language;
mod quality;
mod script;

use std::collections::BTreeMap;

use shardmill_store::{Hash, Result};

pub(crate) use self::language::detect as detect_language;
use self::{decontaminate::EvaluationSets, quality::Failure};
use crate::{Language, Options, Quality, dropped::Dropped, record::Body};

pub(crate) struct Rules {
    languages: Vec<Language>,
    quality: Option<Quality>,
    evaluation_sets: Option<EvaluationSets>,
}

impl Rules {
    pub(crate) fn load(options: &Options) -> Result<Self> {
        let sets = (!options.decontaminate.is_empty()).then(|| EvaluationSets::load(options));
        Ok(Self {
            languages: options.language.clone(),
            quality: options.quality,
            evaluation_sets: sets.transpose()?,
        })
    }

    /// The hash of the evaluation sets' records.
    pub(crate) fn hash(&self) -> Option<Hash> {
        self.evaluation_sets.as_ref().map(|sets| sets.hash)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.languages.is_empty() && self.quality.is_none() && self.evaluation_sets.is_none()
    }

    pub(crate) fn needs_language(&self) -> bool {
        !self.languages.is_empty()
    }

    /// Gives the first rule that a document fails, or else removes the lines that the rules remove.
    /// `contaminated` counts it under every evaluation set that it hits.
    pub(crate) fn judge(
        &self,
        body: &mut Body,
        language: Option<&str>,
        contaminated: &mut BTreeMap<String, u64>,
    ) -> Option<Dropped> {
        if self.needs_language() && !self.languages.iter().any(|it| Some(it.code()) == language) {
            let cause = language.map_or("its language cannot be told".into(), |code| {
                format!("its language is {code}")
            });
            return Some(Dropped { rule: "language".into(), cause });
        }
        // A dataset's document with a loss mask is a conversation, and no web page.
        let is_page = !matches!(body, Body::Stored(document) if !document.flips.is_empty());
        if let Some(quality) = self.quality.filter(|_| is_page) {
            match (quality::check(quality, &body.text()), &mut *body) {
                (Err(Failure { rule, cause }), _) => {
                    return Some(Dropped { rule: rule.into(), cause });
                }
                (Ok(None), _) => {}
                (Ok(left), Body::Stored(document)) => {
                    (document.text, document.is_edited) = (left, true)
                }
                (Ok(Some(left)), body) => *body = Body::Text(left),
            }
        }
        let hits = self.evaluation_sets.as_ref()?.find(&body.text());
        hits.iter().for_each(|hit| *contaminated.entry(hit.set.into()).or_default() += 1);
        let places: Vec<_> = hits.iter().map(|hit| &*hit.place).collect();
        Some(Dropped {
            rule: format!("decontaminate:{}", hits.first()?.set),
            cause: format!("it has a passage of {}", places.join(", and of ")),
        })
    }
}
