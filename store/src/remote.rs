//! Buckets, through `object_store`.

use std::{collections::HashMap, ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::FuturesOrdered};
use object_store::{
    ClientConfigKey, ClientOptions, MultipartId, ObjectStore, ObjectStoreExt, PutMode, PutPayload,
    RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey as Key},
    multipart::{MultipartStore, PartId},
    path::Path,
};
use tokio::task::JoinHandle;

use crate::{
    Error, ErrorKind, Listed, Result, Store, Writer, check_path,
    guard::{Attempt, Call, Caller},
    runtime::PerProcess,
    spawn,
    stats::Operation,
};

/// Some providers want parts of one size. With 10,000 of them, a file is at most 156 GiB.
const PART_BYTES: usize = 16 << 20;
const PARTS_IN_FLIGHT: usize = 4;
/// Covers a whole request with its body, so it allows a part about 55 kB/s.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);

trait Bucket: ObjectStore + MultipartStore {}
impl<T: ObjectStore + MultipartStore> Bucket for T {}

/// A [`Store`] under a prefix of a bucket.
pub struct Remote {
    location: String,
    prefix: String,
    builder: AmazonS3Builder,
    /// A client's connections belong to the runtime of the process that made it.
    client: PerProcess<Result<Arc<dyn Bucket>>>,
}

impl Remote {
    /// The store at `s3://bucket/prefix`, configured by the `AWS_*` among `variables`.
    pub fn s3(url: &str, variables: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let rest = url.strip_prefix("s3://").unwrap_or_default().trim_end_matches('/');
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        // A secret may hold a slash, so the part before the first one ends in `:` or `@`.
        if bucket.is_empty() || bucket.contains([':', '@']) {
            return Err(Error::invalid(
                "an S3 location is s3://BUCKET/PREFIX; give credentials in AWS_ACCESS_KEY_ID and \
                 AWS_SECRET_ACCESS_KEY, and a server in AWS_ENDPOINT_URL",
            ));
        }
        let variables: HashMap<_, _> =
            variables.into_iter().filter(|(k, v)| k.starts_with("AWS_") && !v.is_empty()).collect();
        let mut builder = AmazonS3Builder::new()
            .with_client_options(ClientOptions::new().with_timeout(REQUEST_TIMEOUT));
        for (name, value) in &variables {
            if let Ok(key) = name.to_ascii_lowercase().parse() {
                builder = builder.with_config(key, value);
            }
        }
        let endpoint =
            [Key::S3Endpoint, Key::Endpoint].iter().find_map(|k| builder.get_config_value(k));
        if endpoint.as_ref().is_some_and(|endpoint| endpoint.contains('@')) {
            return Err(Error::invalid("AWS_ENDPOINT_URL must not hold credentials"));
        }
        if endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")) {
            builder = builder.with_config(Key::Client(ClientConfigKey::AllowHttp), "true");
        }
        let no_metadata = variables.get("AWS_EC2_METADATA_DISABLED");
        if no_metadata.is_some_and(|v| v.eq_ignore_ascii_case("true")) && needs_metadata(&builder) {
            return Err(Error::invalid(format!(
                "no credentials for {url}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )));
        }
        let store = Self {
            location: url.into(),
            prefix: if prefix.is_empty() { String::new() } else { format!("{prefix}/") },
            builder: builder
                .with_bucket_name(bucket)
                .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() }),
            client: PerProcess::new(),
        };
        store.object("log").map(|_| store)
    }

    fn client(&self) -> Result<Arc<dyn Bucket>> {
        let build = || match self.builder.clone().build() {
            Ok(client) => Ok(Arc::new(client) as _),
            Err(error) => Err(Error::invalid(format!("cannot open {}: {error}", self.location))),
        };
        self.client.get(build).clone()
    }

    fn key(&self, path: &str) -> Result<Path> {
        Path::parse(format!("{}{path}", self.prefix))
            .map_err(|error| Error::invalid(format!("{}: {error}", self.url(path))))
    }

