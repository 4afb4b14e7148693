//! Caps on bytes a second, and sizes as people write them.

use std::{ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, timeout_at},
};

use crate::{ALIGN, Error, Listed, Result, Store, StoreStats, Writer, guard::Attempt};

/// Idle time earns at most this much traffic, and a write is cut into pieces about this long.
const BURST: Duration = Duration::from_millis(100);
const MIN_PIECE: usize = 16 * ALIGN;

/// Reads a size or a rate, such as `4096`, `100MB`, `1.5 GiB` or `80MB/s`, as a number of bytes.
pub fn parse_bytes(text: &str) -> Result<u64> {
    let size = text.trim().trim_end_matches("/s");
    // The library would read a small b, which stands for bits in a rate, as bytes.
    let bits = size.ends_with('b') && size.contains(char::is_uppercase);
    let parsed = size.parse::<bytesize::ByteSize>().ok().filter(|_| !bits);
    parsed.map(|size| size.as_u64()).ok_or_else(|| {
        Error::invalid(format!("{text:?} is not a number of bytes; write it like 100MB or 2GiB"))
    })
}

/// A cap on bytes a second, shared by its clones and by all the stores that it is put on.
#[derive(Clone)]
pub struct RateLimit(Arc<Bucket>);

struct Bucket {
    rate: watch::Sender<Option<u64>>,
    /// The time up to which the rate has been used. Callers queue for it.
    used_until: Mutex<Option<Instant>>,
}

impl RateLimit {
    /// A cap of `bytes_a_second`, or for now none.
    pub fn new(bytes_a_second: Option<u64>) -> Self {
        Self(Arc::new(Bucket { rate: watch::Sender::new(bytes_a_second), used_until: None.into() }))
    }

    /// Changes or lifts the cap, also for those who are waiting.
    pub fn set(&self, bytes_a_second: Option<u64>) {
        self.0.rate.send_replace(bytes_a_second);
    }

    /// The cap.
    pub fn get(&self) -> Option<u64> {
        *self.0.rate.borrow()
    }

    /// Waits for the time that `bytes` take at the cap.
    pub async fn take(&self, bytes: u64) {
        if self.get().is_none() {
            return;
        }
        let (mut changes, mut owed) = (self.0.rate.subscribe(), bytes as f64);
        let mut used_until = self.0.used_until.lock().await;
        let now = Instant::now();
        let mut from = used_until.map_or(now, |at| at.max(now.checked_sub(BURST).unwrap_or(now)));
        loop {
            let Some(rate) = *changes.borrow_and_update() else { return };
            let rate = rate.max(1) as f64;
            let paid = from + Duration::from_secs_f64((owed / rate).clamp(0.0, 1e9));
            let wake = paid.min(Instant::now() + BURST);
            if wake > Instant::now() {
                let _ = timeout_at(wake, changes.changed()).await;
            }
            // Waiting here is not the store's silence.
            Attempt::beat();
            let now = Instant::now();
            if now >= paid {
                *used_until = Some(paid);
                return;
            }
            (owed, from) = (owed - (now - from).as_secs_f64() * rate, now);
        }
    }

    /// A handle on `store` whose writes count against this cap.
    pub fn writes(&self, store: &Arc<dyn Store>) -> Arc<dyn Store> {
        Arc::new(Limited { inner: Arc::clone(store), reads: Self::new(None), writes: self.clone() })
    }

    /// A handle on `store` whose reads count against this cap.
    pub fn reads(&self, store: &Arc<dyn Store>) -> Arc<dyn Store> {
        Arc::new(Limited { inner: Arc::clone(store), reads: self.clone(), writes: Self::new(None) })
    }
}

struct Limited {
    inner: Arc<dyn Store>,
    reads: RateLimit,
    writes: RateLimit,
}

#[async_trait]
impl Store for Limited {
    fn location(&self) -> &str {
        self.inner.location()
    }

    async fn read(&self, path: &str, range: Range<u64>) -> Result<Bytes> {
        // Only the answer tells how much of the range there is.
        let data = self.inner.read(path, range).await?;
        self.reads.take(data.len() as u64).await;
        Ok(data)
    }

    async fn size(&self, path: &str) -> Result<u64> {
        self.inner.size(path).await
    }

    async fn write(&self, path: &str, expected: u64) -> Result<Box<dyn Writer>> {
        let inner = self.inner.write(path, expected).await?;
        Ok(Box::new(Paced { inner, limit: self.writes.clone() }))
    }

    async fn create(&self, path: &str, data: Bytes) -> Result<()> {
        self.writes.take(data.len() as u64).await;
        self.inner.create(path, data).await
    }

    async fn sync(&self, path: &str) -> Result<()> {
        self.inner.sync(path).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        self.inner.list(folder).await
    }

    async fn children(&self, folder: &str) -> Result<(Vec<Listed>, Vec<String>)> {
        self.inner.children(folder).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.inner.delete(path).await
    }

    fn stats(&self) -> StoreStats {
        self.inner.stats()
    }
}

struct Paced {
    inner: Box<dyn Writer>,
    limit: RateLimit,
}

#[async_trait]
impl Writer for Paced {
    async fn append(&mut self, mut data: Bytes) -> Result<()> {
        while !data.is_empty() {
            let burst = |rate| (rate as f64 * BURST.as_secs_f64()) as usize / ALIGN * ALIGN;
            let most = self.limit.get().map_or(usize::MAX, burst).max(MIN_PIECE);
            let piece = data.split_to(data.len().min(most));
            self.limit.take(piece.len() as u64).await;
            self.inner.append(piece).await?;
        }
        Ok(())
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        self.inner.finish().await
    }
}
