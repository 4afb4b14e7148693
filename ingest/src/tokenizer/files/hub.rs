//! A tokenizer's files from the Hugging Face Hub, each checked against its hash.
//!
//! hf-hub stores the body of any answer to a GET as the file, an error page included. Its cache
//! names a file's blob by the hash that the Hub announced, so every read is checked against that
//! name, and a blob that fails is deleted.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use bytes::Bytes;
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel, repository::RepoTreeEntry};
use shardmill_store::{DEFAULT_TIMEOUT, Error, ErrorKind, Result, block_on};
use tokio::sync::oneshot;

use super::{Found, MAIN_FILES, MERGES, OPTIONAL, TEMPLATES, VOCAB, as_text, template_name};

/// Splits `MODEL` or `MODEL@REVISION`, where a revision is a branch, a tag or a commit.
fn split_revision(name: &str) -> (&str, &str) {
    name.split_once('@').unwrap_or((name, "main"))
}

pub(super) fn is_name(name: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let word = |part: &str| part.starts_with(char::is_alphanumeric) && part.chars().all(plain);
    let (model, revision) = split_revision(name);
    let is_plain = model.split('/').chain(revision.split('/')).all(word);
    is_plain && model.matches('/').count() < 2
}

/// hf-hub has no timeouts, and its cache may be on a mount that hangs. So it runs on a thread that
/// can be abandoned.
pub(super) fn fetch(name: &str, timeout: Option<f64>) -> Result<Found> {
    let (send, fetched) = oneshot::channel();
    let name = name.to_owned();
    thread::spawn(move || send.send(fetch_with_any_cache(&name)));
    let limit = timeout.and_then(|it| Duration::try_from_secs_f64(it).ok());
    let limit = limit.unwrap_or(DEFAULT_TIMEOUT);
    block_on(async {
        let cause = match tokio::time::timeout(limit, fetched).await {
            Ok(Ok(files)) => return files,
            Ok(Err(_)) => "its client failed".into(),
            Err(_) => format!("it did not arrive in {:.1} s", limit.as_secs_f64()),
        };
        Err(Error::new(ErrorKind::Unavailable, format!("cannot fetch it from the Hub: {cause}"))
            .with_hint("set HF_HUB_OFFLINE=1 to use the Hub's cache, or give a folder")
            .with_hint("if it is only slow, raise {storage_timeout}"))
    })
}

/// hf-hub writes to its cache even for a file that is there. If it cannot, it gets a temporary
/// cache that links to the first one's blobs.
fn fetch_with_any_cache(name: &str) -> Result<Found> {
    let cache = hf_hub::resolve_cache_dir();
    match fetch_through(&cache, name) {
        Err(error) if error.kind() == ErrorKind::Refused => {
            let blobs = format!("models--{}/blobs", split_revision(name).0.replace('/', "--"));
            let borrow = || -> io::Result<_> {
                let own = tempfile::tempdir()?;
                fs::create_dir_all(own.path().join(&blobs))?;
                let known = fs::read_dir(std::path::absolute(cache.join(&blobs))?);
                for blob in known.into_iter().flatten().flatten() {
                    // A download that was cut short would be written to through its link.
                    if blob.path().extension().is_none() {
                        let link = own.path().join(&blobs).join(blob.file_name());
                        std::os::unix::fs::symlink(blob.path(), link)?;
                    }
                }
                Ok(own)
            };
            fetch_through(borrow().map_err(|_| error)?.path(), name)
        }
        fetched => fetched,
    }
}

fn fetch_through(cache: &Path, name: &str) -> Result<Found> {
    let offline = std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
    let (name, revision) = split_revision(name);
    let (owner, model) = hf_hub::split_id(name);
    let client = HFClient::builder().cache_dir(cache).build_sync().map_err(failed)?;
    let hub = &Hub { model: client.model(owner, model), revision: revision.into(), offline };
    let (file, path) = hub.download_main().map_err(failed)?;
    let main = (file.into(), hub.read(file, &path)?);
    let mut others = BTreeMap::new();
    let snapshot = path.parent().unwrap_or(&path);
    // One at a time. hf-hub rewrites a branch's file in the cache at each download, and a download
    // that reads it meanwhile leaves it empty.
    let merges = (file == VOCAB).then_some(MERGES);
    for file in OPTIONAL.into_iter().chain(merges).map(String::from).chain(hub.templates(snapshot))
    {
        others.extend(hub.optional(&file, snapshot)?.map(|data| (file, data)));
    }
    Ok(Found { main, others })
}

struct Hub {
    model: HFRepositorySync<RepoTypeModel>,
    revision: String,
    offline: bool,
}

impl Hub {
    /// Gives the file's link in the cache. What it leads to is not checked yet.
    fn download(&self, file: &str) -> Result<PathBuf, HFError> {
        let download = self.model.download_file().filename(file).revision(&self.revision);
        download.local_files_only(self.offline).send()
    }

