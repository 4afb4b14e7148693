//! Paths and URLs.

use std::fmt;

use crate::{Error, Result};

/// Where a store or a file is, as a user writes it.
///
/// ```
/// use shardmill_store::Location;
///
/// assert_eq!(Location::parse("file:///data/web").local_path(), Some("/data/web"));
/// assert_eq!(Location::parse("s3://bucket/web/a.jsonl").key(), Some("web/a.jsonl"));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location<'a> {
    /// A path on a mounted filesystem, which may have been given as a `file://` URL.
    Path(&'a str),
    /// Any other URL.
    Url {
        /// What comes before `://`.
        scheme: &'a str,
        /// The bucket and the key.
        rest: &'a str,
    },
}

impl<'a> Location<'a> {
    /// Tells a path from a URL.
    pub fn parse(text: &'a str) -> Self {
        match text.split_once("://") {
            None => Self::Path(text),
            Some(("file", path)) => Self::Path(path),
            Some((scheme, rest)) => Self::Url { scheme, rest },
        }
    }

    /// The path, unless this is in a bucket.
    pub fn local_path(self) -> Option<&'a str> {
        match self {
            Self::Path(path) => Some(path),
            Self::Url { .. } => None,
        }
    }

    /// Whether this is on a mounted filesystem.
    pub fn is_local(self) -> bool {
        self.local_path().is_some()
    }

    /// Whether this build has a back end for it.
    pub fn is_supported(self) -> bool {
        let Self::Url { scheme, .. } = self else { return true };
        feature_for(scheme).is_some_and(|(_, is_built)| is_built)
    }

    /// What follows the bucket's name and its slash in a URL.
    pub fn key(self) -> Option<&'a str> {
        let Self::Url { rest, .. } = self else { return None };
        Some(rest.split_once('/')?.1)
    }

    /// The same place from any working directory. Links are not followed.
    pub fn absolute(self) -> String {
        let path = self.local_path().and_then(|path| std::path::absolute(path).ok());
        path.map_or_else(|| self.to_string(), |path| path.to_string_lossy().into())
    }
}

impl fmt::Display for Location<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => f.write_str(path),
            Self::Url { scheme, rest } => write!(f, "{scheme}://{rest}"),
        }
    }
}

/// Refuses a path that could lead out of its store. Every back end calls this on every path.
pub fn check_path(path: &str) -> Result<()> {
    if path.split('/').any(|part| matches!(part, "" | "." | "..") || part.contains('\0')) {
        return Err(Error::invalid(format!("{path:?} is not a path inside the store")));
    }
    Ok(())
}

/// The Cargo feature that opens a scheme, and whether this build has it.
fn feature_for(scheme: &str) -> Option<(&'static str, bool)> {
    match scheme {
        "s3" => Some(("s3", cfg!(feature = "s3"))),
        "gs" => Some(("gcs", cfg!(feature = "gcs"))),
        "az" | "abfs" | "abfss" => Some(("azure", cfg!(feature = "azure"))),
        "hf" => Some(("clouds", cfg!(any(feature = "s3", feature = "gcs", feature = "azure")))),
        _ => None,
    }
}

/// The error for a URL that this build has no back end for.
pub(crate) fn unsupported(scheme: &str) -> Error {
    let hint = match feature_for(scheme) {
        Some((feature, _)) => format!("build shardmill-store with its Cargo feature `{feature}`"),
        None => "use a path, or an s3://, gs:// or az:// URL".into(),
    };
    Error::invalid(format!("{scheme}:// locations are not supported")).with_hint(hint)
}
