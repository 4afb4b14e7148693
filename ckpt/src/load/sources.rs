//! The stores that hold one checkpoint, each standing in for what those before it have lost.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;
use shardmill_store::{ErrorKind, Result, Store, twice};

pub(crate) struct Sources {
    first: Arc<dyn Store>,
    spares: Vec<Arc<dyn Store>>,
    /// The files of the first store for which a spare has had to stand in.
    replaced: Mutex<HashSet<String>>,
}

impl Sources {
    pub(crate) fn new(first: Arc<dyn Store>, spares: Vec<Arc<dyn Store>>) -> Self {
        Self { first, spares, replaced: Mutex::default() }
    }

    pub(crate) fn has_spares(&self) -> bool {
        !self.spares.is_empty()
    }

    pub(crate) fn is_replaced(&self, path: &str) -> bool {
        self.replaced.lock().contains(path)
    }

    /// What `read`, which checks what it reads of `path`, gives for the first store in which it
    /// succeeds. The failure is damage only if it is in every store.
    pub(crate) async fn read<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        path: &str,
        read: impl Fn(&'a dyn Store) -> F,
    ) -> Result<T> {
        let of_the_store =
            |kind| matches!(kind, ErrorKind::Damaged | ErrorKind::Unavailable | ErrorKind::Refused);
        let mut failure = match twice(|| read(&*self.first)).await {
            Err(error) if of_the_store(error.kind()) => error,
            result => return result,
        };
        for spare in &self.spares {
            match twice(|| read(&**spare)).await {
                Ok(value) => {
                    if self.replaced.lock().insert(path.into()) {
                        let (from, to) = (spare.location(), self.first.location());
                        log::warn!(
                            "read from {from} instead: {failure} (`shardmill copy {from} {to}`)"
                        );
                    }
                    return Ok(value);
                }
                Err(error) if !of_the_store(error.kind()) => return Err(error),
                Err(error) if error.kind() != ErrorKind::Damaged => {
                    failure = error.context(format!("{failure}; and its mirror fails"));
                }
                Err(_) => {}
            }
        }
        Err(failure)
    }
}
