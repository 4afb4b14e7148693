//! What is wrong with a record or a file, before its place is known.

use std::fmt;

use shardmill_store::{Error, as_flag, spell_options};

/// A cause and its remedy. It becomes an [`Error`], or a line in the list of skipped records.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    cause: String,
    /// Names options in braces, as [`Error::with_hint`] takes them. It may be empty.
    hint: String,
}

impl Fault {
    pub(crate) fn new(cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { cause: cause.into(), hint: hint.into() }
    }

    pub(crate) fn cause(&self) -> &str {
        &self.cause
    }

    pub(crate) fn map_cause(self, change: impl FnOnce(String) -> String) -> Self {
        Self { cause: change(self.cause), ..self }
    }

    pub(crate) fn without_hint(self) -> Self {
        self.cause.into()
    }

    /// The error for this fault at `place`, such as a file's name.
    pub(crate) fn at(self, place: impl fmt::Display) -> Error {
        Error::invalid(self.cause).context(place).with_hint(self.hint)
    }
}

/// With options as flags, which is how a dataset stores it whichever front end made the dataset.
impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        let hint = spell_options(&self.hint, |name| Some(as_flag(name)));
        hint.filter(|hint| !hint.is_empty()).map_or(Ok(()), |hint| write!(f, "; {hint}"))
    }
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self::new(cause, "")
    }
}

impl From<&str> for Fault {
    fn from(cause: &str) -> Self {
        Self::new(cause, "")
    }
}
