//! Handles that use a store on other terms: with a priority, or with another timeout.
//!
//! The terms travel with the task, so they reach the guard through any wrapper in between.

use std::{ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;

use crate::{Error, Listed, Result, Store, StoreStats, Writer};

/// Whose bytes go first when a process's stores share a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Priority {
    /// Training waits for these reads. While they are slow, background traffic is held back.
    Urgent,
    /// Neither holds back nor is held back.
    #[default]
    Normal,
    /// Takes what urgent reads leave, and never less than a trickle.
    Background,
}

impl Priority {
    /// Runs `work`, whose calls to any store have this priority.
    pub async fn apply<T>(self, work: impl Future<Output = T>) -> T {
        Terms { priority: Some(self), ..Terms::default() }.apply(work).await
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Terms {
    pub priority: Option<Priority>,
    pub timeout: Option<Duration>,
    /// A writer holds on to its data, so that it can begin again in a new file.
    pub keep: bool,
    /// A writer's owner can begin again, so a write that hangs fails long before its deadline.
    pub impatient: bool,
    /// An earlier read of these bytes came back wrong.
    pub reread: bool,
}

tokio::task_local! {
    static TERMS: Terms;
}

impl Terms {
    pub fn current() -> Self {
        TERMS.try_with(|terms| *terms).unwrap_or_default()
    }

    /// Runs `work` on these terms, except where an outer handle has set its own.
    pub async fn apply<T>(self, work: impl Future<Output = T>) -> T {
        let outer = Self::current();
        let terms = Self {
            priority: outer.priority.or(self.priority),
            timeout: outer.timeout.or(self.timeout),
            keep: outer.keep || self.keep,
            impatient: outer.impatient || self.impatient,
            reread: outer.reread || self.reread,
        };
        TERMS.scope(terms, work).await
    }
}

/// A handle on `store` whose traffic has `priority`. It shares the store's statistics.
pub fn with_priority(store: &Arc<dyn Store>, priority: Priority) -> Arc<dyn Store> {
    let terms = Terms { priority: Some(priority), ..Terms::default() };
    Arc::new(Handle { inner: Arc::clone(store), terms })
}

/// A handle on `store` whose calls fail after `seconds` without progress. `None` changes nothing.
pub fn with_timeout(store: &Arc<dyn Store>, seconds: Option<f64>) -> Result<Arc<dyn Store>> {
    let Some(seconds) = seconds else { return Ok(Arc::clone(store)) };
    let terms = Terms { timeout: Some(timeout(seconds)?), ..Terms::default() };
    Ok(Arc::new(Handle { inner: Arc::clone(store), terms }))
}

pub(super) fn timeout(seconds: f64) -> Result<Duration> {
    if !(0.001..=1e9).contains(&seconds) {
        return Err(Error::invalid("storage_timeout must be from 0.001 to 1e9 seconds"));
    }
    Ok(Duration::from_secs_f64(seconds))
}

struct Handle {
    inner: Arc<dyn Store>,
    terms: Terms,
}

#[async_trait]
impl Store for Handle {
    fn location(&self) -> &str {
        self.inner.location()
    }

    async fn read(&self, path: &str, range: Range<u64>) -> Result<Bytes> {
        self.terms.apply(self.inner.read(path, range)).await
    }

    async fn size(&self, path: &str) -> Result<u64> {
        self.terms.apply(self.inner.size(path)).await
    }

    async fn write(&self, path: &str, expected: u64) -> Result<Box<dyn Writer>> {
        self.terms.apply(self.inner.write(path, expected)).await
    }

    async fn create(&self, path: &str, data: Bytes) -> Result<()> {
        self.terms.apply(self.inner.create(path, data)).await
    }

    async fn sync(&self, path: &str) -> Result<()> {
        self.terms.apply(self.inner.sync(path)).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        self.terms.apply(self.inner.list(folder)).await
    }

    async fn children(&self, folder: &str) -> Result<(Vec<Listed>, Vec<String>)> {
        self.terms.apply(self.inner.children(folder)).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.terms.apply(self.inner.delete(path)).await
    }

    fn stats(&self) -> StoreStats {
        self.inner.stats()
    }
}
