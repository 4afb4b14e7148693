//! Naming the rank that a job hangs on.
//!
//! When one rank hangs, all soon do. Each then writes its status to the store, since no collective
//! would return, and the first and the last rank compare the statuses.

use std::{
    io::Write,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use shardmill_ckpt::Monitor;
use shardmill_store::{Error, Result, Store, block_on, put, sealed::Sealed};
use tokio::time::{sleep, timeout};

use super::clock::Heartbeat;
use crate::ledger::{self, FAILURE_TIMEOUT, Phase, fetch, record_failure};

/// Well below NCCL's ten minutes, after which it ends the job and names nobody.
const DEFAULT_SECONDS: f64 = 300.0;
pub(super) const POLL: Duration = Duration::from_millis(250);
const SHOWN: usize = 8;

/// What a back end can tell of a process whose training thread does not answer. Its methods are
/// called on another thread, and must not hang.
pub trait StackProvider: Send + Sync {
    /// The stacks of its threads.
    fn stacks(&self) -> String;

    /// How many collectives it has begun. The rank that others wait for has begun the fewest.
    fn collectives(&self) -> Option<u64>;

    /// Whether a collective that it has begun is known not to have ended.
    fn is_in_collective(&self) -> bool {
        false
    }

    /// Whether the training thread has run any code since the last call, rather than waited in a
    /// single call. If that is never false, a rank that is told to stop never exits unsaved.
    fn has_run(&self) -> bool {
        true
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RankStatus {
    pub step: u64,
    pub phase: Phase,
    pub waiting: bool,
    pub collectives: Option<u64>,
    pub stacks: String,
}

#[derive(Serialize, Deserialize)]
struct Diagnosis {
    text: String,
}

impl Sealed for RankStatus {
    const FORMAT: &'static str = "shardmill-hang";
    const VERSION: u32 = 1;
}

impl Sealed for Diagnosis {
    const FORMAT: &'static str = "shardmill-finding";
    const VERSION: u32 = 1;
}

pub(super) struct Watchdog {
    pub store: Arc<dyn Store>,
    pub job: u64,
    pub rank: usize,
    pub hosts: Vec<String>,
    pub heartbeat: Arc<Mutex<Heartbeat>>,
    pub stacks: Option<Arc<dyn StackProvider>>,
    /// With this it ends the process. Without, a long step may be no hang, so it only warns.
    pub timeout: Option<f64>,
    /// How long the job's own collectives wait for a rank. Without a `timeout`, a round does too.
    pub collective_timeout: Option<Duration>,
    pub saves: Monitor,
}

impl Watchdog {
    /// Runs `watch` on a thread of its own, which is to end when the sender is dropped.
    pub fn start(
        self: &Arc<Self>,
        watch: fn(&Self, &mpsc::Receiver<()>),
    ) -> Result<mpsc::Sender<()>> {
        let (keep_alive, released) = mpsc::channel();
        let watchdog = Arc::clone(self);
        let thread = thread::Builder::new().name("shardmill-watchdog".into());
        let thread = thread.spawn(move || watch(&watchdog, &released));
        thread.map(|_| keep_alive).map_err(|error| Error::io("start", "the watchdog", &error))
    }

    pub fn watch_for_hangs(&self, released: &mpsc::Receiver<()>) {
        let first = Duration::from_secs_f64(self.timeout.unwrap_or(DEFAULT_SECONDS));
        let round_limit = self.collective_timeout.filter(|_| self.timeout.is_none());
        let (mut limit, mut watched) = (first, None);
        while released.recv_timeout(POLL) == Err(mpsc::RecvTimeoutError::Timeout) {
            let heartbeat = *self.heartbeat.lock();
            if watched.replace(heartbeat.since) != Some(heartbeat.since) {
                limit = first;
            }
            let waited =
                if heartbeat.is_unwatched { Duration::ZERO } else { heartbeat.since.elapsed() };
            let is_in_round = heartbeat.waiting && heartbeat.phase == Phase::Supervision;
            if let Some(limit) = round_limit.filter(|limit| is_in_round && waited > *limit) {
                self.give_up(&format!(
                    "has waited for the other ranks after step {} for over {limit:.0?}, the \
                     timeout of their process group",
                    heartbeat.step
                ));
            }
            if waited > limit {
                self.report_hang(heartbeat, limit);
                limit *= 2;
            }
        }
    }

    /// Ends the process, and records that this rank has done `what`.
    pub fn give_up(&self, what: &str) -> ! {
        let text = format!("{} {what}", self.name(&[self.rank]));
        print(&format!("error: {text}\n"));
        drop(block_on(record_failure(&*self.store, self.job, text, FAILURE_TIMEOUT)));
        exit()
    }

    /// Where this rank stands, without its stacks.
    pub fn status(&self, &Heartbeat { step, phase, waiting, .. }: &Heartbeat) -> RankStatus {
        let collectives = self.stacks.as_deref().and_then(StackProvider::collectives);
        RankStatus { step, phase, waiting, collectives, stacks: String::new() }
    }

    fn report_hang(&self, heartbeat: Heartbeat, limit: Duration) {
        let mut status = self.status(&heartbeat);
        status.stacks = self.stacks.as_deref().map(StackProvider::stacks).unwrap_or_default();
        let exchanges = heartbeat.exchanges;
        let folder = ledger::path(self.job, &format!("hang-{exchanges}-{}", limit.as_secs()));
        // Ranks come to a halt within about a step of each other.
        let grace = limit.min(Duration::from_secs(30)) + Duration::from_secs(5);
        let comparison =
            async { timeout(grace * 3, self.compare_ranks(&folder, &status, limit, grace)).await };
        let told = block_on(async { Ok(matches!(comparison.await, Ok(Ok(())))) }) == Ok(true);
        if *self.heartbeat.lock() != heartbeat {
            return;
        }
        if !told {
            let (who, what) = (self.name(&[self.rank]), doing(&status, limit));
            self.say(
                &format!("{who} {what}, and cannot compare that with other ranks"),
                &status.stacks,
            );
        }
        if self.timeout.is_some() {
            exit()
        }
    }

    /// Returns once some rank has told the user.
    async fn compare_ranks(
        &self,
        folder: &str,
        status: &RankStatus,
        limit: Duration,
        grace: Duration,
    ) -> Result<()> {
        let (store, ranks, start) = (&*self.store, self.hosts.len(), Instant::now());
        let (path, finding) =
            (|rank| format!("{folder}/rank-{rank}.json"), format!("{folder}/finding.json"));
        let heartbeat = *self.heartbeat.lock();
        put(store, &path(self.rank), status.seal()?).await?;
        let compares = self.rank == 0 || self.rank == ranks - 1;
        while store.size(&finding).await.is_err() && *self.heartbeat.lock() == heartbeat {
            let is_status = |file: &&shardmill_store::Listed| file.path.contains("/rank-");
            let is_whole = async || {
                Ok::<_, Error>(store.list(folder).await?.iter().filter(is_status).count() == ranks)
            };
            if compares && (start.elapsed() > grace || is_whole().await?) {
                let read = async |rank| fetch::<RankStatus>(&self.store, &path(rank)).await.ok();
                let statuses: Vec<_> =
                    stream::iter(0..ranks).map(read).buffered(64).collect().await;
                let (text, stacks) = self.diagnose(&statuses, limit);
                let text = format!("{text}; each rank's stacks are in {}", store.url(folder));
                if self.timeout.is_some() {
                    drop(record_failure(store, self.job, text.clone(), FAILURE_TIMEOUT).await);
                }
                if store.create(&finding, Diagnosis { text: text.clone() }.seal()?).await.is_ok() {
                    self.say(&text, &stacks);
                }
                break;
            }
            // However many the others are, together they ask 4,000 times a second at most.
            sleep(POLL * if compares { 1 } else { 4.max(ranks.div_ceil(1000) as u32) }).await;
        }
        Ok(())
    }

    /// What is wrong, and the stacks of a rank that it is wrong with.
    fn diagnose(&self, statuses: &[Option<RankStatus>], limit: Duration) -> (String, String) {
        let suspects = suspects(statuses);
        let who = self.name(&suspects);
        let Some(status) = &statuses[suspects[0]] else {
            let why = "its process is frozen or gone, or cannot reach the run's folder";
            return (format!("{who} does not answer: {why}"), String::new());
        };
        let (what, stacks) = (doing(status, limit), status.stacks.clone());
        if suspects.len() == statuses.len() && statuses.len() > 1 {
            let why = "and none is behind the others, which points to the network or a device";
            return (format!("every rank {what}, {why}"), stacks);
        }
        (format!("{who} {what}"), stacks)
    }

    fn name(&self, ranks: &[usize]) -> String {
        let name = |&rank: &usize| format!("rank {rank} on {}", self.hosts[rank]);
        let mut names = Vec::from_iter(ranks.iter().take(SHOWN).map(name));
        names.extend((ranks.len() > SHOWN).then(|| format!("{} more", ranks.len() - SHOWN)));
        if ranks.len() > 1 { format!("each of {}", names.join(", ")) } else { names.concat() }
    }

    fn say(&self, text: &str, stacks: &str) {
        let level = if self.timeout.is_some() { "error" } else { "warning" };
        print(&format!("{level}: {text}\n{stacks}"));
    }
}

/// Warnings wait for the training thread to log them, so this goes straight to stderr.
fn print(text: &str) {
    let mut stderr = std::io::stderr();
    let text = shardmill_store::terminal::for_stream(text, &stderr);
    drop(stderr.write_all(text.as_bytes()));
}

fn exit() -> ! {
    // SAFETY: the call takes no pointers. Unlike `exit`, it runs no handler that could wait for the
    // thread that hangs.
    unsafe { libc::_exit(1) }
}

pub(super) fn phase_of(phase: Phase) -> String {
    format!("{phase:?}").to_lowercase()
}

fn doing(status: &RankStatus, limit: Duration) -> String {
    let phase = phase_of(status.phase);
    format!("has hung for over {limit:.0?} in the {phase} phase of step {}", status.step)
}

/// The ranks that the others are waiting for: at least one.
pub(super) fn suspects(statuses: &[Option<RankStatus>]) -> Vec<usize> {
    // A silent rank comes first. Reading data waits for no other rank, and an exchange only does.
    let progress = |status: &Option<RankStatus>| {
        let RankStatus { step, phase, waiting, collectives, .. } = status.as_ref()?;
        Some((*waiting, *phase != Phase::Data, *step, *collectives))
    };
    let least = statuses.iter().map(progress).min();
    (0..statuses.len()).filter(|&rank| Some(progress(&statuses[rank])) == least).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(step: u64, phase: Phase, collectives: u64) -> Option<RankStatus> {
        let (waiting, collectives) = (phase == Phase::Supervision, Some(collectives));
        Some(RankStatus { step, phase, waiting, collectives, stacks: String::new() })
    }

    #[test]
    fn the_rank_that_is_furthest_behind_is_blamed() {
        use Phase::{Compute, Data, Save, Supervision};
        assert_eq!(suspects(&[at(7, Compute, 30), at(7, Compute, 29), at(7, Compute, 30)]), [1]);
        assert_eq!(suspects(&[at(7, Compute, 20), at(7, Data, 29)]), [1]);
        assert_eq!(suspects(&[at(6, Save, 30), at(7, Compute, 30)]), [0]);
        assert_eq!(suspects(&[at(7, Supervision, 9), at(7, Compute, 30)]), [1]);
        assert_eq!(suspects(&[at(7, Data, 30), None, None]), [1, 2]);
        assert_eq!(suspects(&[at(7, Compute, 30), at(7, Compute, 30)]), [0, 1]);
    }
}
