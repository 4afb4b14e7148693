//! Buckets, through `object_store`.

mod azure;
mod failure;
mod gcs;
mod s3;
mod upload;

use std::{
    collections::{BTreeMap, HashSet},
    ops::Range,
    str::FromStr,
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{TryStreamExt, stream::BoxStream};
use object_store::{
    ClientOptions, GetOptions, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
    list::{PaginatedListOptions, PaginatedListStore},
    multipart::MultipartStore,
    path::Path,
};

use self::{
    failure::{failure, is_past_the_end, without_queries},
    upload::Upload,
};
use crate::{
    Buffer, Error, ErrorKind, Listed, Pool, Result, Store, Writer, check_path, guard::Attempt,
    runtime::PerProcess,
};

/// A read of this size goes into a buffer that is used again, since new memory is slower to touch
/// than a quick server is to read.
const POOLED_BYTES: Range<usize> = 2 << 20..64 << 20;

trait Bucket: ObjectStore + MultipartStore + PaginatedListStore {}
impl<T: ObjectStore + MultipartStore + PaginatedListStore> Bucket for T {}

type Connect = Box<dyn Fn() -> object_store::Result<Arc<dyn Bucket>> + Send + Sync>;

#[derive(Clone, Copy, PartialEq)]
enum Cloud {
    S3,
    Gcs,
    Azure,
}

impl Cloud {
    fn form(self) -> &'static str {
        match self {
            Self::S3 => {
                "an S3 location is s3://BUCKET/PREFIX; give credentials in AWS_ACCESS_KEY_ID and \
                 AWS_SECRET_ACCESS_KEY, and a server in AWS_ENDPOINT_URL"
            }
            Self::Gcs => {
                "a GCS location is gs://BUCKET/PREFIX; give credentials in \
                 GOOGLE_APPLICATION_CREDENTIALS"
            }
            Self::Azure => {
                "an Azure location is az://CONTAINER/PREFIX; give credentials in \
                 AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN"
            }
        }
    }

    fn credentials(self) -> &'static str {
        match self {
            Self::S3 => "the AWS_* credentials",
            Self::Gcs => "the GOOGLE_* credentials",
            Self::Azure => "the AZURE_* credentials",
        }
    }
}

/// An environment. A variable that is empty counts as unset.
struct Variables(BTreeMap<String, String>);

impl Variables {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Those that start with `prefix` and name a setting of `object_store`.
    fn settings<K: FromStr>(&self, prefix: &str) -> impl Iterator<Item = (K, &str)> {
        let names = self.0.keys().filter(move |name| name.starts_with(prefix));
        names.filter_map(|name| Some((name.to_ascii_lowercase().parse().ok()?, self.get(name)?)))
    }
}

/// The guard has the deadlines, which follow progress, and does the retrying.
fn client_options() -> ClientOptions {
    ClientOptions::new().with_timeout_disabled()
}

fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// Tells whether an endpoint is plain HTTP.
fn check_endpoint(name: &str, endpoint: &str) -> Result<bool> {
    if endpoint.contains(['@', '?']) {
        return Err(Error::invalid(format!("{name} must not hold credentials")));
    }
    let host = endpoint.strip_prefix("http://").or(endpoint.strip_prefix("https://"));
    if host.is_none_or(|host| host.is_empty() || !host.bytes().all(|byte| byte.is_ascii_graphic()))
    {
        return Err(Error::invalid(format!("{name} is {endpoint:?}; write it as https://HOST")));
    }
    Ok(endpoint.starts_with("http://"))
}

/// A [`Store`] under a prefix of a bucket. It has no deadlines until [`Retrying`](crate::Retrying)
/// wraps it, as [`open`](crate::open) does.
pub struct Remote {
    location: String,
    prefix: String,
    cloud: Cloud,
    connect: Connect,
    /// A client's connections belong to the runtime of the process that made it.
    client: PerProcess<Result<Arc<dyn Bucket>>>,
}

