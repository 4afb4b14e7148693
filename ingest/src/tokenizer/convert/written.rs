//! What goes into a conversion, and how its result is written.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value, json};
use shardmill_store::{Error, Result};

/// What the user has given that a file lacks.
#[derive(Clone, Copy, Default)]
pub(crate) struct Given<'a> {
    pub split_pattern: Option<&'a str>,
    /// Each is `TOKEN=ID`.
    pub special_tokens: &'a [String],
}

#[derive(Default)]
pub(super) struct Converted {
    /// The parts of the file but for the model, the added tokens and the post-processor.
    pub rules: Value,
    /// The model's settings.
    pub model: Value,
    /// Every token of the model, by id.
    pub tokens: BTreeMap<u32, String>,
    /// Those of a Unigram model, by id. Any other model is BPE.
    pub scores: Option<Vec<f32>>,
    pub merges: Vec<(String, String)>,
    /// The ids of the tokens that are found before a text is split, and whether each is special.
    pub added: BTreeMap<u32, bool>,
    /// The ids of the tokens for roles such as `eos`, unless the config names others.
    pub roles: BTreeMap<&'static str, u32>,
    /// Whether a text starts with the token of `bos`, unless the config says.
    pub adds_bos: bool,
    /// The same for its end. An ingest ends each document anyway, but an exported model needs this.
    pub adds_eos: bool,
}

/// A file's parts are written in place, as a tree of values would take ten times as long.
#[derive(Serialize)]
struct File<'a> {
    #[serde(flatten)]
    rules: &'a Value,
    model: Model<'a>,
}

#[derive(Serialize)]
struct Model<'a> {
    #[serde(flatten)]
    settings: &'a Value,
    vocab: Vocab<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    merges: Option<&'a [(String, String)]>,
}

struct Vocab<'a>(&'a Converted);

impl Serialize for Vocab<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Converted { tokens, scores, .. } = self.0;
        match scores {
            Some(scores) => {
                serializer.collect_seq(tokens.values().zip(scores.iter().map(|it| f64::from(*it))))
            }
            None => serializer.collect_map(tokens.iter().map(|(id, token)| (token, id))),
        }
    }
}

impl Converted {
    pub(super) fn special_id(&self, token: &str) -> Option<u32> {
        self.added.keys().copied().find(|id| self.tokens[id] == token)
    }

    /// Gives each role the first of its usual spellings that is a special token.
    pub(super) fn with_usual_roles(mut self) -> Self {
        for (role, spellings) in [
            ("bos", &["<|begin_of_text|>", "<s>"][..]),
            ("eos", &["<|end_of_text|>", "<|endoftext|>", "</s>"]),
            ("pad", &["<pad>"]),
        ] {
            let id = spellings.iter().find_map(|token| self.special_id(token));
            self.roles.extend(id.map(|id| (role, id)));
        }
        self
    }

    /// The `tokenizer.json`, and `config` as it must be beside that.
    pub(super) fn write(mut self, config: Value) -> Result<(String, String)> {
        let mut config = if let Value::Object(config) = config { config } else { Map::new() };
        // Under another class, transformers would replace parts of the file, or run the model's code.
        config.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
        config.remove("auto_map");
        if let Some(Value::Object(declared)) = config.get_mut("added_tokens_decoder") {
            // The tokenizer's own file decides what an id means.
            declared.retain(|id, token| {
                let own = id.parse().ok().and_then(|id| self.tokens.get(&id));
                own.is_none_or(|own| token["content"] == **own)
            });
        }
        for (role, id) in &self.roles {
            config.entry(format!("{role}_token")).or_insert_with(|| json!(self.tokens[id]));
        }
        let framing = |role: &str, by_default| {
            let is_added = config.get(&format!("add_{role}_token")).and_then(Value::as_bool);
            let token = config.get(&format!("{role}_token"))?;
            let token = token.as_str().or(token["content"].as_str())?;
            Some((token, self.special_id(token)?)).filter(|_| is_added.unwrap_or(by_default))
        };
        let post_processor =
            post_processor(framing("bos", self.adds_bos), framing("eos", self.adds_eos));

        let added = self.added.iter().map(|(id, special)| {
            json!({
                "id": id, "content": self.tokens[id], "special": special, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false,
            })
        });
        self.rules["added_tokens"] = added.collect();
        self.rules["version"] = "1.0".into();
        self.rules["post_processor"] = post_processor;
        let merges = self.scores.is_none().then_some(&*self.merges);
        let model = Model { settings: &self.model, vocab: Vocab(&self), merges };
        let file = serde_json::to_string(&File { rules: &self.rules, model });
        let file = file.map_err(|error| Error::invalid(error.to_string()))?;
        Ok((file, format!("{:#}", Value::Object(config))))
    }
}

/// Puts these tokens, each given with its id, before and after a text.
fn post_processor(start: Option<(&str, u32)>, end: Option<(&str, u32)>) -> Value {
    let piece = |(token, _)| json!({"SpecialToken": {"id": token, "type_id": 0}});
    let framed = |name| {
        let text = json!({"Sequence": {"id": name, "type_id": 0}});
        start.map(piece).into_iter().chain([text]).chain(end.map(piece))
    };
    let entry = |(token, id): (&str, u32)| {
        (token.to_owned(), json!({"id": token, "ids": [id], "tokens": [token]}))
    };
    json!({
        "type": "TemplateProcessing",
        "single": Value::from_iter(framed("A")),
        "pair": Value::from_iter(framed("A").chain(framed("B"))),
        "special_tokens": Map::from_iter(start.into_iter().chain(end).map(entry)),
    })
}
