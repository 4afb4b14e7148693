//! Opening a location as a store.

use std::sync::Arc;

use crate::{Engine, HubPath, Local, Location, Result, Retrying, Store, with_timeout};

/// Opens a path, or a `file://`, `s3://`, `gs://`, `az://` or `hf://` URL, with timeouts and
/// retries. No storage is touched yet. The three clouds need the Cargo features `s3`, `gcs` and
/// `azure`, and the Hugging Face Hub, which is only read, needs any of them.
pub fn open(location: &str) -> Result<Arc<dyn Store>> {
    Ok(Arc::new(Retrying::new(backend(location)?).sharing_first_contact()))
}

/// [`open`], for calls that fail after `seconds` without progress. `None` is
/// [`DEFAULT_TIMEOUT`](crate::DEFAULT_TIMEOUT).
pub fn open_with_timeout(location: &str, seconds: Option<f64>) -> Result<Arc<dyn Store>> {
    with_timeout(&open(location)?, seconds)
}

/// The commit that the revision of `place` names now. `seconds` is as for [`open_with_timeout`].
#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
pub fn hub_commit(place: &HubPath, seconds: Option<f64>) -> Result<String> {
    let timeout = crate::retry::timeout_of(seconds)?;
    let hub = crate::remote::Hub::new(&place.root().to_string(), place.root(), variables())?;
    crate::block_on(hub.resolve(crate::RequestOptions { timeout, ..Default::default() }))
}

/// Fails, as this build has no client for the Hub.
#[cfg(not(any(feature = "s3", feature = "gcs", feature = "azure")))]
pub fn hub_commit(_: &HubPath, _: Option<f64>) -> Result<String> {
    Err(crate::location::unsupported("hf"))
}

/// The store at `location`, without timeouts or retries.
pub(crate) fn backend(location: &str) -> Result<Arc<dyn Store>> {
    match Location::parse(location) {
        Location::Path(path) => Ok(Arc::new(Local::new(path, Engine::Auto)?)),
        #[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
        Location::Url { .. } => Ok(match HubPath::parse(location)? {
            Some(place) => Arc::new(crate::remote::Hub::new(location, place, variables())?),
            None => Arc::new(crate::Remote::new(location, variables())?),
        }),
        #[cfg(not(any(feature = "s3", feature = "gcs", feature = "azure")))]
        Location::Url { scheme, .. } => Err(crate::location::unsupported(scheme)),
    }
}

#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
fn variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}
