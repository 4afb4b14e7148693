//! How a filter is written.

use std::{cmp::Ordering, fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardmill_store::{Error, Result};

/// Each with the orderings that satisfy it. The longer come first, as they start like the shorter.
const OPERATORS: [Operator; 7] = [
    (">=", &[Ordering::Greater, Ordering::Equal]),
    ("<=", &[Ordering::Less, Ordering::Equal]),
    ("==", &[Ordering::Equal]),
    ("!=", &[Ordering::Less, Ordering::Greater]),
    (">", &[Ordering::Greater]),
    ("<", &[Ordering::Less]),
    ("=", &[Ordering::Equal]),
];
const SIGNS: [char; 4] = ['<', '>', '=', '!'];

type Operator = (&'static str, &'static [Ordering]);

/// What a record's fields must satisfy, such as `meta.score >= 0.5 or lang in [en, zh]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Condition {
    /// One of them has to hold.
    pub(crate) clauses: Vec<Clause>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Clause {
    pub field: String,
    pub test: Test,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Test {
    /// With a number, a boolean or a string.
    Compare(Operator, Value),
    In {
        list: List,
        negated: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum List {
    Items(Vec<String>),
    /// The location of a file with one item a line.
    File(String),
}

impl FromStr for Condition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let clauses = separated(text, " or ", Clause::parse).ok_or_else(|| {
            Error::invalid(format!(
                "the filter {text:?} is not a field, an operator and a value, as in 'score >= 0.5', \
                 'url != *spam*', 'topic == \"two words\" or lang in [en, zh]' or \
                 'host not in @hosts.txt'"
            ))
            .with_hint("for conditions that must all hold, give {filter} once for each")
        })?;
        Ok(Self { clauses })
    }
}

/// The items between separators. A separator that leaves no whole item before it, as within
/// quotes, is a part of the item.
fn separated<T>(text: &str, separator: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    let mut items = Vec::new();
    let mut start = 0;
    for (end, _) in text.match_indices(separator) {
        if let Some(item) = parse(text[start..end].trim()) {
            items.push(item);
            start = end + separator.len();
        }
    }
    items.push(parse(text[start..].trim())?);
    Some(items)
}

impl Clause {
    fn parse(text: &str) -> Option<Self> {
        let sign = text.find(SIGNS);
        let membership =
            text[..sign.unwrap_or(text.len())].match_indices(" in ").find_map(|(at, word)| {
                let list = List::parse(text[at + word.len()..].trim())?;
                let field = text[..at].trim_end();
                let (field, negated) =
                    field.strip_suffix(" not").map_or((field, false), |it| (it, true));
                Some((field, Test::In { list, negated }))
            });
        let (field, test) = membership.or_else(|| {
            let (field, rest) = text.split_at(sign?);
            // A list before the sign belongs to another condition, and is no part of a field's name.
            if field.contains(" in @") || field.contains(" in [") {
                return None;
            }
            let operator = *OPERATORS.iter().find(|(sign, _)| rest.starts_with(sign))?;
            // `=~` is another language's operator, and no comparison with a text that starts so.
            let value = Some(&rest[operator.0.len()..]).filter(|value| !value.starts_with('~'))?;
            Some((field, Test::Compare(operator, literal(value.trim())?)))
        })?;
        // A list before the operator is a first condition, and no part of a field's name.
        let has_list = field.contains(" in @") || field.contains(" in [");
        let field = Some(field.trim()).filter(|field| !field.is_empty() && !has_list)?;
        Some(Self { field: field.into(), test })
    }
}

impl List {
    fn parse(text: &str) -> Option<Self> {
        let item = |text: &str| match literal(text)? {
            Value::String(text) => Some(text),
            Value::Bool(value) => Some(value.to_string()),
            _ => Some(text.into()),
        };
        match text.strip_prefix('@') {
            Some(location) if location.starts_with(['"', '\'']) => item(location).map(Self::File),
            Some("") => None,
            // Anything with a sign in it is more likely a second condition than a file's name.
            Some(location) if location.contains(SIGNS) && location.contains(' ') => None,
            Some(location) => Some(Self::File(location.into())),
            None => {
                separated(text.strip_prefix('[')?.strip_suffix(']')?, ",", item).map(Self::Items)
            }
        }
    }
}

/// A bare word is a string, unless it looks like a mistyped number or a second condition.
fn literal(text: &str) -> Option<Value> {
    let quoted =
        |quote| text.strip_prefix(quote)?.strip_suffix(quote).filter(|s| !s.contains(quote));
    let stray = |c: char| c.is_whitespace() || "<>=!,'\"[{".contains(c);
    match (serde_json::from_str(text), text.parse::<f64>()) {
        (Ok(value @ (Value::Number(_) | Value::Bool(_) | Value::String(_))), _) => Some(value),
        (Ok(_), _) => None,
        (_, Ok(number)) if number.is_finite() => Some(number.into()),
        _ if text.is_empty() || text.contains(stray) => quoted('\'').map(Value::from),
        _ if matches!(text, "True" | "False") => Some((text == "True").into()),
        _ => Some(text.into()),
    }
}

impl fmt::Display for Clause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let field = &self.field;
        let quoted = |text: &String| Value::from(&**text).to_string();
        match &self.test {
            Test::Compare((sign, _), value) => write!(f, "{field} {sign} {value}"),
            Test::In { list, negated } => {
                write!(f, "{field} {}in ", if *negated { "not " } else { "" })?;
                match list {
                    List::File(location) => write!(f, "@{}", quoted(location)),
                    List::Items(items) => {
                        write!(f, "[{}]", items.iter().map(quoted).collect::<Vec<_>>().join(", "))
                    }
                }
            }
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.clauses.iter().map(Clause::to_string).collect::<Vec<_>>().join(" or "))
    }
}

impl TryFrom<String> for Condition {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Condition> for String {
    fn from(condition: Condition) -> Self {
        condition.to_string()
    }
}
