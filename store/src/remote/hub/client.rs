//! Requests to the Hub: who is sent the token, which redirects are followed, and what errors mean.

use std::{fs, ops::Range, time::Duration};

use reqwest::{
    Method, Response, StatusCode, Url,
    header::{self, HeaderValue},
    redirect::Policy,
};

use crate::{
    DEFAULT_TIMEOUT, Error, ErrorKind, RequestOptions, Result,
    remote::{
        http::redacted,
        settings::{Variables, check_endpoint},
    },
    runtime::PerProcess,
    warnings::Warnings,
};

const ENDPOINT: &str = "https://huggingface.co";
const MAX_REDIRECTS: usize = 10;
const ACCESS: &str = "if it is private or gated, accept its terms on the Hub and set HF_TOKEN";

pub(super) struct Client {
    endpoint: Url,
    authorization: Option<HeaderValue>,
}

/// One call to the store, which may take several requests.
pub(super) struct Call<'a> {
    pub operation: &'static str,
    /// What it is about, as an `hf://` location. The URLs of requests can hold signatures, and
    /// appear in no message.
    pub location: String,
    pub options: &'a RequestOptions,
}

impl Client {
    /// Reads the variables and the token's file as `huggingface_hub` does.
    pub fn new(variables: &Variables) -> Result<Self> {
        if variables.is_on("HF_HUB_OFFLINE") {
            let error = Error::invalid("hf:// locations need the Hub, and HF_HUB_OFFLINE is set");
            return Err(error.with_hint("unset it, or download the files and give their folder"));
        }
        let endpoint = variables.get("HF_ENDPOINT").unwrap_or(ENDPOINT);
        check_endpoint("HF_ENDPOINT", endpoint)?;
        let endpoint = Url::parse(endpoint)
            .map_err(|error| Error::invalid(format!("HF_ENDPOINT is no URL: {error}")))?;
        let token = token(variables).filter(|_| !variables.is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        let authorization = token.map(|token| HeaderValue::try_from(format!("Bearer {token}")));
        let mut authorization = authorization.transpose().map_err(|_| {
            Error::invalid("the Hub's token has characters that no token has; check HF_TOKEN")
        })?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        Ok(Self { endpoint, authorization })
    }

    /// The Hub's URL for `route`, which is escaped already, followed by `segments`, which are not.
    pub fn url<'a>(&self, route: &str, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.set_path(&format!("{}/{route}", self.endpoint.path().trim_end_matches('/')));
        if let Ok(mut path) = url.path_segments_mut() {
            path.extend(segments);
        }
        url
    }

    pub fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    /// Follows redirects to the answer, which may be an error's. A `HEAD` stops at the redirect
    /// that gives a large file's size and its place on another host.
    pub async fn send(
        &self,
        call: &Call<'_>,
        method: Method,
        mut url: Url,
        range: Option<&Range<u64>>,
    ) -> Result<Response> {
        let mut has_waited = false;
        for _ in 0..=MAX_REDIRECTS {
            let mut request = http_client(call)?.request(method.clone(), url.clone());
            request = request.header(header::ACCEPT_ENCODING, "identity");
            if let Some(Range { start, end }) = range {
                request = request.header(header::RANGE, format!("bytes={start}-{}", end - 1));
            }
            if let Some(value) = self.authorization.as_ref().filter(|_| self.is_hub(&url)) {
                request = request.header(header::AUTHORIZATION, value);
            }
            let response = request.send().await.map_err(|error| call.broken(error))?;
            call.options.retrier.iter().for_each(|retrier| retrier.health.answered());
            if let Some(next) = redirect(&response) {
                let has_size = response.headers().contains_key("x-linked-size");
                if method == Method::HEAD && has_size && !self.is_hub(&next) {
                    return Ok(response);
                }
                url = next;
            } else if !has_waited && call.wait_for_rate_limit(&response).await {
                has_waited = true;
            } else {
                return Ok(response);
            }
        }
        Err(call.failed(ErrorKind::Refused, "too many redirects").with_hint("check HF_ENDPOINT"))
    }

    /// The error for an answer that is not a success.
    pub fn refusal(&self, call: &Call<'_>, response: &Response) -> Error {
        use ErrorKind::{Invalid, NotFound, Refused, Unavailable};
        let status = response.status().as_u16();
        let (kind, cause, hint) = match (status, text(response, "x-error-code")) {
            (408 | 500..=599, _) => (Unavailable, "the Hub failed", ""),
            // The next attempt asks the Hub for a new link.
            (402.., None) if !self.is_hub(response.url()) => {
                (Unavailable, "the file's server refused", "")
            }
            (_, Some("EntryNotFound")) => (NotFound, "there is no such file", ""),
            // A mirror may give no code. A listing that it cannot give is not an empty one.
            (404, None) if call.operation != "list" => (NotFound, "it is not there", ""),
            (_, Some("RevisionNotFound")) => {
                (Invalid, "there is no such branch, tag or commit", "write a slash in one as %2F")
            }
            (_, Some("GatedRepo")) => (Refused, "the repository is gated", ACCESS),
            (_, Some("EgressLimitReached")) => (Refused, "the limit of downloads is reached", ""),
            (429, _) => (Unavailable, "the rate limit is reached", "HF_TOKEN gives a higher one"),
            // The Hub does not tell a stranger whether a repository exists.
            (401, _) | (_, Some("RepoNotFound")) => {
                (Refused, "the Hub shows no such repository, or rejects the token", ACCESS)
            }
            (403, _) => (Refused, "access is denied", "check what HF_TOKEN may read"),
            _ => (Refused, "the Hub refused", "check the location and HF_ENDPOINT"),
        };
        call.failed(kind, format!("{cause} (HTTP {status})")).with_hint(hint)
    }
}

