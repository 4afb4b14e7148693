//! A folder on any mounted filesystem.
//!
//! Files are never mapped into memory: on a sick mount a page fault is a hang or a SIGBUS.

mod cached;
mod direct;
pub(crate) mod features;
pub(crate) mod filesystem;
mod lock;
mod open;
mod root;
mod threads;
#[cfg(target_os = "linux")]
mod uring;
mod writer;

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use async_trait::async_trait;
use bytes::Bytes;

pub use self::lock::Lock;
pub(crate) use self::threads::blocking;
use self::{
    direct::{Direct, Transfer, refused},
    root::Root,
    threads::Threads,
    writer::{Draft, LocalWriter},
};
use crate::{
    ALIGN, Error, Listed, Pool, Result, Store, Writer, check_path, guard::Attempt,
    runtime::PerProcess,
};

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
    root: Arc<Root>,
    engine: Engine,
    threads: PerProcess<&'static Threads>,
}

impl Local {
    /// The store in `folder`. A later change of the working directory does not move it.
    pub fn new(folder: &str, engine: Engine) -> Result<Self> {
        let root = std::path::absolute(folder)
            .map_err(|error| Error::invalid(format!("{folder:?} is not a location: {error}")))?;
        let root = Root::new(root).into();
        Ok(Self { location: folder.into(), root, engine, threads: PerProcess::new() })
    }

    fn threads(&self) -> &'static Threads {
        self.threads.get(|| Threads::under(&self.root))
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
        self.threads()
            .run(|| call(full))
            .await
            .map_err(|error| Error::io(verb, self.url(path), &error))
    }

    /// The files in a folder, and either those below it or the folders in it.
    async fn entries(&self, folder: &str, below: bool) -> Result<(Vec<Listed>, Vec<String>)> {
        let (full, prefix) = match folder {
            "" => (self.root.to_path_buf(), String::new()),
            _ => (self.resolve(folder)?, format!("{folder}/")),
        };
        let (location, url) = (self.location.clone(), self.url(folder));
        let list = move || {
            let (mut files, mut folders) = (Vec::new(), Vec::new());
            if let Err(error) = walk(&full, &prefix, &mut files, (!below).then_some(&mut folders)) {
                let file = Path::new(&location).ancestors().find(|place| place.is_file());
                let Some(file) = file.map(Path::display) else { return Err(error) };
                return Err(io::Error::new(
                    error.kind(),
                    format!("{file} is a file, not a folder"),
                ));
            }
            files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
            Ok((files, folders))
        };
        self.threads().run(list).await.map_err(|error| Error::io("list", url, &error))
    }

    /// `None` if the read is better, or only, done through the page cache.
    async fn read_direct(&self, path: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let (engine, threads) = (self.engine, self.threads());
        // One call opens and reads. Were the opening an answer of its own, a mount that serves
        // names and no data would get a new thread and buffer for every repeat.
        let open = move |full: PathBuf| {
            let end = look_up(&full, |full| fs::metadata(full))?.len().min(range.end);
            let worth = end.saturating_sub(range.start) >= least_direct();
            let direct = worth.then(|| Direct::open(&full, false, engine, threads)).flatten();
            let Some(direct) = direct else { return Ok(None) };
            let start = range.start - range.start % ALIGN as u64;
            let wanted = (range.start - start) as usize..(end - start) as usize;
            let buffer = Pool::shared().take(wanted.end.next_multiple_of(ALIGN));
            let buffer = buffer.map_err(|e| io::Error::new(io::ErrorKind::OutOfMemory, e))?;
            Ok(Some((direct.start_here(start, Transfer::Read(buffer)), wanted)))
        };
        let Some((transfer, wanted)) = self.call("read", path, open).await? else {
            return Ok(None);
        };
        match transfer.await {
            Ok((Transfer::Read(buffer), read)) if read >= wanted.end => {
                // A pooled buffer is far larger than a small read, which may be held for long.
                Ok(Some(match wanted.len() {
                    ..DIRECT_BYTES => Bytes::copy_from_slice(&buffer[wanted]),
                    _ => buffer.freeze().slice(wanted),
                }))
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
        if len >= least_direct()
            && let Some(data) = self.read_direct(path, range.clone()).await?
        {
            return Ok(data);
        }
        if let Some(data) = cached::read_at_once(&self.resolve(path)?, range.start, len) {
            return Ok(data);
        }
        let threads = self.threads();
        self.call("read", path, move |full| cached::read(threads, full, range.start, len)).await
    }

    async fn size(&self, path: &str) -> Result<u64> {
        // Opening makes NFS ask the server, where `stat` may answer from its cache.
        self.call("open", path, |full| {
            Ok(look_up(&full, |full| File::open(full))?.metadata()?.len())
        })
        .await
    }

    async fn write(&self, path: &str, expected: u64) -> Result<Box<dyn Writer>> {
        let (root, engine, threads) = (Arc::clone(&self.root), self.engine, self.threads());
        let open = move |full| LocalWriter::open(threads, root, full, expected, engine);
        Ok(Box::new(self.call("write", path, open).await?))
    }

    async fn create(&self, path: &str, data: Bytes) -> Result<()> {
        let (root, threads) = (Arc::clone(&self.root), self.threads());
        self.call("create", path, move |full| {
            let (draft, file) = Draft::begin(threads, root, full)?;
            draft.create(file, &data)
        })
        .await
    }

    async fn sync(&self, path: &str) -> Result<()> {
        let root = Arc::clone(&self.root);
        self.call("sync", path, move |full| {
            File::open(&full)?.sync_all()?;
            root.sync_folders(&full)
        })
        .await
    }

    async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        Ok(self.entries(folder, true).await?.0)
    }

    async fn children(&self, folder: &str) -> Result<(Vec<Listed>, Vec<String>)> {
        self.entries(folder, false).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        let root = Arc::clone(&self.root);
        self.call("delete", path, move |full| {
            unless_missing(fs::remove_file(&full))?;
            // A bucket has no empty folders, so none is left here. The store's own folder and
            // those directly in it stay, since other writers make files there.
            let depth = full.strip_prefix(&**root).map_or(0, |path| path.components().count());
            let mut folders = full.ancestors().skip(1).take(depth.saturating_sub(2));
            drop(folders.try_for_each(fs::remove_dir));
            Ok(())
        })
        .await
    }
}

