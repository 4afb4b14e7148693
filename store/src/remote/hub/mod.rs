//! A repository of the Hugging Face Hub as a store that can only be read.
//!
//! The hf-hub crate has neither timeouts nor reads of a range that stay within the Hub's rate
//! limits, so this speaks to the Hub's three routes itself.

mod client;

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::Arc,
    time::SystemTime,
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::{Method, Response, StatusCode, Url};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::sync::OnceCell;

use self::client::{Call, Client, next_page, redirect, text};
use super::settings::Variables;
use crate::{
    Children, Error, ErrorKind, HubPath, Listed, Optional, RequestOptions, Result, Store, Writer,
    check_path,
    retry::{Request, Retrier},
    runtime::PerProcess,
    stats::Operation,
};

/// A page of a listing has a thousand entries, in well under a megabyte.
const MAX_JSON_BYTES: u64 = 64 << 20;
const MAX_DOWNLOADS: usize = 4096;
/// A server that ignores ranges may serve a file of up to this size.
const MAX_WHOLE_BYTES: u64 = 16 << 20;

pub(crate) struct Hub {
    location: String,
    place: HubPath,
    client: Client,
    /// A forked child may inherit a held lock.
    known: PerProcess<Known>,
}

#[derive(Default)]
struct Known {
    /// What the revision named when it was first needed.
    commit: OnceCell<String>,
    /// By path. The Hub limits the requests to itself, so a file's reads share one link.
    downloads: Mutex<HashMap<String, Arc<OnceCell<Download>>>>,
}

#[derive(Clone)]
struct Download {
    url: Url,
    size: u64,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Depth {
    Children,
    All,
}

impl Hub {
    pub(crate) fn new(
        location: &str,
        mut place: HubPath,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self> {
        place.path.truncate(place.path.trim_end_matches('/').len());
        if !place.path.is_empty() {
            check_path(&place.path)?;
        }
        let client = Client::new(&Variables(variables.into_iter().collect()))?;
        Ok(Self { location: location.into(), place, client, known: PerProcess::new() })
    }

    /// [`Self::commit`], with the timeout and the retries that a store's calls get from its layers.
    pub(crate) async fn resolve(&self, options: RequestOptions) -> Result<String> {
        let retrier = Arc::new(Retrier::new(self.url(""), Arc::default(), None));
        let request = Request::new(Operation::List, "", options);
        let attempt = |options| -> crate::Pending<'_, String> {
            Box::pin(async move { self.commit(&self.call("open", "", &options)).await })
        };
        retrier.call(request, attempt).await
    }