    /// The first of the files that can hold a vocabulary, and its link.
    fn download_main(&self) -> Result<(&'static str, PathBuf), HFError> {
        let [first, others @ ..] = MAIN_FILES;
        let mut found = self.download(first).map(|link| (first, link));
        for file in others {
            if let Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) = found {
                found = self.download(file).map(|link| (file, link));
            }
        }
        found
    }

    fn optional(&self, file: &str, snapshot: &Path) -> Result<Option<Bytes>> {
        match self.download(file) {
            Ok(link) => as_text(&self.read(file, &link)?, file).map(Some),
            // A link without a blob is what a failed check leaves, so the model has that file.
            Err(HFError::LocalEntryNotFound { .. }) if snapshot.join(file).is_symlink() => {
                Err(self.mismatch(file))
            }
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(failed(error)),
        }
    }

    /// The paths of the named templates that the model may have.
    fn templates(&self, snapshot: &Path) -> Vec<String> {
        let list =
            || self.model.list_tree().revision(&self.revision).path_in_repo(TEMPLATES).send().ok();
        let path = |entry| match entry {
            RepoTreeEntry::File { path, .. } => Some(path),
            RepoTreeEntry::Directory { .. } => None,
        };
        let mut paths: Vec<String> = match (!self.offline).then(list).flatten() {
            Some(entries) => entries.into_iter().filter_map(path).collect(),
            // Without a listing, the one template that changes the tokens is asked for by name.
            None => {
                let cached = fs::read_dir(snapshot.join(TEMPLATES)).into_iter().flatten().flatten();
                let names = cached.filter_map(|file| file.file_name().into_string().ok());
                let names = names.chain(["tool_use.jinja".into()]);
                names.map(|name| format!("{TEMPLATES}/{name}")).collect()
            }
        };
        paths.retain(|path| template_name(path).is_some());
        paths.sort_unstable();
        paths.dedup();
        paths
    }

    /// A blob that fails its check may be an earlier run's, so it is fetched once more.
    fn read(&self, file: &str, link: &Path) -> Result<Bytes> {
        let mut data = self.checked(file, link)?;
        if data.is_none() && !self.offline {
            let download = self.model.download_file().filename(file).revision(&self.revision);
            data = self.checked(file, &download.force_download(true).send().map_err(failed)?)?;
        }
        data.ok_or_else(|| self.mismatch(file))
    }

    /// The bytes behind a link of the cache, or `None` once a wrong blob has been deleted.
    fn checked(&self, file: &str, link: &Path) -> Result<Option<Bytes>> {
        let data = match fs::read(link) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            data => Bytes::from(data.map_err(|error| Error::io("read", link.display(), &error))?),
        };
        let blob = fs::read_link(link).ok().map(|target| link.with_file_name(target));
        let name = blob.as_ref().and_then(|blob| blob.file_name()?.to_str());
        let is_right = match name.and_then(|name| has_hash(&data, name)) {
            Some(is_right) => is_right,
            None if self.offline => true,
            // A mirror's ETag need not be a hash. This call does look at the answer's status.
            None => {
                let download = self.model.download_file_to_bytes().filename(file);
                download.revision(&self.revision).send().is_ok_and(|fetched| fetched == data)
            }
        };
        if !is_right && let Some(blob) = blob {
            // A blob that cannot be deleted fails its check again.
            drop(fs::remove_file(blob));
        }
        Ok(is_right.then_some(data))
    }

    fn mismatch(&self, file: &str) -> Error {
        let message = match self.offline {
            true => format!(
                "the Hub's cache has a copy of its {file} that does not match its hash; unset \
                 HF_HUB_OFFLINE to fetch it again"
            ),
            false => format!(
                "what the Hub sent as its {file} does not match that file's hash, and may be an \
                 error page; try again, check HF_TOKEN and any proxy, or give a folder"
            ),
        };
        Error::new(ErrorKind::Unavailable, message)
    }
}

/// Whether `data` has this ETag, or `None` if the ETag is no hash. The Hub gives the id of a git
/// blob, or the SHA-256 of a large file. Some mirrors give a plain SHA-1.
fn has_hash(data: &[u8], etag: &str) -> Option<bool> {
    let is = |digest: &[u8]| {
        let hex: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        hex.eq_ignore_ascii_case(etag)
    };
    let sha1 = |header: &str| {
        use sha1::Digest;
        is(&sha1::Sha1::new().chain_update(header).chain_update(data).finalize())
    };
    match etag.len() {
        _ if !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) => None,
        40 => Some(sha1(&format!("blob {}\0", data.len())) || sha1("")),
        64 => Some(is(&<sha2::Sha256 as sha2::Digest>::digest(data))),
        _ => None,
    }
}

fn failed(error: HFError) -> Error {
    let unknown = |what: &str| {
        let message = format!("it is not a file or folder, and {what}");
        Error::new(ErrorKind::NotFound, message)
    };
    match error {
        HFError::RepoNotFound { .. }
        | HFError::RevisionNotFound { .. }
        | HFError::EntryNotFound { .. }
        | HFError::AuthRequired { .. }
        | HFError::Forbidden { .. } => unknown(
            "the Hugging Face Hub shows no model of that name with a tokenizer; check the \
             name and any revision, or set HF_TOKEN if the model is gated",
        ),
        HFError::LocalEntryNotFound { .. } => {
            unknown("HF_HUB_OFFLINE is set and the Hub's cache does not hold it")
        }
        HFError::Io(error) => {
            Error::new(ErrorKind::Refused, format!("cannot write to the Hub's cache: {error}"))
        }
        error => Error::new(
            ErrorKind::Unavailable,
            format!("cannot fetch it from the Hub ({error}); try again, or give a tokenizer.json"),
        ),
    }
}
