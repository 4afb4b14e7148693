//! Whether a checkpoint is of this run's model. Shapes alone do not tell: the same weights
//! compute something else with other heads or another activation.

use std::collections::BTreeSet;

use serde_json::Value;
use shardmill_ckpt::Checkpoint;
use shardmill_store::{Error, Result};

use crate::{Model, Options, flags::flag, learner::CONFIG, run::SETTINGS};

/// The built-in model, which is sized for the data and the rows.
const TINY: &str = "tiny";
/// The options that decide how many special tokens an objective adds.
const SIZING: [&str; 4] = ["objective", "seq_len", "noise_density", "mean_span_length"];
const VERSION: &str = "transformers_version";
/// Keys of a config that say nothing of what the weights compute, besides those of dropout.
const INCIDENTAL: [&str; 4] = [VERSION, "_name_or_path", "dtype", "use_cache"];
const DIFFERENCES_SHOWN: usize = 5;

/// What a checkpoint says of the job that saved it. Each is null if the trainer did not.
#[derive(Default)]
pub(crate) struct Earlier {
    options: Value,
    config: Value,
    /// Where it is from, and the flag that says so.
    place: String,
    flag: &'static str,
}

impl Earlier {
    /// Of the run's own checkpoint, or of the `base` that it begins with.
    pub fn new(options: &Options, base: bool) -> Self {
        let (flag, place) =
            match (&options.supervision.init_from, &options.supervision.init_weights) {
                (Some(place), _) if base => ("--init-from", place),
                (_, Some(place)) if base => ("--init-weights", place),
                _ => ("--run-dir", &options.run_dir),
            };
        Self { place: place.clone(), flag, ..Self::default() }
    }

    pub fn read(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let description = checkpoint.description();
        let config = description.files.contains_key(CONFIG).then(|| checkpoint.file(CONFIG));
        let config = config.transpose()?.unwrap_or_default();
        self.config = serde_json::from_slice(&config).unwrap_or_default();
        self.options = description.metadata.get(SETTINGS).cloned().unwrap_or_default();
        Ok(())
    }

    /// Its model's name, unless that is this job's too.
    pub fn other_name(&self, options: &Options) -> Option<&str> {
        self.options["model"].as_str().filter(|name| *name != options.model)
    }

    /// Fails if its model has another config than `model`.
    pub fn check(&self, options: &Options, model: &Model) -> Result<()> {
        let Self { config: old, place, flag, .. } = self;
        let new: Value = serde_json::from_str(&model.config).unwrap_or_default();
        if old.is_null() {
            return Ok(());
        }
        let name = self.other_name(options).unwrap_or(&options.model);
        let tiny = name == TINY && options.model == TINY;
        if tiny && old["vocab_size"] != new["vocab_size"] {
            return Err(Error::invalid(format!(
                "{place} holds a run of tiny with {} embeddings, and this job needs {}: tiny has \
                 one for each token of the data and for each special token of the objective, which \
                 takes more on longer rows; give {}, or another {flag}",
                old["vocab_size"],
                new["vocab_size"],
                self.sizing(options)?
            )));
        }
        let mut found = Vec::new();
        // Another version of the library may write keys that this one lacks.
        differences("", old, &new, old[VERSION] == new[VERSION], &mut found);
        found.retain(|(key, _)| !(tiny && key == "max_position_embeddings"));
        if found.is_empty() {
            return Ok(());
        }
        let shown = found.iter().take(DIFFERENCES_SHOWN).map(|(key, how)| format!("{key} {how}"));
        Err(Error::invalid(format!(
            "{place} holds a run of the model {name}, and {} has another config ({}{}); give \
             the model as it was, or another {flag}",
            options.model,
            Vec::from_iter(shown).join("; "),
            if found.len() > DIFFERENCES_SHOWN { "; and more" } else { "" }
        )))
    }

    /// What gave `tiny` its earlier vocabulary.
    fn sizing(&self, options: &Options) -> Result<String> {
        let now = options.to_json()?;
        let changed = SIZING.into_iter().filter(|key| self.options[*key] != now[*key]);
        let flags = Vec::from_iter(changed.map(|key| {
            let flag = flag(key);
            match &self.options[key] {
                Value::Null => format!("no {flag}"),
                value => format!("{flag} {}", value.to_string().trim_matches('"')),
            }
        }));
        Ok(format!(
            "{} as before",
            if flags.is_empty() { "--data".into() } else { flags.join(" ") }
        ))
    }

    /// The error for weights that do not fit, with the trainer's own remedies.
    pub fn explain(&self, misfit: &str, options: &Options) -> Error {
        let (model, Self { place, flag, .. }) = (&options.model, self);
        Error::invalid(match self.other_name(options) {
            Some(other) => format!(
                "{place} holds a run of the model {other}, whose weights do not fit {model}; \
                 give that model, or another {flag}"
            ),
            None => {
                format!("{misfit}\nGive the model that this run was saved from, or another {flag}.")
            }
        })
    }
}

/// Adds each key that matters and differs, and how. One that a side lacks counts only if `strict`.
fn differences(
    path: &str,
    old: &Value,
    new: &Value,
    strict: bool,
    found: &mut Vec<(String, String)>,
) {
    if let (Value::Object(before), Value::Object(after)) = (old, new) {
        for key in BTreeSet::from_iter(before.keys().chain(after.keys())) {
            let dropout = key.contains("dropout") || key.ends_with("pdrop");
            let compared = strict || (before.contains_key(key) && after.contains_key(key));
            if compared && !dropout && !INCIDENTAL.contains(&key.as_str()) {
                let path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
                differences(&path, &old[key], &new[key], strict, found);
            }
        }
    } else if old != new && (!old.is_number() || old.as_f64() != new.as_f64()) {
        found.push((path.into(), format!("was {old} and is {new}")));
    }
}