    fn call<'a>(
        &self,
        operation: &'static str,
        path: &str,
        options: &'a RequestOptions,
    ) -> Call<'a> {
        Call { operation, location: self.url(path), options }
    }

    fn known(&self) -> &Known {
        self.known.get(Known::default)
    }

    /// A path of the store as one of the repository.
    fn within(&self, path: &str) -> String {
        format!("{}/{path}", self.place.path).trim_matches('/').into()
    }

    async fn commit(&self, call: &Call<'_>) -> Result<String> {
        let HubPath { kind, repository, revision, .. } = &self.place;
        let known = &self.known().commit;
        if self.place.is_pinned() {
            return Ok(revision.clone());
        } else if let Some(commit) = known.get() {
            return Ok(commit.clone());
        }
        let route = format!("api/{kind}/{repository}/revision/{}", revision.replace('/', "%2F"));
        let mut url = self.client.url(&route, []);
        // The answer would otherwise name every file.
        url.set_query(Some("expand=sha"));
        let response = self.client.send(call, Method::GET, url, None).await?;
        let Revision { sha } = self.json(call, response).await?;
        if !self.place.at(&sha).is_pinned() {
            return Err(call.failed(ErrorKind::Refused, "the Hub names no commit for it"));
        }
        // Of calls that asked at once, the first to be answered decides.
        Ok(known.get_or_init(async || sha).await.clone())
    }

    async fn json<T: DeserializeOwned>(&self, call: &Call<'_>, response: Response) -> Result<T> {
        if !response.status().is_success() {
            return Err(self.client.refusal(call, &response));
        }
        serde_json::from_slice(&call.body(response, MAX_JSON_BYTES).await?).map_err(|_| {
            call.failed(ErrorKind::Refused, "the answer is not the Hub's JSON")
                .with_hint("check HF_ENDPOINT and any proxy")
        })
    }

    /// A repeated attempt asks again, as the link may have expired or its request may hang.
    async fn download(&self, call: &Call<'_>, path: &str) -> Result<Download> {
        check_path(path)?;
        let cell = {
            let mut downloads = self.known().downloads.lock();
            if downloads.len() >= MAX_DOWNLOADS {
                downloads.clear();
            } else if call.options.bypass_cache {
                downloads.remove(path);
            }
            Arc::clone(downloads.entry(path.into()).or_default())
        };
        cell.get_or_try_init(|| self.locate(call, path)).await.cloned()
    }

    async fn locate(&self, call: &Call<'_>, path: &str) -> Result<Download> {
        let HubPath { kind, repository, .. } = &self.place;
        let route = format!("{kind}/{repository}/resolve/{}", self.commit(call).await?);
        let route = route.strip_prefix("models/").unwrap_or(&route);
        let url = self.client.url(route, self.within(path).split('/'));
        let response = self.client.send(call, Method::HEAD, url, None).await?;
        let (url, size) = match redirect(&response) {
            Some(url) => (url, "x-linked-size"),
            None if response.status().is_success() => (response.url().clone(), "content-length"),
            None => return Err(self.client.refusal(call, &response)),
        };
        let size = text(&response, size).and_then(|size| size.parse().ok());
        let size = size.ok_or_else(|| call.failed(ErrorKind::Refused, "the Hub gives no size"))?;
        Ok(Download { url, size })
    }

    async fn tree(&self, folder: &str, depth: Depth, options: RequestOptions) -> Result<Children> {
        if !folder.is_empty() {
            check_path(folder)?;
        }
        let call = &self.call("list", folder, &options);
        let HubPath { kind, repository, path: prefix, .. } = &self.place;
        let route = format!("api/{kind}/{repository}/tree/{}", self.commit(call).await?);
        let folder = self.within(folder);
        let mut first = self.client.url(&route, Some(&*folder).filter(|it| !it.is_empty()));
        first.set_query(Some(&format!("recursive={}", depth == Depth::All)));
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };

        let (mut files, mut folders) = Children::default();
        let mut seen = HashSet::new();
        let mut next = Some(first);
        while let Some(url) = next {
            if !seen.insert(url.clone()) {
                return Err(call.failed(ErrorKind::Refused, "the Hub's pages run in a circle"));
            }
            let response = self.client.send(call, Method::GET, url, None).await?;
            next = next_page(&response);
            let page = self.json::<Vec<Entry>>(call, response).await;
            // A missing folder is empty, but a missing page would leave files out.
            let page = if seen.len() == 1 { page.optional()?.unwrap_or_default() } else { page? };
            for Entry { r#type, path, size } in page {
                let Some(path) = path.strip_prefix(&prefix).map(String::from) else { continue };
                match &*r#type {
                    "directory" => folders.push(path),
                    _ => files.push(Listed { path, size, modified: SystemTime::UNIX_EPOCH }),
                }
            }
        }
        files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok((files, folders))
    }

    fn read_only<T>(&self) -> Result<T> {
        let message = format!("{} is on the Hugging Face Hub, which is only read", self.location);
        Err(Error::invalid(message).with_hint("write to a path or a bucket, and upload from there"))
    }
}

#[async_trait]
impl Store for Hub {
    fn location(&self) -> &str {
        &self.location
    }

    async fn read_opts(
        &self,
        path: &str,
        range: Range<u64>,
        options: RequestOptions,
    ) -> Result<Bytes> {
        let call = &self.call("read", path, &options);
        let Download { url, size } = self.download(call, path).await?;
        let range = range.start..range.end.min(size);
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let response = self.client.send(call, Method::GET, url, Some(&range)).await?;
        let expected = format!("bytes {}-{}/{size}", range.start, range.end - 1);
        let sent = match response.status() {
            StatusCode::PARTIAL_CONTENT if text(&response, "content-range") == Some(&expected) => {
                range.clone()
            }
            StatusCode::OK if size <= MAX_WHOLE_BYTES || range == (0..size) => 0..size,
            status if status.is_success() => {
                return Err(call.failed(ErrorKind::Refused, "the server ignores ranges"));
            }
            _ => return Err(self.client.refusal(call, &response)),
        };
        let data = Bytes::from(call.body(response, sent.end - sent.start).await?);
        if data.len() as u64 != sent.end - sent.start {
            return Err(call.failed(ErrorKind::Unavailable, "the answer has another length"));
        }
        Ok(data.slice((range.start - sent.start) as usize..(range.end - sent.start) as usize))
    }

    async fn size_opts(&self, path: &str, options: RequestOptions) -> Result<u64> {
        Ok(self.download(&self.call("open", path, &options), path).await?.size)
    }

    async fn list_opts(&self, folder: &str, options: RequestOptions) -> Result<Vec<Listed>> {
        Ok(self.tree(folder, Depth::All, options).await?.0)
    }

    async fn children_opts(&self, folder: &str, options: RequestOptions) -> Result<Children> {
        self.tree(folder, Depth::Children, options).await
    }

    async fn write_opts(&self, _: &str, _: u64, _: RequestOptions) -> Result<Box<dyn Writer>> {
        self.read_only()
    }

    async fn create_opts(&self, _: &str, _: Bytes, _: RequestOptions) -> Result<()> {
        self.read_only()
    }

    async fn sync_opts(&self, _: &str, _: RequestOptions) -> Result<()> {
        Ok(())
    }

    async fn delete_opts(&self, _: &str, _: RequestOptions) -> Result<()> {
        self.read_only()
    }
}
