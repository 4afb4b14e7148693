//! Which records are kept, and which of their fields. Every core runs this, before it tokenizes.

use std::sync::Arc;

use serde_json::Value;
use shardmill_store::{Hash, Hasher, Result};

use crate::{
    Counts, Options,
    dropped::Dropped,
    filter::{Excluded, Filter},
    options::CODES,
    record::{Body, Record, Reject},
    rules::{Rules, detect_language},
};

/// The field that holds the language of a record's text, whatever the record itself has there.
pub(crate) const DETECTED_LANGUAGE: &str = "detected_language";

/// The stages that judge a record, with the files that they have read.
pub(crate) struct Selection {
    pub excluded: Excluded,
    filters: Vec<Filter>,
    rules: Rules,
    /// The name of each kept field, and its place in a record's metadata.
    kept: Vec<(Arc<str>, usize)>,
    /// The place of [`DETECTED_LANGUAGE`] there, if it is wanted.
    language: Option<usize>,
}

impl Selection {
    pub(crate) fn load(options: &Options) -> Result<Self> {
        let fields = options.metadata_fields();
        let place = |name: &str| fields.iter().position(|field| field == name);
        let filter = |condition| Filter::load(condition, &fields, options.storage_timeout);
        let kept = options.kept_fields().into_iter();
        Ok(Self {
            excluded: Excluded::load(options)?,
            filters: options.filter.iter().map(filter).collect::<Result<_>>()?,
            rules: Rules::load(options)?,
            kept: kept.filter_map(|name| Some((name.as_str().into(), place(&name)?))).collect(),
            language: place(DETECTED_LANGUAGE),
        })
    }

    /// The hash of what the stages have read from files, if they have read any.
    pub(crate) fn hash(&self) -> Option<Hash> {
        let mut hashes = Vec::new();
        hashes.extend(self.excluded.hashes());
        hashes.extend(self.filters.iter().flat_map(Filter::hashes));
        hashes.extend(self.rules.hash());
        let mut hasher = Hasher::default();
        hashes.iter().for_each(|hash| hasher.update(&hash.0.to_le_bytes()));
        (!hashes.is_empty()).then(|| hasher.finish())
    }

    /// Whether any stage looks at a record's text.
    pub(crate) fn reads_text(&self) -> bool {
        self.language.is_some() || !self.rules.is_empty()
    }

    /// Gives the first rule that a record fails. One that passes gets its kept fields.
    pub(crate) fn judge(
        &self,
        record: &mut Record,
        counts: &mut Counts,
    ) -> Result<Option<Dropped>, Reject> {
        if let Some(dropped) = self.excluded.judge(&record.origin) {
            return Ok(Some(dropped));
        }
        let mut language = None;
        if let Some(place) = self.language {
            language = language_of(record);
            record.metadata[place] = language.map_or(Value::Null, Value::from);
        }
        for filter in &self.filters {
            filter.check(&record.metadata).map_err(|cause| record.reject(cause))?;
        }
        if let Some(dropped) = self.filters.iter().find_map(|it| it.judge(&record.metadata)) {
            return Ok(Some(dropped));
        }
        if self.language.is_none() && self.rules.needs_language() {
            language = language_of(record);
        }
        let dropped = self.rules.judge(&mut record.body, language, &mut counts.contaminated);
        if dropped.is_some() {
            return Ok(dropped);
        }
        let fields = &mut record.origin.fields;
        for (name, place) in &self.kept {
            fields.retain(|(stored, _)| stored != name);
            let value = Some(&record.metadata[*place]).filter(|value| !value.is_null());
            fields.extend(value.map(|value| (Arc::clone(name), value.to_string())));
        }
        Ok(None)
    }
}

/// A dataset's document has the language that was kept with it. Quality rules may have changed its
/// text since, and a second look could move it to another split.
fn language_of(record: &Record) -> Option<&'static str> {
    let is_stored = matches!(record.body, Body::Stored(_));
    let kept = record.origin.field(DETECTED_LANGUAGE).filter(|_| is_stored);
    let kept = kept.and_then(|json| CODES.iter().find(|(code, _)| *code == json.trim_matches('"')));
    kept.map(|(code, _)| *code).or_else(|| detect_language(&record.body.text()))
}
