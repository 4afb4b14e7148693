//! How ranks agree: one collective, used only on the calling thread.

use std::sync::{Arc, Barrier};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use shardmill_store::{Error, ErrorKind, Result};

use crate::catalog::unencodable;

/// The ranks that save or load together.
pub trait Group: Send + Sync {
    /// This rank, from 0.
    fn rank(&self) -> usize;
    /// The number of ranks.
    fn size(&self) -> usize;
    /// Every rank's `data`, in rank order.
    fn all_gather(&self, data: Vec<u8>) -> Result<Vec<Vec<u8>>>;
}

/// Several owners may share one group, as long as they take turns.
impl<G: Group + ?Sized> Group for Arc<G> {
    fn rank(&self) -> usize {
        G::rank(self)
    }

    fn size(&self) -> usize {
        G::size(self)
    }

    fn all_gather(&self, data: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        G::all_gather(self, data)
    }
}

impl dyn Group {
    /// Every rank's message, in rank order. `topic` catches ranks that are in different calls.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        message: &T,
    ) -> Result<Vec<T>> {
        let all = self.all_gather(postcard::to_stdvec(&(topic, message)).map_err(unencodable)?)?;
        let parse = |(rank, data): (usize, &Vec<u8>)| {
            let (theirs, rest) = postcard::take_from_bytes::<&str>(data).unwrap_or(("?", &[]));
            postcard::from_bytes(rest).ok().filter(|_| theirs == topic).ok_or_else(|| {
                Error::invalid(format!(
                    "rank {rank} is at {theirs:?} and rank {} at {topic:?}; all ranks must make the \
                     same checkpoint calls in the same order",
                    self.rank()
                ))
            })
        };
        all.iter().enumerate().map(parse).collect()
    }

    /// Every rank's value, or on all ranks the same error. Damage is reported only if nothing
    /// else went wrong, since it alone lets a load fall back.
    pub(crate) fn vote<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        result: Result<T>,
    ) -> Result<Vec<T>> {
        let all = self.exchange(topic, &result)?;
        let failures =
            all.iter().enumerate().filter_map(|(rank, r)| Some((rank, r.as_ref().err()?)));
        match failures.min_by_key(|(_, error)| error.kind() == ErrorKind::Damaged) {
            Some((rank, error)) => Err(self.blame(rank, error.clone())),
            None => all.into_iter().collect(),
        }
    }

    /// What rank 0 alone decides, on all ranks.
    pub(crate) fn decide<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        decide: impl FnOnce() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let decision = if self.rank() == 0 { decide() } else { Ok(None) };
        self.exchange(topic, &decision)?.into_iter().next().unwrap_or(Ok(None))
    }

    pub(crate) fn blame(&self, rank: usize, error: Error) -> Error {
        if self.size() == 1 { error } else { error.context(format!("rank {rank}")) }
    }
}

/// A process on its own.
pub struct Solo;

impl Group for Solo {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn all_gather(&self, data: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        Ok(vec![data])
    }
}

/// One of several ranks that are threads of this process.
pub struct Threads {
    rank: usize,
    shared: Arc<(Barrier, Mutex<Vec<Vec<u8>>>)>,
}

impl Threads {
    /// The members of a new group, one for each thread.
    pub fn group(size: usize) -> Vec<Self> {
        let shared = Arc::new((Barrier::new(size), Mutex::new(vec![Vec::new(); size])));
        (0..size).map(|rank| Self { rank, shared: Arc::clone(&shared) }).collect()
    }
}

impl Group for Threads {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.shared.1.lock().len()
    }

    fn all_gather(&self, data: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let (barrier, slots) = &*self.shared;
        slots.lock()[self.rank] = data;
        barrier.wait();
        let all = slots.lock().clone();
        barrier.wait();
        Ok(all)
    }
}