    fn object(&self, path: &str) -> Result<Object> {
        check_path(path)?;
        Ok(Object { client: self.client()?, key: self.key(path)?, url: self.url(path) })
    }
}

/// Whether `object_store` would ask the cloud's metadata address for credentials.
fn needs_metadata(builder: &AmazonS3Builder) -> bool {
    let has = |key| builder.get_config_value(&key).is_some();
    !(has(Key::AccessKeyId)
        || has(Key::WebIdentityTokenFile) && has(Key::RoleArn)
        || has(Key::ContainerCredentialsRelativeUri)
        || has(Key::ContainerCredentialsFullUri) && has(Key::ContainerAuthorizationTokenFile)
        || builder.get_config_value(&Key::SkipSignature).as_deref() == Some("true"))
}

/// The HTTP status behind an error, which `object_store` shows only in its message.
fn status(text: &str) -> Option<u16> {
    text.split_once("status code: ")?.1.get(..3)?.parse().ok()
}

fn failure(verb: &str, url: &str, error: &object_store::Error) -> Error {
    let text = error.to_string();
    // A server's answer can repeat the access key and the session token, so keep only its code.
    let (head, body) = text.split_once('<').unwrap_or((&text, ""));
    let code = body.split_once("Code>").and_then(|(_, rest)| rest.split('<').next());
    let (kind, remedy) = match (status(head), code) {
        (_, Some("NoSuchBucket")) => (ErrorKind::Refused, "; create the bucket or check its name"),
        (Some(401 | 403), _) => (ErrorKind::Refused, "; check the AWS_* credentials"),
        (Some(404), _) => (ErrorKind::NotFound, ""),
        (Some(304 | 412), _) => (ErrorKind::Exists, ""),
        // 409 says that another conditional write is under way, and may yet fail.
        (Some(408 | 409 | 429), _) | (_, Some("RequestTimeout")) => (ErrorKind::Unavailable, ""),
        (Some(300..=499 | 501 | 507), _) => (ErrorKind::Refused, ""),
        _ if head.contains("redirect") => (ErrorKind::Refused, "; set AWS_REGION"),
        _ => (ErrorKind::Unavailable, ""),
    };
    let cause = match (status(head), code) {
        (Some(status), Some(code)) => format!("HTTP {status} {code}"),
        _ => head.trim_end().into(),
    };
    Error::new(kind, format!("cannot {verb} {url}: {cause}{remedy}"))
}

#[derive(Clone)]
struct Object {
    client: Arc<dyn Bucket>,
    key: Path,
    url: String,
}

impl Object {
    fn check<T>(&self, verb: &str, result: object_store::Result<T>) -> Result<T> {
        result.map_err(|error| failure(verb, &self.url, &error))
    }

    async fn ask<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        bytes: usize,
        start: impl FnMut() -> F,
    ) -> Result<T> {
        let call =
            Call { operation: Operation::Write, url: &|| self.url.clone(), bytes: bytes as u64 };
        caller.call(call, start).await
    }

    async fn size(&self) -> Result<u64> {
        Ok(self.check("open", self.client.head(&self.key).await)?.size)
    }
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
        match object.client.get_range(&object.key, range).await {
            Err(error) if status(&error.to_string()) == Some(416) => Ok(Bytes::new()),
            result => object.check("read", result),
        }
    }

    async fn size(&self, path: &str) -> Result<u64> {
        self.object(path)?.size().await
    }

    async fn write(&self, path: &str, _expected: u64) -> Result<Box<dyn Writer>> {
        Ok(Box::new(Upload {
            object: self.object(path)?,
            caller: Attempt::delegate(),
            id: None,
            pending: Vec::new(),
            size: 0,
            flying: FuturesOrdered::new(),
            parts: Vec::new(),
        }))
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
        let objects = self.client()?.list(Some(&self.key(folder)?)).try_collect::<Vec<_>>().await;
        let objects = objects.map_err(|error| failure("list", &self.url(folder), &error))?;
        let listed = objects.into_iter().filter_map(|object| {
            let path = object.location.as_ref().strip_prefix(&self.prefix)?.into();
            Some(Listed { path, size: object.size, modified: object.last_modified.into() })
        });
        let mut files: Vec<_> = listed.collect();
        files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(files)
    }

    async fn delete(&self, path: &str) -> Result<()> {
        let object = self.object(path)?;
        match object.check("delete", object.client.delete(&object.key).await) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}

