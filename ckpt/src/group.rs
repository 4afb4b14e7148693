//! How ranks agree: one collective, and messages between two ranks, all used only on the calling thread.

use std::{sync::Arc, time::Duration};

use serde::{Serialize, de::DeserializeOwned};
use shardmill_store::{Bytes, Error, ErrorKind, Result};

/// The ranks that save or load together.
pub trait Group: Send + Sync {
    /// This rank, from 0.
    fn rank(&self) -> usize;
    /// The number of ranks.
    fn size(&self) -> usize;
    /// Every rank's `data`, in rank order.
    fn all_gather(&self, data: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// How long the job's own collectives wait for a rank, if that is known. This group's may have to
    /// wait longer, for another rank's storage.
    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// Whether it has [`send_receive`](Self::send_receive), which must be the same on all ranks.
    /// Without that, each rank of a load reads all that it wants itself.
    fn can_send(&self) -> bool {
        false
    }

    /// Sends the `parts` to rank `to` as one message, and meanwhile receives the next message that
    /// rank `from` sends to this one. Only those ranks take part, and they may be the same.
    fn send_receive(&self, parts: &[Bytes], to: usize, from: usize) -> Result<Bytes> {
        let _ = (parts, from);
        Err(Error::invalid(format!("this group cannot send a message to rank {to} alone")))
    }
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

    fn timeout(&self) -> Option<Duration> {
        G::timeout(self)
    }

    fn can_send(&self) -> bool {
        G::can_send(self)
    }

    fn send_receive(&self, parts: &[Bytes], to: usize, from: usize) -> Result<Bytes> {
        G::send_receive(self, parts, to, from)
    }
}

/// Why a collective has failed. `?` turns it into its [`Error`].
#[derive(Debug)]
pub enum GroupError {
    /// Every rank has this error.
    Together(Error),
    /// The others know nothing of it, and may be in a collective that this rank will never join.
    Alone(Error),
}

impl From<GroupError> for Error {
    fn from(error: GroupError) -> Self {
        let (GroupError::Together(error) | GroupError::Alone(error)) = error;
        error
    }
}

/// Each of these is one `all_gather`. Its `topic` catches ranks that are in different calls.
impl dyn Group + '_ {
    /// Every rank's message, in rank order.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        message: &T,
    ) -> Result<Vec<T>> {
        let unencodable = |error| Error::invalid(format!("cannot encode {topic:?}: {error}"));
        let all = self.all_gather(postcard::to_stdvec(&(topic, message)).map_err(unencodable)?)?;
        let parse = |(rank, data): (usize, &Vec<u8>)| {
            let (theirs, rest) = postcard::take_from_bytes::<&str>(data).unwrap_or(("?", &[]));
            postcard::from_bytes(rest).ok().filter(|_| theirs == topic).ok_or_else(|| {
                Error::invalid(format!(
                    "the ranks are out of step: rank {rank} is at {theirs:?} and rank {} at \
                     {topic:?}; all ranks must make the same calls in the same order",
                    self.rank()
                ))
            })
        };
        all.iter().enumerate().map(parse).collect()
    }

    /// Every rank's value, or on all ranks the error of the first that failed, with its rank unless
    /// all have it. Damage is reported only if nothing else went wrong, since it alone lets a load
    /// fall back.
    pub fn vote<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        own: Result<T>,
    ) -> Result<Vec<T>, GroupError> {
        let all = self.exchange(topic, &own).map_err(GroupError::Alone)?;
        let failures =
            all.iter().enumerate().filter_map(|(rank, r)| Some((rank, r.as_ref().err()?)));
        let Some((rank, error)) = failures.min_by_key(|(_, e)| e.kind() == ErrorKind::Damaged)
        else {
            return Ok(all.into_iter().flatten().collect());
        };
        let everywhere = all.iter().all(|result| result.as_ref().err() == Some(error));
        let error = error.clone();
        let error = if everywhere { error } else { error.context(format!("rank {rank}")) };
        Err(GroupError::Together(error))
    }

    /// This rank's value, which is not sent, if no rank failed. It fails as [`vote`](Self::vote)
    /// does.
    pub fn agree<T>(&self, topic: &str, own: Result<T>) -> Result<T, GroupError> {
        self.vote(topic, own.as_ref().map(drop).map_err(Error::clone))?;
        own.map_err(GroupError::Together)
    }

    /// Runs `find` on rank 0 alone, and gives its result on all ranks.
    pub fn broadcast<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        find: impl FnOnce() -> Result<T>,
    ) -> Result<T, GroupError> {
        let own = (self.rank() == 0).then(find);
        let all = self.exchange(topic, &own).map_err(GroupError::Alone)?;
        let first = all.into_iter().flatten().next();
        let silent = || Err(Error::invalid("rank 0 is silent"));
        first.unwrap_or_else(silent).map_err(GroupError::Together)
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
