//! How the ranks of a job keep in step, and stop together.

use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};
use shardmill_ckpt::Group;
use shardmill_store::{Error, Result};

/// Why a rank's loop has ended early.
#[derive(Debug)]
pub enum Stop {
    /// Every rank has this error.
    Together(Error),
    /// The others know nothing of it, and may be in a collective that this rank will never join.
    Alone(Error),
}

impl From<Stop> for Error {
    fn from(stop: Stop) -> Self {
        let (Stop::Together(error) | Stop::Alone(error)) = stop;
        error
    }
}

pub(crate) struct Ranks {
    group: Arc<dyn Group>,
    /// How many neighbours share the same rows.
    peers: usize,
}

impl Ranks {
    pub fn new(group: Box<dyn Group>, peers: u32) -> Self {
        Self { group: group.into(), peers: peers.max(1) as usize }
    }

    /// Another handle on the same ranks.
    pub fn group(&self) -> Box<dyn Group> {
        Box::new(Arc::clone(&self.group))
    }

    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    pub fn size(&self) -> usize {
        self.group.size()
    }

    pub fn data_rank(&self) -> usize {
        self.rank() / self.peers
    }

    pub fn data_size(&self) -> usize {
        self.size() / self.peers
    }

    /// Of a value for each rank, one for each share of the rows.
    pub fn once_a_share<'a, T>(&self, all: &'a [T]) -> impl Iterator<Item = &'a T> + use<'a, T> {
        all.iter().step_by(self.peers)
    }

    /// Every rank's value, or on all ranks the error of the first that failed.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, own: Result<T>) -> Result<Vec<T>, Stop> {
        let all = self.exchange(&own).map_err(Stop::Alone)?;
        let failed =
            |(rank, result): (usize, &Result<T>)| Some((rank, result.as_ref().err()?.clone()));
        let Some((rank, error)) = all.iter().enumerate().find_map(failed) else {
            return Ok(all.into_iter().flatten().collect());
        };
        let everywhere = all.iter().all(|result| result.as_ref().err() == Some(&error));
        Err(Stop::Together(if everywhere { error } else { error.context(format!("rank {rank}")) }))
    }

    /// What rank 0 alone finds, on all ranks.
    pub fn first<T: Serialize + DeserializeOwned>(
        &self,
        find: impl FnOnce() -> Result<T>,
    ) -> Result<T, Stop> {
        let own = (self.rank() == 0).then(find);
        let first = self.exchange(&own).map_err(Stop::Alone)?.into_iter().flatten().next();
        first.unwrap_or_else(|| Err(Error::invalid("rank 0 is silent"))).map_err(Stop::Together)
    }

    /// This rank's value, if no rank failed.
    pub fn agree<T>(&self, own: Result<T>) -> Result<T, Stop> {
        self.gather(own.as_ref().map(drop).map_err(Error::clone))?;
        own.map_err(Stop::Together)
    }

    fn exchange<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>> {
        let garbled = |error| Error::invalid(format!("the ranks are out of step: {error}"));
        let all = self.group.all_gather(postcard::to_stdvec(own).map_err(garbled)?)?;
        all.iter().map(|data| postcard::from_bytes(data).map_err(garbled)).collect()
    }
}