impl Remote {
    /// The store at an `s3://`, `gs://`, `az://`, `abfs://` or `abfss://` URL, configured by
    /// `variables` as `docs/storage.md` says.
    pub fn new(url: &str, variables: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let cloud = match scheme {
            "s3" => Cloud::S3,
            "gs" => Cloud::Gcs,
            "az" | "abfs" | "abfss" => Cloud::Azure,
            _ => {
                return Err(Error::invalid(format!(
                    "{scheme}:// locations are not supported; use a path, or an s3://, gs:// or \
                     az:// URL"
                )));
            }
        };
        let rest = rest.trim_end_matches('/');
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        // A secret may hold a slash, so the part before the first one ends in `:` or `@`.
        let secret = match cloud {
            Cloud::Azure => bucket.contains(':') || rest.contains('?'),
            _ => bucket.contains([':', '@']),
        };
        let odd = |c: char| !c.is_ascii_alphanumeric() && !"-._@$".contains(c);
        if bucket.is_empty() || secret || bucket.contains(odd) {
            return Err(Error::invalid(cloud.form()));
        }
        let variables = Variables(variables.into_iter().collect());
        let connect = match cloud {
            Cloud::S3 => s3::connect,
            Cloud::Gcs => gcs::connect,
            Cloud::Azure => azure::connect,
        };
        let store = Self {
            location: url.into(),
            prefix: if prefix.is_empty() { String::new() } else { format!("{prefix}/") },
            cloud,
            connect: connect(url, bucket, &variables)?,
            client: PerProcess::new(),
        };
        store.object("log").map(|_| store)
    }

    fn client(&self) -> Result<Arc<dyn Bucket>> {
        let refusal = |error: object_store::Error| {
            let cause = without_queries(&error.to_string());
            Error::invalid(format!("cannot open {}: {cause}", self.location))
        };
        self.client.get(|| (self.connect)().map_err(refusal)).clone()
    }

    fn key(&self, path: &str) -> Result<Path> {
        Path::parse(format!("{}{path}", self.prefix))
            .map_err(|error| Error::invalid(format!("{}: {error}", self.url(path))))
    }

    fn object(&self, path: &str) -> Result<Object> {
        check_path(path)?;
        let (client, cloud) = (self.client()?, self.cloud);
        Ok(Object { client, cloud, key: self.key(path)?, url: self.url(path) })
    }
}

#[derive(Clone)]
struct Object {
    client: Arc<dyn Bucket>,
    cloud: Cloud,
    key: Path,
    url: String,
}

impl Object {
    fn check<T>(&self, verb: &str, result: object_store::Result<T>) -> Result<T> {
        result.map_err(|error| failure(verb, &self.url, self.cloud.credentials(), &error))
    }

    async fn read(&self, range: Range<u64>) -> object_store::Result<Bytes> {
        let options = GetOptions::new().with_range(Some(range));
        let found = self.client.get_opts(&self.key, options).await?;
        let len = (found.range.end - found.range.start) as usize;
        let (mut body, mut data) = (found.into_stream(), Vec::new());
        if POOLED_BYTES.contains(&len)
            && let Ok(buffer) = Pool::shared().take(len)
        {
            return fill(buffer, body).await;
        }
        while let Some(piece) = body.try_next().await? {
            if data.is_empty() && piece.len() == len {
                // Reading on to the end keeps the connection for the next request.
                body.try_next().await?;
                return Ok(piece);
            }
            // The length is only the server's word, so it may be more than there is memory for.
            let _ = data.try_reserve_exact(len.saturating_sub(data.len()));
            data.extend_from_slice(&piece);
            Attempt::beat();
        }
        Ok(data.into())
    }

    async fn size(&self) -> Result<u64> {
        Ok(self.check("open", self.client.head(&self.key).await)?.size)
    }
}

/// Reads a body of up to the buffer's length.
async fn fill(
    mut buffer: Buffer,
    mut body: BoxStream<'_, object_store::Result<Bytes>>,
) -> object_store::Result<Bytes> {
    let mut filled = 0;
    while let Some(piece) = body.try_next().await? {
        let Some(room) = buffer.get_mut(filled..filled + piece.len()) else {
            let source = "the server sent more than the range that it named".into();
            return Err(object_store::Error::Generic { store: "bucket", source });
        };
        room.copy_from_slice(&piece);
        filled += piece.len();
        Attempt::beat();
    }
    Ok(buffer.freeze().slice(..filled))
}

