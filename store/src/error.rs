//! The one error type of every Shardmill crate.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// A result whose error is Shardmill's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the caller should do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// Correct the arguments or the input.
    Invalid,
    /// Check the name.
    NotFound,
    /// Choose another name.
    Exists,
    /// Stored bytes are proven wrong: use another copy.
    Damaged,
    /// Another writer came first: stop, or start again from what it wrote.
    Conflict,
    /// The storage failed in a way that may pass: try again.
    Unavailable,
    /// The storage refused (full, read-only, no permission): mend that first.
    Refused,
    /// The caller asked to stop waiting.
    Interrupted,
}

/// A failure, with a message that names the file, the place and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Wrong arguments or input.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// The file at `url` is proven wrong, as `what` says.
    pub fn damaged(url: impl fmt::Display, what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Damaged, format!("{url} is damaged: {what}; restore it from a copy"))
    }

    /// The operating system failed to `verb` the file at `url`.
    pub fn io(verb: &str, url: impl fmt::Display, error: &io::Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            Io::NotFound => ErrorKind::NotFound,
            Io::AlreadyExists => ErrorKind::Exists,
            Io::NotADirectory | Io::IsADirectory | Io::InvalidFilename | Io::InvalidInput => {
                ErrorKind::Invalid
            }
            Io::PermissionDenied
            | Io::ReadOnlyFilesystem
            | Io::StorageFull
            | Io::QuotaExceeded
            | Io::FileTooLarge
            | Io::OutOfMemory
            | Io::Unsupported => ErrorKind::Refused,
            // A loop of links, or a socket or a pipe in place of a file. Waiting mends none.
            _ if matches!(error.raw_os_error(), Some(libc::ELOOP | libc::ENXIO | libc::ESPIPE)) => {
                ErrorKind::Invalid
            }
            _ => ErrorKind::Unavailable,
        };
        Self::new(kind, format!("cannot {verb} {url}: {error}"))
    }

    /// What the caller should do next.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The same error, with `context` before its message.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{context}: {}", self.message))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