impl Call<'_> {
    pub fn failed(&self, kind: ErrorKind, cause: impl std::fmt::Display) -> Error {
        Error::failed(kind, self.operation, &self.location, cause)
    }

    fn broken(&self, error: reqwest::Error) -> Error {
        self.failed(ErrorKind::Unavailable, redacted(&error.without_url()))
    }

    /// Reads a body, and stops once it has over `limit` bytes.
    pub async fn body(&self, mut response: Response, limit: u64) -> Result<Vec<u8>> {
        let mut data = Vec::new();
        // The length is only the server's word, so it may be more than there is memory for.
        let _ = data.try_reserve_exact(response.content_length().unwrap_or(0).min(limit) as usize);
        while data.len() as u64 <= limit
            && let Some(piece) = response.chunk().await.map_err(|error| self.broken(error))?
        {
            data.extend_from_slice(&piece);
            self.options.attempt().report_progress();
        }
        Ok(data)
    }

    /// If the answer says when a rate limit ends, and the timeout allows, waits until then.
    async fn wait_for_rate_limit(&self, response: &Response) -> bool {
        let reset = text(response, "ratelimit")
            .and_then(|limit| limit.split([';', ',']).find_map(|it| it.trim().strip_prefix("t=")));
        let seconds = reset.or(text(response, "retry-after")).and_then(|it| it.parse::<u64>().ok());
        let timeout = self.options.timeout.unwrap_or(DEFAULT_TIMEOUT).as_secs();
        let is_limited = response.status() == StatusCode::TOO_MANY_REQUESTS;
        let Some(seconds) = seconds.filter(|seconds| is_limited && *seconds <= timeout) else {
            return false;
        };
        let warning = || format!("waiting {seconds} s for the Hub's rate limit to end");
        Warnings::shared().warn(warning);
        // The seconds are rounded down. Progress keeps the retry layer from sending more requests.
        for _ in 0..4 * (seconds + 1) {
            self.options.attempt().report_progress();
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        true
    }
}

fn token(variables: &Variables) -> Option<String> {
    let saved = || {
        let path = variables.get("HF_TOKEN_PATH").map(String::from).unwrap_or_else(|| {
            let cache = variables.get("XDG_CACHE_HOME").unwrap_or("~/.cache");
            let home = variables.get("HF_HOME").map(String::from);
            home.unwrap_or_else(|| format!("{cache}/huggingface")) + "/token"
        });
        fs::read_to_string(variables.expand_home(&path)).ok()
    };
    let given = variables.get("HF_TOKEN").or(variables.get("HUGGING_FACE_HUB_TOKEN"));
    let token = given.map(String::from).or_else(saved)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// All stores share it, since an ingest opens one for each folder.
fn http_client(call: &Call<'_>) -> Result<&'static reqwest::Client> {
    static CLIENT: PerProcess<Result<reqwest::Client, String>> = PerProcess::new();
    let build = || {
        // One connection for each read is faster than one for all.
        let builder = reqwest::Client::builder().redirect(Policy::none()).http1_only();
        let builder = builder.user_agent(concat!("shardmill/", env!("CARGO_PKG_VERSION")));
        builder.build().map_err(|error| redacted(&error))
    };
    CLIENT.get(build).as_ref().map_err(|cause| call.failed(ErrorKind::Invalid, cause))
}

pub(super) fn text<'a>(response: &'a Response, header: &str) -> Option<&'a str> {
    response.headers().get(header)?.to_str().ok()
}

/// Where a redirect leads.
pub(super) fn redirect(response: &Response) -> Option<Url> {
    let location = text(response, "location").filter(|_| response.status().is_redirection())?;
    response.url().join(location).ok()
}

/// The next page of a listing, by the `Link` header.
pub(super) fn next_page(response: &Response) -> Option<Url> {
    let headers = response.headers().get_all(header::LINK).iter();
    let links = headers.filter_map(|links| links.to_str().ok()).flat_map(|links| links.split('<'));
    let is_next = |parameters: &str| parameters.replace(['"', ' '], "").contains(";rel=next");
    let (url, _) = links.filter_map(|link| link.split_once('>')).find(|link| is_next(link.1))?;
    response.url().join(url).ok()
}
