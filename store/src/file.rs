//! Whole files with a known size and hash.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Deserializer, Serialize, de};
use tokio::{sync::mpsc, task::JoinHandle};

use crate::{
    Error, ErrorKind, Hash, Hasher, Result, Store, Writer, compute, guard::Terms,
    reread::until_found, spawn,
};

/// Pieces by which hashing may trail writing, so that busy compute threads never idle the disk.
const HASH_LAG: usize = 32;
/// Less than this is hashed sooner than it is handed to another thread.
const HASH_AT_ONCE: usize = 1 << 20;
const VERIFY_BLOCK: u64 = 8 << 20;
const VERIFY_AHEAD: usize = 4;
/// Keeps every offset in a file far from overflow.
const MAX_FILE_BYTES: u64 = 1 << 60;

/// A stored file, as a commit lists it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRef {
    /// Relative to the store.
    #[serde(deserialize_with = "inside")]
    pub path: String,
    /// In bytes.
    #[serde(deserialize_with = "possible")]
    pub size: u64,
    /// Of the whole file.
    pub hash: Hash,
}

fn inside<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let path = String::deserialize(deserializer)?;
    check_path(&path).map(|()| path).map_err(de::Error::custom)
}

fn possible<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    match u64::deserialize(deserializer)? {
        size @ ..=MAX_FILE_BYTES => Ok(size),
        size => Err(de::Error::custom(format!("no file has {size} bytes"))),
    }
}

/// Refuses a path that could lead out of its store. Every backend calls this on every path.
pub fn check_path(path: &str) -> Result<()> {
    if path.split('/').any(|part| matches!(part, "" | "." | "..") || part.contains('\0')) {
        return Err(Error::invalid(format!("{path:?} is not a path inside the store")));
    }
    Ok(())
}

/// Writes a file and notes its size and hash.
pub struct FileWriter {
    writer: Box<dyn Writer>,
    path: String,
    size: u64,
    unhashed: mpsc::Sender<Bytes>,
    hash: JoinHandle<Hash>,
}

impl FileWriter {
    /// Starts the file, as [`Store::write`] does.
    pub async fn open(store: &dyn Store, path: &str, expected: u64) -> Result<Self> {
        let writer = store.write(path, expected).await?;
        let (unhashed, mut pieces) = mpsc::channel::<Bytes>(HASH_LAG);
        let hash = spawn(async move {
            let mut hasher = Hasher::default();
            while let Some(data) = pieces.recv().await {
                let update = move || {
                    hasher.update(&data);
                    hasher
                };
                hasher = compute(update).await;
            }
            hasher.finish()
        });
        Ok(Self { writer, path: path.into(), size: 0, unhashed, hash })
    }

    /// [`Self::open`], for a writer that holds on to all its data until it has finished. If the
    /// file fails halfway or at its sync, a [`Retrying`](crate::Retrying) store then begins a new one.
    async fn open_kept(store: &dyn Store, path: &str, expected: u64) -> Result<Self> {
        kept(Self::open(store, path, expected)).await
    }

    /// [`Self::open`], for a caller that can write the file again. A write that hangs then fails as
    /// [`ErrorKind::Unavailable`] long before its deadline, since a new file may well get through.
    #[doc(hidden)]
    pub async fn open_impatient(store: &dyn Store, path: &str, expected: u64) -> Result<Self> {
        Terms { impatient: true, ..Terms::default() }.apply(Self::open(store, path, expected)).await
    }

    /// The bytes appended so far.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Queues `data`, and hashes it while it is on its way.
    pub async fn append(&mut self, data: Bytes) -> Result<()> {
        self.size += data.len() as u64;
        // This fails only if the hashing task has died, which `finish` reports.
        drop(self.unhashed.send(data.clone()).await);
        self.writer.append(data).await
    }

    /// Makes the file visible and durable.
    pub async fn finish(self) -> Result<FileRef> {
        let (durable, file) = self.finishing();
        durable.await?;
        file.await
    }

    /// [`Self::finish`] in two halves: the work, and the file that it will give if it succeeds.
    /// That is known while the last bytes are still on their way.
    #[doc(hidden)]
    pub fn finishing(
        self,
    ) -> (impl Future<Output = Result<()>> + Send, impl Future<Output = Result<FileRef>> + Send)
    {
        let Self { writer, path, size, hash, .. } = self;
        let file = async move {
            let hash = hash.await.map_err(|error| Error::io("hash", &path, &error.into()))?;
            Ok(FileRef { path, size, hash })
        };
        (writer.finish(), file)
    }
}

async fn kept<T>(open: impl Future<Output = T>) -> T {
    Terms { keep: true, ..Terms::default() }.apply(open).await
}

/// Writes a whole file durably.
pub async fn put(store: &dyn Store, path: &str, data: Bytes) -> Result<FileRef> {
    if data.len() < HASH_AT_ONCE {
        let file = FileRef { path: path.into(), size: data.len() as u64, hash: Hash::of(&data) };
        let mut writer = kept(store.write(path, 0)).await?;
        writer.append(data).await?;
        return writer.finish().await.map(|()| file);
    }
    let mut writer = FileWriter::open_kept(store, path, 0).await?;
    writer.append(data).await?;
    writer.finish().await
}

/// Reads a range that a commit says is there, so a short file is damage, and so is one that
/// is still missing when asked for again.
pub async fn read_exact(store: &dyn Store, path: &str, offset: u64, len: u64) -> Result<Bytes> {
    let end = offset.saturating_add(len);
    match until_found(|| store.read(path, offset..end)).await {
        Ok(data) if data.len() as u64 == len => Ok(data),
        Ok(_) => Err(Error::damaged(store.url(path), format!("it ends before byte {end}"))),
        Err(error) => Err(missing_is_damage(store, path, error)),
    }
}

/// Reads a whole committed file and checks its hash.
pub async fn get(store: &dyn Store, file: &FileRef) -> Result<Bytes> {
    let data = read_exact(store, &file.path, 0, file.size).await?;
    check_hash(store, file, Hash::of(&data))?;
    Ok(data)
}

/// Checks a committed file's size and hash, in bounded memory.
pub async fn verify(store: &dyn Store, file: &FileRef) -> Result<()> {
    let path = &file.path;
    let size = until_found(|| store.size(path)).await;
    let size = size.map_err(|error| missing_is_damage(store, path, error))?;
    if size != file.size {
        let what = format!("it has {size} bytes, not {}", file.size);
        return Err(Error::damaged(store.url(path), what));
    }
    let mut blocks = stream::iter((0..size).step_by(VERIFY_BLOCK as usize))
        .map(|at| read_exact(store, path, at, VERIFY_BLOCK.min(size - at)))
        .buffered(VERIFY_AHEAD);
    let mut hasher = Hasher::default();
    while let Some(block) = blocks.try_next().await? {
        hasher.update(&block);
    }
    check_hash(store, file, hasher.finish())
}

fn check_hash(store: &dyn Store, file: &FileRef, found: Hash) -> Result<()> {
    if found != file.hash {
        return Err(Error::damaged(store.url(&file.path), "its hash is not the committed one"));
    }
    Ok(())
}

fn missing_is_damage(store: &dyn Store, path: &str, error: Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound => Error::damaged(store.url(path), "it is missing"),
        _ => error,
    }
}
