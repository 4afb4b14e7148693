//! The limit on what a template may build while it is rendered.
//!
//! MiniJinja counts a template's steps but not its memory. So the operators, filters and methods
//! that can make a value far larger than their arguments ask for room first, and every string that
//! they make is counted for as long as the template holds it (`program.rs` adds the calls).

use std::{cell::RefCell, sync::Arc};

use minijinja::{
    Environment, Error, State, Value, filters,
    value::{Rest, ValueKind},
};

use super::{
    python::{invalid, str},
    values::entries,
};

/// The names of the filters that stand for `+` and `~`, and of the one that counts a result.
pub(super) const ADD: &str = "_add";
pub(super) const CONCATENATE: &str = "_concatenate";
pub(super) const HOLD: &str = "_hold";
/// Shorter strings can only add up within a list, which is measured as a whole.
const LEAST_COUNTED_BYTES: usize = 1024;
/// The strings that the template has dropped are freed whenever this many more bytes are held.
const SWEEP_BYTES: usize = 1 << 20;
const ITEM_BYTES: usize = size_of::<Value>();
const MAX_DEPTH: usize = 200;

#[derive(Default)]
struct Budget {
    /// `None` outside of a rendering.
    limit: Option<usize>,
    /// The bytes of all output, that of macros and `{% set %}` blocks included.
    written: usize,
    strings: Vec<Arc<str>>,
    /// The bytes of `strings`, and what they were after the last sweep.
    held: usize,
    swept: usize,
}

thread_local! {
    static BUDGET: RefCell<Budget> = RefCell::default();
}

impl Budget {
    fn reserve(&mut self, bytes: usize) -> Result<(), Error> {
        let Some(limit) = self.limit else { return Ok(()) };
        let fits = |this: &Self| (this.written + this.held).saturating_add(bytes) <= limit;
        if !fits(self) || self.held > 2 * self.swept + SWEEP_BYTES {
            self.strings.retain(|string| Arc::strong_count(string) > 1);
            self.held = self.strings.iter().map(|string| string.len()).sum();
            self.swept = self.held;
        }
        match fits(self) {
            true => Ok(()),
            false => Err(invalid(format!("it takes over {} MiB of memory", limit >> 20))),
        }
    }
}

/// Runs one rendering, which may build up to `limit` bytes.
pub(super) fn within<T>(limit: usize, render: impl FnOnce() -> T) -> T {
    BUDGET.set(Budget { limit: Some(limit), ..Budget::default() });
    let result = render();
    BUDGET.take();
    result
}

/// Fails unless there is room for this many more bytes.
pub(super) fn reserve(bytes: usize) -> Result<(), Error> {
    BUDGET.with_borrow_mut(|budget| budget.reserve(bytes))
}

/// Counts output.
pub(super) fn write(bytes: usize) -> Result<(), Error> {
    BUDGET.with_borrow_mut(|budget| budget.reserve(bytes).map(|()| budget.written += bytes))
}

pub(super) fn add_filters(environment: &mut Environment<'static>) {
    environment.add_filter(ADD, add);
    environment.add_filter(CONCATENATE, concatenate);
    environment.add_filter(HOLD, hold);
    let growing = [
        ("replace", Value::from_function(filters::replace)),
        ("join", Value::from_function(filters::join)),
        ("indent", Value::from_function(filters::indent)),
        ("format", Value::from_function(filters::format)),
        ("split", Value::from_function(filters::split)),
        ("list", Value::from_function(filters::list)),
        ("sort", Value::from_function(filters::sort)),
        ("map", Value::from_function(filters::map)),
        ("select", Value::from_function(filters::select)),
        ("reject", Value::from_function(filters::reject)),
        ("batch", Value::from_function(filters::batch)),
        ("slice", Value::from_function(filters::slice)),
    ];
    for (name, filter) in growing {
        environment.add_filter(name, move |state: &State, arguments: Rest<Value>| {
            if let [value, rest @ ..] = &**arguments {
                reserve_for(name, value, rest)?;
            }
            let result = filter.call(state, &arguments)?;
            // Within `map`, nothing else would count the result.
            count(&result).map(|()| result)
        });
    }
}

