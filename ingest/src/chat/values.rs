//! Reading and copying the JSON values that a template is given.

use minijinja::{Value, value::ValueKind};

pub(super) fn attribute(object: &Value, name: &str) -> Value {
    object.get_attr(name).unwrap_or_default()
}

pub(super) fn is_absent(value: &Value) -> bool {
    value.is_undefined() || value.is_none()
}

pub(super) fn entries(object: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    object.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}

/// The items of a list. Any other value has none.
pub(super) fn items(list: &Value) -> impl Iterator<Item = Value> + use<> {
    let list = list.as_object().filter(|_| list.kind() == ValueKind::Seq);
    list.and_then(|list| list.try_iter()).into_iter().flatten()
}

/// Tables often hold a list or an object as the text of its JSON. Any other value stays as it is.
pub(super) fn decoded(value: Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(value)
}

/// The items of a list, or of the JSON text of one.
pub(super) fn list(value: Value) -> Option<Vec<Value>> {
    let value = decoded(value);
    (value.kind() == ValueKind::Seq).then(|| items(&value).collect())
}

/// The same, where one object stands for a list of one.
pub(super) fn one_or_more(value: Value) -> Option<Vec<Value>> {
    match decoded(value) {
        one if one.kind() == ValueKind::Map => Some(vec![one]),
        value => list(value),
    }
}

/// A copy of an object, with one field set.
pub(super) fn with(object: &Value, name: &str, value: Value) -> Value {
    entries(object).chain([(name.into(), value)]).collect()
}

/// A copy of an object, without one field.
pub(super) fn without(object: &Value, name: &str) -> Value {
    entries(object).filter(|(key, _)| key.as_str() != Some(name)).collect()
}

/// A copy of a list, with one item changed.
pub(super) fn with_item(list: &Value, place: usize, change: impl Fn(&Value) -> Value) -> Value {
    items(list)
        .enumerate()
        .map(|(at, item)| if at == place { change(&item) } else { item })
        .collect()
}

/// Whether `test` holds for any string in a value, the names of fields included.
pub(super) fn any_string(value: &Value, test: &mut dyn FnMut(&str) -> bool) -> bool {
    match value.kind() {
        ValueKind::Map => entries(value).any(|(k, v)| any_string(&k, test) || any_string(&v, test)),
        ValueKind::Seq => items(value).any(|item| any_string(&item, test)),
        _ => value.as_str().is_some_and(test),
    }
}

/// A copy of a value, in which `change` has had its say on each string and each field's name.
pub(super) fn changed(value: &Value, change: &mut dyn FnMut(&str) -> Option<String>) -> Value {
    match value.kind() {
        ValueKind::Map => {
            entries(value).map(|(k, v)| (changed(&k, change), changed(&v, change))).collect()
        }
        ValueKind::Seq => items(value).map(|item| changed(&item, change)).collect(),
        _ => value.as_str().and_then(change).map_or_else(|| value.clone(), Value::from),
    }
}
