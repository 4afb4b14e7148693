//! Google Cloud Storage's settings, from the `GOOGLE_*` variables.

use std::sync::Arc;

use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as Key};

use super::{Connect, Variables, check_endpoint, client_options, no_retries};
use crate::{Error, Result};

/// Where `gcloud auth application-default login` leaves its keys.
const LOGIN: &str = ".config/gcloud/application_default_credentials.json";

pub(super) fn connect(url: &str, bucket: &str, variables: &Variables) -> Result<Connect> {
    // Google's own endpoints for a machine's keys are plain HTTP.
    let options = client_options().with_allow_http(true);
    let mut builder = GoogleCloudStorageBuilder::new().with_client_options(options);
    for (key, value) in variables.settings("GOOGLE_") {
        builder = builder.with_config(key, value);
    }
    if let Some(host) = variables.get("STORAGE_EMULATOR_HOST") {
        let endpoint = if host.contains("://") { host.into() } else { format!("http://{host}") };
        builder = builder
            .with_config(Key::BaseUrl, endpoint.trim_end_matches('/'))
            .with_config(Key::BearerToken, "emulator");
    }
    if let Some(endpoint) = builder.get_config_value(&Key::BaseUrl) {
        check_endpoint("the endpoint for gs://", &endpoint)?;
    }
    let has = |key| builder.get_config_value(&key).is_some();
    let has_keys = [Key::ServiceAccount, Key::ServiceAccountKey, Key::ApplicationCredentials]
        .into_iter()
        .chain([Key::BearerToken])
        .any(has)
        || builder.get_config_value(&Key::SkipSignature).as_deref() == Some("true");
    let logged_in = |home| std::path::Path::new(home).join(LOGIN).exists();
    if variables.get("NO_GCE_CHECK").is_some_and(|value| value.eq_ignore_ascii_case("true"))
        && !has_keys
        && !variables.get("HOME").is_some_and(logged_in)
    {
        return Err(Error::invalid(format!(
            "no credentials for {url}: set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth \
             application-default login`"
        )));
    }
    let builder = builder.with_bucket_name(bucket).with_retry(no_retries());
    Ok(Box::new(move || Ok(Arc::new(builder.clone().build()?))))
}
