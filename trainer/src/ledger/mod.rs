//! The record of every step of a run, in `RUN/ledger`: a folder for each job, of immutable files.

mod format;
mod read;
mod status;
mod write;

use std::ops::Range;

use shardmill_store::{
    Error, Result, Store,
    sealed::{MAX_BYTES, Sealed},
    twice,
};

pub use self::{
    format::State,
    status::{Status, status},
};
pub(crate) use self::{
    format::{
        Base, Detail, Details, Failure, Happened, Job, Note, Phase, RankRow, RankTotal, Row, Seat,
        Segment, Standing, Times, figure, now,
    },
    read::{Item, Ledger, Recorded},
    status::{Latest, this_process},
    write::{Writer, record_failure},
};

pub(crate) const FOLDER: &str = "ledger";
pub(crate) const JOB: &str = "job.json";
const FAILURE: &str = "failure.json";
const STEPS: &str = ".steps.json";
const RANKS: &str = ".ranks.json";

/// The path of a job's file, below the run's folder.
pub(crate) fn path(job: u64, name: &str) -> String {
    format!("{}/{name}", folder(job))
}

fn folder(job: u64) -> String {
    format!("{FOLDER}/{job:06}")
}

/// The path of the file of a `kind` that holds a range of a job's segments.
fn segment_path(job: u64, Range { start, end }: &Range<u64>, kind: &str) -> String {
    path(job, &format!("{start:08}-{end:08}{kind}"))
}

/// Reads a whole sealed file. A wrong checksum may be the read's fault, so it is tried twice.
pub(crate) async fn fetch<T: Sealed + Send + 'static>(store: &dyn Store, path: &str) -> Result<T> {
    twice(|| async move {
        let (url, size) = (store.url(path), store.size(path).await?);
        if size > MAX_BYTES {
            return Err(Error::damaged(url, format!("it has {size} bytes")));
        }
        let data = store.read(path, 0..size).await?;
        shardmill_store::compute(move || T::unseal(&data, &url)).await
    })
    .await
}