#[async_trait]
impl Store for Remote {
    fn location(&self) -> &str {
        &self.location
    }

    async fn read(&self, path: &str, range: Range<u64>) -> Result<Bytes> {
        let object = self.object(path)?;
        let range = range.start..range.end.min(i64::MAX as u64);
        if range.is_empty() {
            return object.size().await.map(|_| Bytes::new());
        }
        match object.read(range).await {
            Err(error) if is_past_the_end(&error) => Ok(Bytes::new()),
            result => object.check("read", result),
        }
    }

    async fn size(&self, path: &str) -> Result<u64> {
        self.object(path)?.size().await
    }

    async fn write(&self, path: &str, _expected: u64) -> Result<Box<dyn Writer>> {
        Ok(Box::new(Upload::new(self.object(path)?, self.cloud != Cloud::Azure)))
    }

    async fn create(&self, path: &str, data: Bytes) -> Result<()> {
        let object = self.object(path)?;
        let put = object.client.put_opts(&object.key, data.into(), PutMode::Create.into()).await;
        object.check("create", put).map(drop)
    }

    async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        if !folder.is_empty() {
            check_path(folder)?;
        }
        let objects = self.client()?.list(Some(&self.key(folder)?));
        let objects = objects.inspect_ok(|_| Attempt::beat()).try_collect::<Vec<_>>().await;
        let refusal = |error| failure("list", &self.url(folder), self.cloud.credentials(), &error);
        let objects = objects.map_err(refusal)?;
        let listed = objects.into_iter().filter_map(|object| {
            let path = object.location.as_ref().strip_prefix(&self.prefix)?.into();
            Some(Listed { path, size: object.size, modified: object.last_modified.into() })
        });
        let mut files: Vec<_> = listed.collect();
        // Some tools and consoles mark each folder with an empty object, whose name loses its slash.
        let above = |path: &str| {
            Vec::from_iter(path.match_indices('/').map(|(at, _)| path[..at].to_owned()))
        };
        let marked = files.iter().any(|file| file.size == 0);
        let parents = files.iter().filter(|_| marked).flat_map(|file| above(&file.path));
        let folders: HashSet<String> = parents.chain([folder.into()]).collect();
        files.retain(|file| file.size > 0 || !folders.contains(&file.path));
        files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(files)
    }

    async fn children(&self, folder: &str) -> Result<(Vec<Listed>, Vec<String>)> {
        if !folder.is_empty() {
            check_path(folder)?;
        }
        let prefix = Some(format!("{}/", self.key(folder)?)).filter(|prefix| prefix != "/");
        let refusal = |error| failure("list", &self.url(folder), self.cloud.credentials(), &error);
        let within = |key: &str| key.strip_prefix(&self.prefix).map(String::from);
        let (client, mut files, mut folders) = (self.client()?, Vec::new(), Vec::new());
        let mut next = PaginatedListOptions { delimiter: Some("/".into()), ..Default::default() };
        loop {
            let page =
                client.list_paginated(prefix.as_deref(), next.clone()).await.map_err(refusal)?;
            Attempt::beat();
            files.extend(page.result.objects.iter().filter_map(|object| {
                let path = within(object.location.as_ref()).filter(|path| path != folder)?;
                Some(Listed { path, size: object.size, modified: object.last_modified.into() })
            }));
            folders
                .extend(page.result.common_prefixes.iter().filter_map(|key| within(key.as_ref())));
            next.page_token = page.page_token.filter(|token| !token.is_empty());
            if next.page_token.is_none() {
                return Ok((files, folders));
            }
        }
    }

    async fn delete(&self, path: &str) -> Result<()> {
        let object = self.object(path)?;
        match object.check("delete", object.client.delete(&object.key).await) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}
