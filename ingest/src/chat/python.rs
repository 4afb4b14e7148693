//! What templates expect of Python, and of the environment that transformers gives them.

use std::borrow::Cow;

use minijinja::{
    Environment, Error, ErrorKind, State, Value,
    value::{Kwargs, ValueKind},
};
use minijinja_contrib::pycompat;

use super::{MARKERS, memory, values::entries};

const MAX_INDENT: usize = 64;
/// Above the 128 levels of a record, since a template may wrap it.
const MAX_DEPTH: usize = 200;

pub(super) fn imitate(environment: &mut Environment<'static>) {
    environment.set_unknown_method_callback(method);
    environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
        Err(invalid(message))
    });
    environment.add_filter("tojson", tojson);
    environment.add_filter("string", str);
    environment.set_formatter(|out, _, value| {
        let text =
            value.as_str().map_or_else(|| str(value).map(Cow::from), |text| Ok(text.into()))?;
        memory::write(text.len())?;
        out.write_str(&text).map_err(Error::from)
    });
    environment.add_filter("trim", |text: String, these: Option<String>| match these {
        Some(these) => text.trim_matches(|c| these.contains(c)).to_string(),
        None => text.trim_matches(is_space).to_string(),
    });
    environment.add_filter("length", |value: &Value| match value.is_undefined() {
        true => Ok(0),
        false => minijinja::filters::length(value),
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map)
    });
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Python counts four separators that Unicode does not.
pub(super) fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

fn method(state: &State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), name, arguments) {
        (Some(text), "strip", []) => Ok(text.trim_matches(is_space).into()),
        (Some(text), "lstrip", []) => Ok(text.trim_start_matches(is_space).into()),
        (Some(text), "rstrip", []) => Ok(text.trim_end_matches(is_space).into()),
        _ => {
            memory::reserve_for(name, value, arguments)?;
            pycompat::unknown_method_callback(state, value, name, arguments)
        }
    }
}

/// Python's `str`, which templates also apply to lists and dicts.
pub(super) fn str(value: &Value) -> Result<String, Error> {
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::Number) {
        return Ok(value.to_string());
    }
    let mut dump = Dump { comma: ", ".into(), colon: ": ".into(), repr: true, ..Dump::default() };
    dump.value(value, 0)?;
    Ok(dump.out)
}

/// `json.dumps` without escapes for what is not ASCII.
pub(super) fn dumps(value: &Value) -> Result<String, Error> {
    let mut dump = Dump { comma: ", ".into(), colon: ": ".into(), ..Dump::default() };
    dump.value(value, 0)?;
    Ok(dump.out)
}

/// `json.dumps`, which differs from Jinja's filter in its spaces, its order and its escapes.
fn tojson(value: &Value, ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ascii).unwrap_or(false);
    let sorted = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut dump = Dump { indent, comma, colon, ascii, sorted, ..Dump::default() };
    dump.value(value, 0)?;
    Ok(dump.out)
}

#[derive(Default)]
struct Dump {
    /// As Python writes values, and not as JSON.
    repr: bool,
    indent: Option<usize>,
    comma: String,
    colon: String,
    ascii: bool,
    sorted: bool,
    out: String,
}

impl Dump {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        memory::reserve(self.out.len() + value.as_str().map_or(0, str::len))?;
        match value.kind() {
            _ if depth > MAX_DEPTH => {
                return Err(invalid("a value holds itself"));
            }
            ValueKind::None | ValueKind::Bool if self.repr => self.out.push_str(&value.to_string()),
            ValueKind::None => self.out.push_str("null"),
            ValueKind::Bool => self.out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => self.out.push_str(&value.to_string()),
            ValueKind::Number => self.out.push_str(&float(f64::try_from(value.clone())?)),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.items(
                    ['[', ']'],
                    value.try_iter()?.map(|item| (None, item)).collect(),
                    depth,
                )?;
            }
            ValueKind::Map => {
                let mut items: Vec<_> =
                    entries(value).map(|(k, v)| (Some(k.to_string()), v)).collect();
                if self.sorted {
                    items.sort();
                }
                self.items(['{', '}'], items, depth)?;
            }
            kind => return Err(invalid(format!("a value that is {kind} cannot be written out"))),
        }
        Ok(())
    }

    fn items(
        &mut self,
        [open, close]: [char; 2],
        items: Vec<(Option<String>, Value)>,
        depth: usize,
    ) -> Result<(), Error> {
        self.out.push(open);
        for (number, (name, item)) in items.iter().enumerate() {
            self.out.push_str(if number > 0 { &self.comma } else { "" });
            self.new_line(depth + 1);
            if let Some(name) = name {
                self.string(name);
                self.out.push_str(&self.colon);
            }
            self.value(item, depth + 1)?;
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.out.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.out.push('\n');
            self.out.push_str(&" ".repeat(indent * depth));
        }
    }

    fn string(&mut self, text: &str) {
        if self.repr {
            return self.out.push_str(&repr(text));
        }
        let json = serde_json::to_string(text).unwrap_or_default();
        if !self.ascii {
            return self.out.push_str(&json);
        }
        for c in json.chars() {
            if c < '\x7f' || MARKERS.contains(&c) {
                self.out.push(c);
            } else {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    self.out.push_str(&format!("\\u{unit:04x}"));
                }
            }
        }
    }
}

fn repr(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let spell = |c: char| match c {
        '\\' | '\n' | '\r' | '\t' => c.escape_default().to_string(),
        _ if c == quote => format!("\\{c}"),
        '\0'..='\x1f' | '\x7f'..='\u{a0}' | '\u{ad}' => format!("\\x{:02x}", c as u32),
        '\u{2000}'..='\u{200f}' | '\u{2028}'..='\u{202f}' | '\u{3000}' | '\u{feff}' => {
            format!("\\u{:04x}", c as u32)
        }
        _ => c.to_string(),
    };
    format!("{quote}{}{quote}", text.chars().map(spell).collect::<String>())
}

/// Rust turns to exponents where Python does, but writes them without a sign or a leading zero.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
