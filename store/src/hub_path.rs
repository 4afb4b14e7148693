//! `hf://` locations, as `huggingface_hub` spells them.

use std::fmt;

use crate::{Error, Location, Result, check_path};

const USAGE: &str = "write it as hf://datasets/OWNER/NAME[@REVISION][/PATH], and without \
                     datasets/ for a model; a token goes in HF_TOKEN";

/// A file or folder in a repository of the Hugging Face Hub. It prints as its location.
///
/// ```
/// use shardmill_store::HubPath;
///
/// let place = HubPath::parse("hf://datasets/mill/web@refs/pr/7/data/*.parquet")?.unwrap();
/// assert_eq!((&*place.revision, &*place.path), ("refs/pr/7", "data/*.parquet"));
/// # Ok::<(), shardmill_store::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HubPath {
    /// `datasets`, `models` or `spaces`.
    pub kind: &'static str,
    /// `OWNER/NAME`.
    pub repository: String,
    /// A branch, a tag or a commit. Its percent escapes are kept.
    pub revision: String,
    /// What follows the revision and its slash.
    pub path: String,
}

impl HubPath {
    /// `None` for a location of another scheme.
    pub fn parse(location: &str) -> Result<Option<Self>> {
        let Location::Url { scheme: "hf", rest } = Location::parse(location) else {
            return Ok(None);
        };
        // The location is not repeated, as a token may have been written into it.
        let invalid = |what: &str| Error::invalid(format!("an hf:// location {what}; {USAGE}"));
        let (kind, rest) = match rest.split_once('/') {
            Some(("datasets", rest)) => ("datasets", rest),
            Some(("spaces", rest)) => ("spaces", rest),
            Some(("models", rest)) => ("models", rest),
            Some(("buckets" | "kernels", _)) => {
                return Err(invalid("must name a dataset, a model or a space"));
            }
            Some(("dataset" | "model" | "space", _)) => {
                return Err(invalid("has the kind of its repository in the plural"));
            }
            _ => ("models", rest),
        };
        let (owner, rest) = rest.split_once('/').unwrap_or((rest, ""));
        let (name, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let repository = format!("{owner}/{name}");
        if !owner.chars().chain(name.chars()).all(is_plain) || check_path(&repository).is_err() {
            return Err(invalid("has no valid repository"));
        }
        let (revision, path) = rest.strip_prefix('@').map_or(("main", rest), split_revision);
        if check_path(&revision.to_ascii_lowercase().replace("%2e", ".")).is_err() {
            return Err(invalid("has no valid revision after its @"));
        }
        let path = path.strip_prefix('/').unwrap_or(path).into();
        Ok(Some(Self { kind, repository, revision: revision.into(), path }))
    }

    /// Whether its revision is a commit, and so never changes.
    pub fn is_pinned(&self) -> bool {
        self.revision.len() == 40 && self.revision.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    /// The same place at another revision.
    #[must_use]
    pub fn at(&self, revision: &str) -> Self {
        Self { revision: revision.into(), ..self.clone() }
    }

    /// The top folder of its repository.
    #[must_use]
    pub fn root(&self) -> Self {
        Self { path: String::new(), ..self.clone() }
    }
}

/// A revision ends at the first slash, but for those of pull requests and of converted files.
fn split_revision(text: &str) -> (&str, &str) {
    let is_special = text.starts_with("refs/pr/") || text.starts_with("refs/convert/");
    let slash = text.match_indices('/').nth(if is_special { 2 } else { 0 });
    text.split_at(slash.map_or(text.len(), |(at, _)| at))
}

impl fmt::Display for HubPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, repository, revision, path } = self;
        write!(f, "hf://{kind}/{repository}@{revision}/{path}")
    }
}
