//! Naming the rank that a job hangs on.
//!
//! When one rank hangs, all soon do. Each then leaves a note in the store, since no collective
//! would return, and the first and the last rank compare the notes.

use std::{
    io::Write,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use shardmill_store::{Error, Result, Store, block_on, put, sealed::Sealed};
use tokio::time::{sleep, timeout};

use super::clock::Pulse;
use crate::ledger::{self, Phase, fetch, record_failure};

/// Well below NCCL's ten minutes, after which it ends the job and names nobody.
const DEFAULT_SECONDS: f64 = 300.0;
const POLL: Duration = Duration::from_millis(250);
const SHOWN: usize = 8;

/// What a back end can tell of a process whose training thread does not answer. Its methods are
/// called on another thread, and must not hang.
pub trait Witness: Send + Sync {
    /// The stacks of its threads.
    fn stacks(&self) -> String;

    /// How many collectives it has begun. The rank that others wait for has begun the fewest.
    fn collectives(&self) -> Option<u64>;
}

#[derive(Clone, Serialize, Deserialize)]
struct Note {
    step: u64,
    phase: Phase,
    waiting: bool,
    collectives: Option<u64>,
    stacks: String,
}

#[derive(Serialize, Deserialize)]
struct Finding {
    text: String,
}

impl Sealed for Note {
    const FORMAT: &'static str = "shardmill-hang";
    const VERSION: u32 = 1;
}

impl Sealed for Finding {
    const FORMAT: &'static str = "shardmill-finding";
    const VERSION: u32 = 1;
}

pub(super) struct Watchdog {
    pub store: Arc<dyn Store>,
    pub job: u64,
    pub rank: usize,
    pub hosts: Vec<String>,
    pub pulse: Arc<Mutex<Pulse>>,
    pub witness: Option<Arc<dyn Witness>>,
    /// With this it ends the process. Without, a long step may be no hang, so it only speaks.
    pub timeout: Option<f64>,
}

impl Watchdog {
    /// It watches until the sender is dropped.
    pub fn start(self) -> Result<mpsc::Sender<()>> {
        let (leash, released) = mpsc::channel();
        let watch = move || {
            let first = Duration::from_secs_f64(self.timeout.unwrap_or(DEFAULT_SECONDS));
            let (mut limit, mut watched) = (first, None);
            while released.recv_timeout(POLL) == Err(mpsc::RecvTimeoutError::Timeout) {
                let pulse = *self.pulse.lock();
                if watched.replace(pulse.since) != Some(pulse.since) {
                    limit = first;
                }
                if !pulse.excused && pulse.since.elapsed() > limit {
                    self.bark(pulse, limit);
                    limit *= 2;
                }
            }
        };
        let thread = thread::Builder::new().name("shardmill-watchdog".into()).spawn(watch);
        thread.map(|_| leash).map_err(|error| Error::io("start", "the watchdog", &error))
    }

    fn bark(&self, pulse: Pulse, limit: Duration) {
        let Pulse { step, phase, waiting, exchanges, .. } = pulse;
        let witness = self.witness.as_deref();
        let (collectives, stacks) =
            (witness.and_then(Witness::collectives), witness.map(Witness::stacks));
        let note = Note { step, phase, waiting, collectives, stacks: stacks.unwrap_or_default() };
        let folder = ledger::path(self.job, &format!("hang-{exchanges}-{}", limit.as_secs()));
        // Ranks come to a halt within about a step of each other.
        let grace = limit.min(Duration::from_secs(30)) + Duration::from_secs(5);
        let inquiry =
            async { timeout(grace * 3, self.inquire(&folder, &note, limit, grace)).await };
        let told = block_on(async { Ok(matches!(inquiry.await, Ok(Ok(())))) }) == Ok(true);
        if *self.pulse.lock() != pulse {
            return;
        }
        if !told {
            let (who, what) = (self.name(&[self.rank]), doing(&note, limit));
            self.say(
                &format!("{who} {what}, and cannot compare that with other ranks"),
                &note.stacks,
            );
        }
        if self.timeout.is_some() {
            // SAFETY: the call takes no pointers. Unlike `exit`, it runs no handler that could wait
            // for the thread that hangs.
            unsafe { libc::_exit(1) }
        }
    }

    /// Returns once some rank has told the user.
    async fn inquire(
        &self,
        folder: &str,
        note: &Note,
        limit: Duration,
        grace: Duration,
    ) -> Result<()> {
        let (store, ranks, start) = (&*self.store, self.hosts.len(), Instant::now());
        let (path, finding) =
            (|rank| format!("{folder}/rank-{rank}.json"), format!("{folder}/finding.json"));
        let pulse = *self.pulse.lock();
        put(store, &path(self.rank), note.seal()?).await?;
        let is_judge = self.rank == 0 || self.rank == ranks - 1;
        while store.size(&finding).await.is_err() && *self.pulse.lock() == pulse {
            let is_noted = |file: &&shardmill_store::Listed| file.path.contains("/rank-");
            let is_whole = async || {
                Ok::<_, Error>(store.list(folder).await?.iter().filter(is_noted).count() == ranks)
            };
            if is_judge && (start.elapsed() > grace || is_whole().await?) {
                let read = async |rank| fetch::<Note>(store, &path(rank)).await.ok();
                let notes: Vec<_> = stream::iter(0..ranks).map(read).buffered(64).collect().await;
                let (text, stacks) = self.accuse(&notes, limit);
                let text = format!("{text}; each rank's stacks are in {}", store.url(folder));
                if self.timeout.is_some() {
                    record_failure(store, self.job, text.clone()).await;
                }
                if store.create(&finding, Finding { text: text.clone() }.seal()?).await.is_ok() {
                    self.say(&text, &stacks);
                }
                break;
            }
            // However many the others are, together they ask 4,000 times a second at most.
            sleep(POLL * if is_judge { 1 } else { 4.max(ranks.div_ceil(1000) as u32) }).await;
        }
        Ok(())
    }

    /// What is wrong, and the stacks of a rank that it is wrong with.
    fn accuse(&self, notes: &[Option<Note>], limit: Duration) -> (String, String) {
        let suspects = suspects(notes);
        let who = self.name(&suspects);
        let Some(note) = &notes[suspects[0]] else {
            let why = "its process is frozen or gone, or cannot reach the run's folder";
            return (format!("{who} does not answer: {why}"), String::new());
        };
        let (what, stacks) = (doing(note, limit), note.stacks.clone());
        if suspects.len() == notes.len() && notes.len() > 1 {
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

    /// Warnings wait for the training thread to log them, so this goes straight to stderr.
    fn say(&self, text: &str, stacks: &str) {
        let level = if self.timeout.is_some() { "error" } else { "warning" };
        let (text, mut stderr) = (format!("{level}: {text}\n{stacks}"), std::io::stderr());
        let text = shardmill_store::terminal::for_stream(&text, &stderr);
        drop(stderr.write_all(text.as_bytes()));
    }
}

fn doing(note: &Note, limit: Duration) -> String {
    let phase = format!("{:?}", note.phase).to_lowercase();
    format!("has hung for over {limit:.0?} in the {phase} phase of step {}", note.step)
}

/// The ranks that the others are waiting for: at least one.
fn suspects(notes: &[Option<Note>]) -> Vec<usize> {
    // A silent rank comes first. Reading data waits for no other rank, and an exchange only does.
    let progress = |note: &Option<Note>| {
        let Note { step, phase, waiting, collectives, .. } = note.as_ref()?;
        Some((*waiting, *phase != Phase::Data, *step, *collectives))
    };
    let least = notes.iter().map(progress).min();
    (0..notes.len()).filter(|&rank| Some(progress(&notes[rank])) == least).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(step: u64, phase: Phase, collectives: u64) -> Option<Note> {
        let (waiting, collectives) = (phase == Phase::Supervision, Some(collectives));
        Some(Note { step, phase, waiting, collectives, stacks: String::new() })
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
