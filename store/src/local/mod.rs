//! A folder on any mounted filesystem.
//!
//! Files are never mapped into memory: on a sick mount a page fault is a hang or a SIGBUS.

mod cached;
mod direct;
mod threads;
#[cfg(target_os = "linux")]
mod uring;
mod writer;

use std::{
    fs::{self, File},
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;

pub(crate) use self::threads::blocking;
use self::{
    direct::{Direct, Transfer, refused},
    writer::{Draft, LocalWriter},
};
use crate::{ALIGN, Error, Listed, Pool, Result, Store, Writer, check_path};

/// Smaller transfers go through the page cache, which a node's ranks share.
const DIRECT_BYTES: usize = 1 << 20;

/// How large transfers reach the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// io_uring with `O_DIRECT`, falling back to the others where the system refuses.
    Auto,
    /// A thread pool with `O_DIRECT`.
    Threads,
    /// A thread pool and the page cache.
    Buffered,
}

/// A [`Store`] in a folder, which is made by the first write.
pub struct Local {
    location: String,
    root: Arc<Path>,
    engine: Engine,
}

impl Local {
    /// The store in `folder`. A later change of the working directory does not move it.
    pub fn new(folder: &str, engine: Engine) -> Result<Self> {
        let root = std::path::absolute(folder)
            .map_err(|error| Error::invalid(format!("{folder:?} is not a location: {error}")))?;
        Ok(Self { location: folder.into(), root: root.into(), engine })
    }

    fn resolve(&self, path: &str) -> Result<PathBuf> {
        check_path(path)?;
        Ok(self.root.join(path))
    }

    async fn call<T: Send + 'static>(
        &self,
        verb: &str,
        path: &str,
        call: impl FnOnce(PathBuf) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let full = self.resolve(path)?;
        blocking(|| call(full)).await.map_err(|error| Error::io(verb, self.url(path), &error))
    }

    /// `None` if the read is better, or only, done through the page cache.
    async fn read_direct(&self, path: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let engine = self.engine;
        let open = move |full: PathBuf| {
            let end = fs::metadata(&full)?.len().min(range.end);
            let large = end.saturating_sub(range.start) >= DIRECT_BYTES as u64;
            Ok(large.then(|| Direct::open(&full, false, engine)).flatten().zip(Some(end)))
        };
        let Some((direct, end)) = self.call("read", path, open).await? else { return Ok(None) };
        let start = range.start - range.start % ALIGN as u64;
        let wanted = (range.start - start) as usize..(end - start) as usize;
        let buffer = Pool::shared().take(wanted.end.next_multiple_of(ALIGN))?;
        match direct.start(start, Transfer::Read(buffer)).await {
            Ok((Transfer::Read(buffer), read)) if read >= wanted.end => {
                Ok(Some(buffer.freeze().slice(wanted)))
            }
            Err(error) if !refused(&error) => Err(Error::io("read", self.url(path), &error)),
            _ => Ok(None),
        }
    }
}

#[async_trait]
impl Store for Local {
    fn location(&self) -> &str {
        &self.location
    }

    async fn read(&self, path: &str, range: Range<u64>) -> Result<Bytes> {
        let len = range.end.saturating_sub(range.start);
        if len >= DIRECT_BYTES as u64
            && let Some(data) = self.read_direct(path, range.clone()).await?
        {
            return Ok(data);
        }
        if let Some(data) = cached::read_at_once(&self.resolve(path)?, range.start, len) {
            return Ok(data);
        }
        self.call("read", path, move |full| cached::read(full, range.start, len)).await
    }

    async fn size(&self, path: &str) -> Result<u64> {
        // Opening makes NFS ask the server, where `stat` may answer from its cache.
        self.call("open", path, |full| Ok(File::open(full)?.metadata()?.len())).await
    }

    async fn write(&self, path: &str, expected: u64) -> Result<Box<dyn Writer>> {
        let (root, engine) = (Arc::clone(&self.root), self.engine);
        let open = move |full| LocalWriter::open(root, full, expected, engine);
        Ok(Box::new(self.call("write", path, open).await?))
    }

    async fn create(&self, path: &str, data: Bytes) -> Result<()> {
        let root = Arc::clone(&self.root);
        self.call("create", path, move |full| {
            let (draft, file) = Draft::begin(root, full)?;
            draft.create(file, &data)
        })
        .await
    }

    async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let (full, prefix) = match folder {
            "" => (self.root.to_path_buf(), String::new()),
            _ => (self.resolve(folder)?, format!("{folder}/")),
        };
        let (location, url) = (self.location.clone(), self.url(folder));
        let list = move || {
            let mut files = Vec::new();
            if let Err(error) = walk(&full, &prefix, &mut files) {
                let file = Path::new(&location).ancestors().find(|place| place.is_file());
                let Some(file) = file.map(Path::display) else { return Err(error) };
                return Err(io::Error::new(
                    error.kind(),
                    format!("{file} is a file, not a folder"),
                ));
            }
            files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
            Ok(files)
        };
        blocking(list).await.map_err(|error| Error::io("list", url, &error))
    }

    async fn delete(&self, path: &str) -> Result<()> {
        let root = Arc::clone(&self.root);
        self.call("delete", path, move |full| {
            unless_missing(fs::remove_file(&full))?;
            // A bucket has no empty folders, so none is left here. The store's own folder and
            // those directly in it stay, since other writers make files there.
            let depth = full.strip_prefix(&root).map_or(0, |path| path.components().count());
            let mut folders = full.ancestors().skip(1).take(depth.saturating_sub(2));
            drop(folders.try_for_each(fs::remove_dir));
            Ok(())
        })
        .await
    }
}

fn walk(folder: &Path, prefix: &str, files: &mut Vec<Listed>) -> io::Result<()> {
    for entry in unless_missing(fs::read_dir(folder))?.into_iter().flatten() {
        let entry = entry?;
        let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
        // Links are followed, and a loop of them ends in the system's own error.
        match unless_missing(fs::metadata(entry.path()))? {
            Some(info) if info.is_dir() => walk(&entry.path(), &format!("{path}/"), files)?,
            Some(info) => files.push(Listed { path, size: info.len(), modified: info.modified()? }),
            // A broken link is still there, unlike a file that was deleted meanwhile.
            None => {
                if let Some(link) = unless_missing(entry.metadata())?.filter(|i| i.is_symlink()) {
                    files.push(Listed { path, size: 0, modified: link.modified()? });
                }
            }
        }
    }
    Ok(())
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