/// Fails unless there is room for what the filter or method `name` makes of `value`.
pub(super) fn reserve_for(name: &str, value: &Value, arguments: &[Value]) -> Result<(), Error> {
    let text = value.as_str().unwrap_or_default();
    let string = |at: usize| arguments.get(at).and_then(Value::as_str);
    let number = || {
        let values = arguments.iter().flat_map(|a| entries(a).map(|(_, v)| v).chain([a.clone()]));
        values.filter_map(|value| value.as_usize()).max().unwrap_or(4)
    };
    let joined = |list: &Value, joiner: &str| -> Result<usize, Error> {
        Ok(size(list)?.saturating_add(list.len().unwrap_or(0).saturating_mul(joiner.len())))
    };
    let bytes = match (name, string(0)) {
        ("replace", Some(old)) => {
            let new = string(1).unwrap_or_default();
            text.matches(old).count().saturating_mul(new.len()).saturating_add(text.len())
        }
        ("join", _) if value.as_str().is_some() && string(0).is_none() => {
            arguments.first().map_or(Ok(0), |list| joined(list, text))?
        }
        ("join", joiner) => joined(value, joiner.unwrap_or_default())?,
        ("indent", _) => (text.lines().count() + 1).saturating_mul(number()),
        ("format", _) => {
            // Any number in the format may be a width.
            let widths = text.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse().ok());
            let fields = text.matches(['%', '{']).count();
            let all = size(&arguments.iter().cloned().collect())?;
            widths.fold(all.saturating_mul(fields), usize::saturating_add)
        }
        ("split", Some(separator)) => text.matches(separator).count() * ITEM_BYTES,
        ("split", None) => text.split_whitespace().count() * ITEM_BYTES,
        ("splitlines", _) => text.lines().count() * ITEM_BYTES,
        // These take a string as a list of its characters.
        ("list" | "sort" | "map" | "select" | "reject", _) => text.len() * ITEM_BYTES,
        ("batch" | "slice", _) => number().saturating_add(text.len()).saturating_mul(ITEM_BYTES),
        _ => 0,
    };
    reserve(bytes)
}

/// Counts a string that has just been made.
fn count(value: &Value) -> Result<(), Error> {
    if value.as_str().is_some_and(|text| text.len() >= LEAST_COUNTED_BYTES)
        && let Some(string) = value.to_str().filter(|string| Arc::strong_count(string) == 2)
    {
        return BUDGET.with_borrow_mut(|budget| {
            budget.reserve(string.len())?;
            budget.held += string.len();
            budget.strings.push(string);
            Ok(())
        });
    }
    Ok(())
}

/// `measure` says that the value may hold one large value many times.
fn hold(value: &Value, measure: bool) -> Result<Value, Error> {
    if measure && value.as_object().is_some() {
        size(value)?;
    }
    count(value).map(|()| value.clone())
}

/// About the bytes that a value takes when it is written out. Fails if there is no room for them.
fn size(value: &Value) -> Result<usize, Error> {
    fn visit(value: &Value, depth: usize, total: &mut usize) -> Result<(), Error> {
        *total += ITEM_BYTES + value.as_str().map_or(0, str::len);
        if *total > SWEEP_BYTES {
            reserve(*total)?;
        }
        match value.kind() {
            _ if depth > MAX_DEPTH => Err(invalid("a value holds itself")),
            ValueKind::Map => entries(value).try_for_each(|(_, v)| visit(&v, depth + 1, total)),
            ValueKind::Seq | ValueKind::Iterable => {
                value.try_iter()?.try_for_each(|item| visit(&item, depth + 1, total))
            }
            _ => Ok(()),
        }
    }
    let mut total = 0;
    visit(value, 0, &mut total).map(|()| total)
}

fn joined(left: &str, right: &str) -> Result<Value, Error> {
    if left.len() + right.len() >= LEAST_COUNTED_BYTES {
        reserve(left.len() + right.len())?;
    }
    let value = Value::from([left, right].concat());
    count(&value).map(|()| value)
}

fn concatenate(left: &Value, right: &Value) -> Result<Value, Error> {
    match (left.as_str(), right.as_str()) {
        (Some(left), Some(right)) => joined(left, right),
        _ => joined(&str(left)?, &str(right)?),
    }
}

fn add(left: &Value, right: &Value) -> Result<Value, Error> {
    use ValueKind::{Bool, Iterable, Number, Seq};
    if let (Some(left), Some(right)) = (left.as_str(), right.as_str()) {
        return joined(left, right);
    }
    let integer = |value: &Value| match value.kind() {
        Bool => Some(i64::from(value.is_true())),
        _ => value.as_i64().filter(|_| value.is_integer()),
    };
    let float = |value: &Value| f64::try_from(value.clone());
    match (left.kind(), right.kind()) {
        (Seq | Iterable, Seq | Iterable) => {
            reserve(size(left)? + size(right)?)?;
            Ok(left.try_iter()?.chain(right.try_iter()?).collect())
        }
        (Number | Bool, Number | Bool) => Ok(match (integer(left), integer(right)) {
            (Some(left), Some(right)) => (i128::from(left) + i128::from(right)).into(),
            _ => (float(left)? + float(right)?).into(),
        }),
        (left, right) => Err(invalid(format!("it adds a {left} and a {right} value"))),
    }
}
