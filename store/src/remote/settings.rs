//! What the clouds' settings have in common.

use std::{collections::BTreeMap, str::FromStr, sync::Arc};

use object_store::{
    ClientOptions, ObjectStore, RetryConfig, list::PaginatedListStore, multipart::MultipartStore,
};

use super::http::Connector;
use crate::{Error, Hash, Location, Result};

pub(super) trait Bucket: ObjectStore + MultipartStore + PaginatedListStore {}
impl<T: ObjectStore + MultipartStore + PaginatedListStore> Bucket for T {}

/// Makes a client. Each process makes its own.
pub(super) type Connect =
    Box<dyn Fn(Connector) -> object_store::Result<Arc<dyn Bucket>> + Send + Sync>;

/// What differs from one cloud to another.
pub(super) struct Cloud {
    /// Reads the settings for a URL and its bucket.
    pub configure: fn(&str, &str, &Variables) -> Result<Connect>,
    /// How to write a location, for one that is malformed.
    pub usage: &'static str,
    /// What the names of its environment variables begin with.
    pub prefix: &'static str,
    /// The characters that show a secret where the bucket's name should be.
    pub secret_in_bucket: &'static [char],
    /// Those that show one anywhere in a URL.
    pub secret_in_url: &'static [char],
    /// Whether completing a multipart upload twice is harmless.
    pub completes_twice: bool,
}

/// An environment. A variable that is empty counts as unset.
pub(super) struct Variables(pub BTreeMap<String, String>);

impl Variables {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Whether a switch is on, in any spelling that `object_store` takes.
    pub fn is_on(&self, name: &str) -> bool {
        let value = self.get(name).unwrap_or_default().to_ascii_lowercase();
        ["1", "true", "on", "yes", "y"].contains(&&*value)
    }

    /// The same environment with these variables unset.
    #[cfg(feature = "s3")]
    pub fn without(&self, names: &[&str]) -> Self {
        let mut rest = self.0.clone();
        rest.retain(|name, _| !names.contains(&name.as_str()));
        Self(rest)
    }

    /// A path, with the user's home in place of a `~` at its start.
    pub fn expand_home(&self, path: &str) -> String {
        match path.strip_prefix("~/").zip(self.get("HOME")) {
            Some((rest, home)) => format!("{home}/{rest}"),
            None => path.into(),
        }
    }

    /// The hash of the variables that start with `prefix`, and of `more` settings.
    pub fn hash(&self, prefix: &str, more: &[&str]) -> Hash {
        let own = Vec::from_iter(self.0.iter().filter(|(name, _)| name.starts_with(prefix)));
        Hash::of(format!("{prefix} {own:?} {more:?}").as_bytes())
    }

    /// Those that start with `prefix` and name a setting of `object_store`.
    pub fn settings<K: FromStr>(&self, prefix: &str) -> impl Iterator<Item = (K, &str)> {
        let names = self.0.keys().filter(move |name| name.starts_with(prefix));
        names.filter_map(|name| Some((name.to_ascii_lowercase().parse().ok()?, self.get(name)?)))
    }
}

/// The retry layer has the timeouts, which follow progress, and does the retrying.
pub(super) fn client_options() -> ClientOptions {
    ClientOptions::new().with_timeout_disabled()
}

pub(super) fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// Tells whether an endpoint is plain HTTP.
pub(super) fn check_endpoint(name: &str, endpoint: &str) -> Result<bool> {
    if endpoint.contains(['@', '?']) {
        return Err(Error::invalid(format!("{name} must not hold credentials")));
    }
    match Location::parse(endpoint) {
        Location::Url { scheme: scheme @ ("http" | "https"), rest }
            if !rest.is_empty() && rest.bytes().all(|byte| byte.is_ascii_graphic()) =>
        {
            Ok(scheme == "http")
        }
        _ => {
            Err(Error::invalid(format!("{name} is {endpoint:?}"))
                .with_hint("write it as https://HOST"))
        }
    }
}
