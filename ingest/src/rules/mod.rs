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
        let is_page = !matches!(body, Body::Stored(document) if document.is_conversation);
        let checked = self.quality.filter(|_| is_page).map(|it| quality::check(it, &body.text()));
        let left = match checked.unwrap_or(Ok(None)) {
            Ok(left) => left,
            Err(Failure { rule, cause }) => return Some(Dropped { rule: rule.into(), cause }),
        };
        if let Some(sets) = &self.evaluation_sets {
            // Removing lines may break a passage up, and it may join one.
            let hits = sets.find([&*body.text()].into_iter().chain(left.as_deref()));
            hits.iter().for_each(|hit| *contaminated.entry(hit.set.into()).or_default() += 1);
            if let Some(first) = hits.first() {
                let places: Vec<_> = hits.iter().map(|hit| &*hit.place).collect();
                return Some(Dropped {
                    rule: format!("decontaminate:{}", first.set),
                    cause: format!("it has a passage of {}", places.join(", and of ")),
                });
            }
        }
        match (left, body) {
            (None, _) => {}
            (left, Body::Stored(document)) => (document.text, document.is_edited) = (left, true),
            (Some(left), body) => *body = Body::Text(left),
        }
        None
    }
}
