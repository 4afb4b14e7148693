//! Buckets, through `object_store`.

#[cfg(feature = "azure")]
mod azure;
#[cfg(feature = "gcs")]
mod gcs;
mod http;
mod hub;
mod multipart;
mod object;
#[cfg(any(feature = "s3", feature = "gcs"))]
mod renewal;
mod repair;
#[cfg(feature = "s3")]
mod s3;
mod settings;
mod shared;

use std::{collections::HashSet, ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures::TryStreamExt;
use object_store::{ObjectMeta, ObjectStoreExt, PutMode, list::PaginatedListOptions, path::Path};

pub(crate) use self::hub::Hub;
use self::{
    http::Connector,
    multipart::Upload,
    object::Object,
    settings::{Bucket, Cloud, Connect, Variables},
};
use crate::{
    Children, Error, ErrorKind, Listed, Location, Optional, RequestOptions, Result, Store, Writer,
    check_path, location::unsupported, runtime::PerProcess,
};

/// A [`Store`] under a prefix of a bucket. It has no timeouts until [`Retrying`](crate::Retrying)
/// wraps it, as [`open`](crate::open) does.
pub struct Remote {
    location: String,
    prefix: String,
    cloud: &'static Cloud,
    connect: Connect,
    connector: Connector,
    /// A client's connections belong to the runtime of the process that made it.
    client: PerProcess<Result<Arc<dyn Bucket>>>,
}

impl Remote {
    /// The store at an `s3://`, `gs://`, `az://`, `abfs://` or `abfss://` URL, configured by
    /// `variables` as `docs/buckets.md` says.
    pub fn new(url: &str, variables: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let Location::Url { scheme, rest } = Location::parse(url) else {
            return Err(Error::invalid(format!("{url} is not a bucket's URL")));
        };
        let cloud = match scheme {
            #[cfg(feature = "s3")]
            "s3" => &s3::CLOUD,
            #[cfg(feature = "gcs")]
            "gs" => &gcs::CLOUD,
            #[cfg(feature = "azure")]
            "az" | "abfs" | "abfss" => &azure::CLOUD,
            _ => return Err(unsupported(scheme)),
        };
        let rest = rest.trim_end_matches('/');
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_odd = |c: char| !c.is_ascii_alphanumeric() && !"-._@$".contains(c);
        let has_secret =
            bucket.contains(cloud.secret_in_bucket) || rest.contains(cloud.secret_in_url);
        if bucket.is_empty() || bucket.contains(is_odd) || has_secret {
            return Err(Error::invalid(cloud.usage));
        }
        let store = Self {
            location: url.into(),
            prefix: if prefix.is_empty() { String::new() } else { format!("{prefix}/") },
            cloud,
            connect: (cloud.configure)(url, bucket, &Variables(variables.into_iter().collect()))?,
            connector: Connector::default(),
            client: PerProcess::new(),
        };
        store.object("log", RequestOptions::default()).map(|_| store)
    }

    fn object(&self, path: &str, options: RequestOptions) -> Result<Object> {
        check_path(path)?;
        self.folder(path, options)
    }

    /// As [`Self::object`], but `path` may be empty.
    fn folder(&self, path: &str, options: RequestOptions) -> Result<Object> {
        if !path.is_empty() {
            check_path(path)?;
        }
        let connect = || {
            (self.connect)(self.connector.clone()).map_err(|error| {
                Error::failed(ErrorKind::Invalid, "open", &self.location, http::redacted(&error))
            })
        };
        let client = self.client.get(connect).clone()?;
        let url = self.url(path);
        let key = Path::parse(format!("{}{path}", self.prefix))
            .map_err(|error| Error::invalid(format!("{url}: {error}")))?;
        Ok(Object { client, cloud: self.cloud, key, path: path.into(), url, options })
    }

    fn relative(&self, key: &Path) -> Option<String> {
        key.as_ref().strip_prefix(&self.prefix).map(String::from)
    }

    fn listed(&self, object: &ObjectMeta) -> Option<Listed> {
        let path = self.relative(&object.location)?;
        Some(Listed { path, size: object.size, modified: object.last_modified.into() })
    }
}

#[async_trait]
impl Store for Remote {
    fn location(&self) -> &str {
        &self.location
    }

    async fn read_opts(
        &self,
        path: &str,
        range: Range<u64>,
        options: RequestOptions,
    ) -> Result<Bytes> {
        let range = range.start..range.end.min(i64::MAX as u64);
        if range.is_empty() {
            return self.size_opts(path, options).await.map(|_| Bytes::new());
        }
        let object = self.object(path, options)?;
        object.check("read", object.read(range).await)
    }

    async fn size_opts(&self, path: &str, options: RequestOptions) -> Result<u64> {
        let object = self.object(path, options)?;
        Ok(object.check("open", object.head().await)?.meta.size)
    }

    async fn write_opts(
        &self,
        path: &str,
        _: u64,
        options: RequestOptions,
    ) -> Result<Box<dyn Writer>> {
        Ok(Box::new(Upload::new(self.object(path, options)?)))
    }

    async fn create_opts(&self, path: &str, data: Bytes, options: RequestOptions) -> Result<()> {
        let object = self.object(path, options)?;
        let put = object.client.put_opts(&object.key, data.into(), PutMode::Create.into()).await;
        object.check("create", put).map(drop)
    }

    /// A file in a bucket is durable once it is visible.
    async fn sync_opts(&self, _: &str, _: RequestOptions) -> Result<()> {
        Ok(())
    }

    async fn list_opts(&self, folder: &str, options: RequestOptions) -> Result<Vec<Listed>> {
        let within = self.folder(folder, options)?;
        let attempt = within.options.attempt();
        let objects =
            within.client.list(Some(&within.key)).inspect_ok(|_| attempt.report_progress());
        let objects: Vec<_> = within.check("list", objects.try_collect().await)?;
        let mut files: Vec<_> = objects.iter().filter_map(|object| self.listed(object)).collect();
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

    async fn children_opts(&self, folder: &str, options: RequestOptions) -> Result<Children> {
        let within = self.folder(folder, options)?;
        let prefix = Some(format!("{}/", within.key)).filter(|prefix| prefix != "/");
        let (mut files, mut folders) = Children::default();
        let mut next = PaginatedListOptions { delimiter: Some("/".into()), ..Default::default() };
        loop {
            let page = within.client.list_paginated(prefix.as_deref(), next.clone()).await;
            let page = within.check("list", page)?;
            within.options.attempt().report_progress();
            let listed = page.result.objects.iter().filter_map(|object| self.listed(object));
            files.extend(listed.filter(|file| file.path != folder));
            folders.extend(page.result.common_prefixes.iter().filter_map(|key| self.relative(key)));
            next.page_token = page.page_token.filter(|token| !token.is_empty());
            if next.page_token.is_none() {
                return Ok((files, folders));
            }
        }
    }

    async fn delete_opts(&self, path: &str, options: RequestOptions) -> Result<()> {
        let object = self.object(path, options)?;
        let deleted = object.check("delete", object.client.delete(&object.key).await).optional()?;
        if deleted.is_some() && self.connector.has_folders() {
            // The server refuses to delete a folder that still holds something.
            for (slash, _) in path.rmatch_indices('/') {
                let folder = self.object(&path[..slash], object.options.clone())?;
                if folder.client.delete(&folder.key).await.is_err() {
                    break;
                }
            }
        }
        Ok(())
    }
}