/// A repeat goes past the page cache, where it would wait for the same page as the read before
/// it, or find the same wrong bytes.
fn least_direct() -> u64 {
    if Attempt::is_repeat() { 1 } else { DIRECT_BYTES as u64 }
}

/// NFS remembers that a name was absent until it sees its folder change, and opening the folder
/// makes it look.
fn look_up<T>(file: &Path, ask: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
    match ask(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && Attempt::is_repeat() => {
            drop(file.parent().map(File::open));
            ask(file)
        }
        result => result,
    }
}

/// Asks something of a path outside any store, such as whether it is a folder. Unlike a plain
/// call, this one has a deadline of `seconds`, is retried, and yields to Ctrl-C.
pub fn inspect<T: Send + 'static>(
    path: &str,
    seconds: Option<f64>,
    ask: fn(&Path) -> io::Result<T>,
) -> Result<T> {
    let threads = Threads::under(&std::path::absolute(path).unwrap_or_default());
    let start = || {
        let owned = PathBuf::from(path);
        async move { threads.run(move || ask(&owned)).await.map_err(|e| Error::io("open", path, &e)) }
    };
    crate::block_on(crate::guard::alone(path, seconds, start))
}

/// With `folders`, it names the folders there and does not enter them.
fn walk(
    folder: &Path,
    prefix: &str,
    files: &mut Vec<Listed>,
    mut folders: Option<&mut Vec<String>>,
) -> io::Result<()> {
    let mut unfound = HashMap::new();
    for entry in unless_missing(fs::read_dir(folder))?.into_iter().flatten() {
        let entry = entry?;
        if Attempt::is_abandoned() {
            return Err(threads::abandoned());
        }
        Attempt::beat();
        // NFS keeps a deleted file under such a name while it is open, and refuses to delete that.
        if is_deleted_on_nfs(&entry.file_name().to_string_lossy()) {
            continue;
        }
        let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if let Some(folders) = &mut folders
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
        {
            folders.push(path);
            continue;
        }
        // Links are followed, and a loop of them ends in the system's own error.
        match unless_missing(fs::metadata(entry.path()))? {
            Some(info) if info.is_dir() => match &mut folders {
                Some(folders) => folders.push(path),
                None => walk(&entry.path(), &format!("{path}/"), files, None)?,
            },
            Some(info) => files.push(Listed { path, size: info.len(), modified: info.modified()? }),
            None => drop(unfound.insert(entry.file_name(), path)),
        }
    }
    // A broken link is still there, unlike a file that was deleted meanwhile. So is a new file
    // whose absence the mount still remembers.
    if !unfound.is_empty() {
        for entry in unless_missing(fs::read_dir(folder))?.into_iter().flatten() {
            let path = unfound.remove(&entry?.file_name());
            files.extend(path.map(|path| Listed { path, size: 0, modified: SystemTime::now() }));
        }
    }
    Ok(())
}

fn is_deleted_on_nfs(name: &str) -> bool {
    name.strip_prefix(".nfs").is_some_and(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