/// One PUT for a small file and a multipart upload for a large one. Each request is retried here,
/// where its bytes are still at hand.
struct Upload {
    object: Object,
    caller: Caller,
    id: Option<MultipartId>,
    /// The start of the next part.
    pending: Vec<Bytes>,
    size: u64,
    flying: FuturesOrdered<JoinHandle<Result<PartId>>>,
    parts: Vec<PartId>,
}

impl Upload {
    async fn drain(&mut self, keep: usize) -> Result<()> {
        while self.flying.len() > keep
            && let Some(part) = self.flying.next().await
        {
            let lost = |error| Error::io("write", &self.object.url, &std::io::Error::other(error));
            self.parts.push(part.map_err(lost)??);
        }
        Ok(())
    }

    async fn send_part(&mut self) -> Result<()> {
        self.drain(PARTS_IN_FLIGHT - 1).await?;
        let object = self.object.clone();
        let begin =
            || async { object.check("write", object.client.create_multipart(&object.key).await) };
        let id = match &self.id {
            Some(id) => id.clone(),
            None => self.id.insert(object.ask(&self.caller, 0, begin).await?).clone(),
        };
        let number = self.parts.len() + self.flying.len();
        let data: PutPayload = self.pending.drain(..).collect();
        let caller = self.caller.clone();
        self.flying.push_back(spawn(async move {
            let put = || object.client.put_part(&object.key, &id, number, data.clone());
            object
                .ask(&caller, data.content_length(), || async {
                    object.check("write", put().await)
                })
                .await
        }));
        Ok(())
    }
}

#[async_trait]
impl Writer for Upload {
    async fn append(&mut self, mut data: Bytes) -> Result<()> {
        while !data.is_empty() {
            let filled = (self.size % PART_BYTES as u64) as usize;
            if filled == 0 && !self.pending.is_empty() {
                self.send_part().await?;
            }
            let piece = data.split_to(data.len().min(PART_BYTES - filled));
            self.size += piece.len() as u64;
            self.pending.push(piece);
        }
        Ok(())
    }

    async fn finish(mut self: Box<Self>) -> Result<()> {
        let object = self.object.clone();
        let Some(id) = self.id.clone() else {
            let data: PutPayload = self.pending.drain(..).collect();
            let put = || object.client.put(&object.key, data.clone());
            return object
                .ask(&self.caller, data.content_length(), || async {
                    object.check("write", put().await)
                })
                .await
                .map(drop);
        };
        self.send_part().await?;
        self.drain(0).await?;
        let parts = &self.parts;
        let complete = || object.client.complete_multipart(&object.key, &id, parts.clone());
        if let Err(error) =
            object.ask(&self.caller, 0, || async { object.check("write", complete().await) }).await
        {
            // An attempt whose reply was lost has completed the upload, and so ended it.
            let ended = error.kind() == ErrorKind::NotFound;
            if !(ended && object.ask(&self.caller, 0, || object.size()).await == Ok(self.size)) {
                return Err(error);
            }
        }
        self.id = None;
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(id) = self.id.take() {
            let (object, flying) = (self.object.clone(), std::mem::take(&mut self.flying));
            spawn(async move {
                flying.count().await;
                drop(object.client.abort_multipart(&object.key, &id).await);
            });
        }
    }
}
