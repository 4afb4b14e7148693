//! Filters on a record's fields. `options/condition.rs` says how they are written.

mod exclude;
mod list;

use std::cmp::Ordering;

use serde_json::Value;
use shardmill_store::{Hash, Result};

pub(crate) use self::exclude::{EXCLUDED, Excluded};
use self::list::ValueSet;
use crate::{
    Condition,
    dropped::Dropped,
    options::{Clause, List, Test},
};

const CHARACTERS_SHOWN: usize = 80;

/// A condition whose lists are read.
pub(crate) struct Filter {
    /// The condition as it is written, with a long one cut short.
    shown: String,
    clauses: Vec<Matcher>,
}

struct Matcher {
    field: String,
    /// The field's place in a record's metadata.
    place: usize,
    kind: Kind,
}

enum Kind {
    Compare(&'static [Ordering], Value),
    In { set: Box<ValueSet>, negated: bool },
}

impl Filter {
    /// `fields` are the paths of a record's metadata.
    pub(crate) fn load(
        condition: &Condition,
        fields: &[String],
        timeout: Option<f64>,
    ) -> Result<Self> {
        let load = |Clause { field, test }: &Clause| {
            let within = |set, negated| Kind::In { set: Box::new(set), negated };
            let kind = match test {
                Test::Compare((sign @ ("=" | "==" | "!="), _), Value::String(pattern))
                    if pattern.contains('*') =>
                {
                    within(ValueSet::of([&**pattern])?, *sign == "!=")
                }
                Test::Compare((_, orderings), value) => Kind::Compare(orderings, value.clone()),
                Test::In { list: List::Items(items), negated } => {
                    within(ValueSet::of(items.iter().map(String::as_str))?, *negated)
                }
                Test::In { list: List::File(location), negated } => {
                    within(ValueSet::read(location, timeout)?, *negated)
                }
            };
            let place = fields.iter().position(|known| known == field).unwrap_or_default();
            Ok(Matcher { field: field.clone(), place, kind })
        };
        let clauses = condition.clauses.iter().map(load).collect::<Result<_>>()?;
        Ok(Self { shown: shorten(&condition.to_string(), 2 * CHARACTERS_SHOWN), clauses })
    }

    /// The hash of each list and pattern.
    pub(crate) fn hashes(&self) -> impl Iterator<Item = Hash> {
        self.clauses.iter().filter_map(|clause| match &clause.kind {
            Kind::In { set, .. } => Some(set.hash),
            Kind::Compare(..) => None,
        })
    }

    /// Fails for a text such as "1,5", which stands for a number that could only be guessed.
    pub(crate) fn check(&self, metadata: &[Value]) -> Result<(), String> {
        for Matcher { field, place, kind } in &self.clauses {
            if let (Kind::Compare(_, Value::Number(_)), Value::String(text)) =
                (kind, &metadata[*place])
                && text.trim().parse::<f64>().is_err()
                && text.contains(char::is_numeric)
            {
                let shown = shorten(text, CHARACTERS_SHOWN);
                return Err(format!(
                    "its {field:?} is {shown:?}, which is not a plain number such as 1200.5"
                ));
            }
        }
        Ok(())
    }

    /// Why a record with this metadata is left out, if it is.
    pub(crate) fn judge(&self, metadata: &[Value]) -> Option<Dropped> {
        if self.clauses.iter().any(|clause| clause.holds(&metadata[clause.place]) == Some(true)) {
            return None;
        }
        let explain = |clause: &Matcher| {
            let found = &metadata[clause.place];
            let subject = |alone| if self.clauses.len() == 1 { alone } else { &*clause.field };
            if found.is_null() {
                return format!("{} is missing or null", subject("the field"));
            }
            let kind = if clause.holds(found).is_none() { ", a value of another kind" } else { "" };
            format!("{} is {}{kind}", subject("it"), shorten(&found.to_string(), CHARACTERS_SHOWN))
        };
        let found: Vec<_> = self.clauses.iter().map(explain).collect();
        Some(Dropped {
            rule: format!("filter:{}", self.shown),
            cause: format!("{} fails: {}", self.shown, found.join(", and ")),
        })
    }
}

impl Matcher {
    /// `None` if the value is missing or of another kind.
    fn holds(&self, found: &Value) -> Option<bool> {
        match &self.kind {
            Kind::Compare(orderings, wanted) => Some(orderings.contains(&compare(found, wanted)?)),
            Kind::In { set, negated } => Some(set.contains(found)? != *negated),
        }
    }
}

fn compare(found: &Value, wanted: &Value) -> Option<Ordering> {
    match (found, wanted) {
        (Value::String(found), Value::String(wanted)) => Some(found.cmp(wanted)),
        (Value::Bool(found), Value::Bool(wanted)) => Some(found.cmp(wanted)),
        (Value::Number(found), Value::Number(wanted)) => {
            match found.as_i128().zip(wanted.as_i128()) {
                Some((found, wanted)) => Some(found.cmp(&wanted)),
                None => found.as_f64().partial_cmp(&wanted.as_f64()),
            }
        }
        // Scores are often saved in quotes.
        (Value::String(found), Value::Number(wanted)) => {
            found.trim().parse::<f64>().ok()?.partial_cmp(&wanted.as_f64()?)
        }
        _ => None,
    }
}

fn shorten(text: &str, characters: usize) -> String {
    text.chars().take(characters).collect()
}
