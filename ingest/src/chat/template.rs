//! A chat template, compiled, and rendered within bounds.

use std::{collections::BTreeMap, io};

use jiff::{Timestamp, Zoned, tz::TimeZone};
use minijinja::{Environment, Error, ErrorKind, State, Value, context};

use super::python;

/// Twice the longest record.
const MAX_RENDERED_BYTES: usize = 128 << 20;
/// About a second of work, and thousands of steps for each message of the longest conversation.
const MAX_STEPS: u64 = 50_000_000;
/// The names under which a tokenizer may have several templates.
const DEFAULT: &str = "default";
const FOR_TOOLS: &str = "tool_use";

pub(super) struct Template {
    environment: Environment<'static>,
    /// `bos_token` and the like.
    tokens: Value,
}

impl Template {
    pub(super) fn new(
        sources: BTreeMap<String, String>,
        tokens: BTreeMap<String, String>,
    ) -> Result<Self, String> {
        let mut environment = Environment::new();
        python::imitate(&mut environment);
        environment.set_fuel(Some(MAX_STEPS));
        environment.add_filter("generation", |state: &State, answer: String| {
            let marker = |name| state.lookup(name).unwrap_or_default();
            format!("{}{answer}{}", marker("_answer_start"), marker("_answer_end"))
        });
        if !sources.contains_key(DEFAULT) {
            return Err(
                "none of its templates is the default; give one with --chat-template".into()
            );
        }
        for (name, source) in sources.into_iter().filter(|(n, _)| n == DEFAULT || n == FOR_TOOLS) {
            if source.contains("strftime_now") {
                let now = now();
                environment.add_function("strftime_now", move |format: &str| {
                    jiff::fmt::strtime::format(format, &now)
                        .map_err(|e| python::invalid(e.to_string()))
                });
            }
            let source = with_generation_as_filter(&source.replace("\r\n", "\n"));
            environment.add_template_owned(name, source).map_err(|error| describe(&error))?;
        }
        Ok(Self { environment, tokens: Value::from(tokens) })
    }

    /// With `prompt`, the text ends as it does where the model is to answer. `markers` are put
    /// around each `{% generation %}` block.
    pub(super) fn render(
        &self,
        messages: &[Value],
        tools: &Value,
        prompt: bool,
        markers: Option<[char; 2]>,
    ) -> Result<String, String> {
        let for_tools = self.environment.get_template(FOR_TOOLS).ok().filter(|_| !tools.is_none());
        let [start, end] = markers.map_or_else(Default::default, |both| both.map(Value::from));
        let variables = context! {
            messages => Value::from(messages.to_vec()),
            tools,
            documents => (),
            add_generation_prompt => prompt,
            _answer_start => start,
            _answer_end => end,
            ..self.tokens.clone()
        };
        let mut text = Bounded(Vec::new());
        let template = for_tools.map_or_else(|| self.environment.get_template(DEFAULT), Ok);
        let rendered = template.and_then(|t| t.render_captured_to(variables, &mut text).map(drop));
        rendered.map_err(|error| format!("the chat template refuses it: {}", describe(&error)))?;
        String::from_utf8(text.0).map_err(|error| error.to_string())
    }
}

/// Reproducible builds have a variable for the date, and a dataset is such a build.
fn now() -> Zoned {
    let fixed = std::env::var("SOURCE_DATE_EPOCH").ok().and_then(|seconds| seconds.parse().ok());
    let fixed = fixed.and_then(|seconds| Timestamp::from_second(seconds).ok());
    fixed.map(|time| time.to_zoned(TimeZone::UTC)).unwrap_or_else(|| {
        log::warn!(
            "the chat template can write today's date, so another day may give other tokens; \
             SOURCE_DATE_EPOCH fixes the date"
        );
        Zoned::now()
    })
}

fn describe(error: &Error) -> String {
    let what = match (error.kind(), error.detail()) {
        (ErrorKind::WriteFailure, _) => format!("it gives over {} MiB", MAX_RENDERED_BYTES >> 20),
        (ErrorKind::OutOfFuel, _) => format!("it takes over {MAX_STEPS} steps"),
        (ErrorKind::InvalidOperation, Some(detail)) => detail.into(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    error.line().map_or(what.clone(), |line| format!("{what} (line {line} of the template)"))
}

/// `{% generation %}` is transformers' own tag. A filter block has the same scope and spacing.
fn with_generation_as_filter(source: &str) -> String {
    let mut tags = source.split("{%");
    let mut out = String::from(tags.next().unwrap_or_default());
    for rest in tags {
        let tag = rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        out.push_str("{%");
        out.push_str(&match tag {
            Some(tag @ "generation") => rest.replacen(tag, "filter generation", 1),
            Some(tag @ "endgeneration") => rest.replacen(tag, "endfilter", 1),
            _ => rest.into(),
        });
    }
    out
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        match self.0.len() + data.len() > MAX_RENDERED_BYTES {
            true => Err(io::ErrorKind::FileTooLarge.into()),
            false => self.0.write(data),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
