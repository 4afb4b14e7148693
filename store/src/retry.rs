//! The one place where a failed operation is tried again.

use std::{ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::{Instant, sleep};

use crate::{Error, ErrorKind, Listed, Result, Store, Writer};

const ATTEMPTS: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// Attempts that themselves take long end here, however few there were.
const PATIENCE: Duration = Duration::from_secs(120);

/// Runs `operation` until it stops failing as [`ErrorKind::Unavailable`], with jittered backoff.
pub(crate) async fn retry<T, F>(mut operation: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let start = Instant::now();
    let mut attempts = 0;
    loop {
        attempts += 1;
        let error = match operation().await {
            Err(error) if error.kind() == ErrorKind::Unavailable => error,
            result => return result,
        };
        if attempts == ATTEMPTS || start.elapsed() > PATIENCE {
            let spent = start.elapsed().as_secs_f64();
            let message = format!("{error} ({attempts} attempts in {spent:.1} s)");
            return Err(Error::new(error.kind(), message));
        }
        sleep((FIRST_PAUSE * (1 << (attempts - 1))).mul_f64(0.5 + fastrand::f64())).await;
    }
}

/// Runs `read` again if it finds damage, since one bad transfer proves nothing about the file.
pub async fn twice<T, F: Future<Output = Result<T>>>(read: impl Fn() -> F) -> Result<T> {
    match read().await {
        Err(error) if error.kind() == ErrorKind::Damaged => read().await,
        result => result,
    }
}

/// A store whose passing failures are retried. A write that fails halfway is not: after a failed
/// sync only a new file can be trusted, and its data is the caller's.
pub struct Retrying(Arc<dyn Store>);

impl Retrying {
    /// Wraps `store`.
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self(store)
    }
}

#[async_trait]
impl Store for Retrying {
    fn location(&self) -> &str {
        self.0.location()
    }

    async fn read(&self, path: &str, range: Range<u64>) -> Result<Bytes> {
        retry(|| self.0.read(path, range.clone())).await
    }

    async fn size(&self, path: &str) -> Result<u64> {
        retry(|| self.0.size(path)).await
    }

    async fn write(&self, path: &str, expected: u64) -> Result<Box<dyn Writer>> {
        retry(|| self.0.write(path, expected)).await
    }

    async fn create(&self, path: &str, data: Bytes) -> Result<()> {
        let mut attempts = 0;
        let result = retry(|| {
            attempts += 1;
            self.0.create(path, data.clone())
        })
        .await;
        let taken = matches!(&result, Err(error) if error.kind() == ErrorKind::Exists);
        if taken && attempts > 1 && self.read(path, 0..data.len() as u64 + 1).await? == data {
            // An earlier attempt took effect but reported failure, perhaps of its sync. The name
            // is ours, so writing the same bytes over it is safe, and makes them durable.
            return crate::put(self, path, data).await.map(drop);
        }
        result
    }

    async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        retry(|| self.0.list(folder)).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        retry(|| self.0.delete(path)).await
    }
}
