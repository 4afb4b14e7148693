//! Telling a long call, such as a compilation, from a collective that will never return.
//!
//! A rank that has not returned from one call cannot tell which it is in. So each such rank writes
//! where it stands and whether it uses the CPU, and rank 0 compares the answers.

use std::{iter::successors, thread, time::Duration};

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use shardmill_store::{Result, put, sealed::Sealed};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::{
    clock::Heartbeat,
    watchdog::{RankStatus, Watchdog, suspects},
};
use crate::ledger::{self, Phase, fetch};

const CPU_SAMPLE: Duration = Duration::from_millis(400);
/// The share of one core, in percent, from which a process counts as busy.
const BUSY: f32 = 10.0;

/// One rank's answer.
#[derive(Serialize, Deserialize)]
pub(super) struct Liveness {
    status: RankStatus,
    is_busy: bool,
    is_in_collective: bool,
}

impl Sealed for Liveness {
    const FORMAT: &'static str = "shardmill-liveness";
    const VERSION: u32 = 1;
}

impl Liveness {
    /// Measures this rank, which takes a moment.
    pub fn measure(watchdog: &Watchdog, heartbeat: &Heartbeat) -> Self {
        let status = watchdog.status(heartbeat);
        // A process that cannot count its collectives will not tell this either.
        let process = watchdog.stacks.as_deref().filter(|_| status.collectives.is_some());
        let is_in_collective = status.waiting || process.is_some_and(|it| it.is_in_collective());
        Self { status, is_busy: uses_cpu(), is_in_collective }
    }

    /// Writes this answer to the check with that `number`. On rank 0 it then gives whether all
    /// ranks have answered, and their answers show a job that will go on.
    pub async fn answer(&self, watchdog: &Watchdog, number: usize) -> Result<bool> {
        let Watchdog { store, job, rank, hosts, .. } = watchdog;
        let folder = ledger::path(*job, &format!("hang-check-{number}"));
        let path = |rank| format!("{folder}/rank-{rank}.json");
        put(&**store, &path(*rank), self.seal()?).await?;
        if *rank > 0 || store.list(&folder).await?.len() < hosts.len() {
            return Ok(false);
        }
        let read = async |rank| fetch::<Self>(store, &path(rank)).await.ok();
        let all: Vec<_> = stream::iter(0..hosts.len()).map(read).buffered(64).collect().await;
        Ok(all.into_iter().collect::<Option<Vec<_>>>().is_some_and(|all| may_go_on(&all)))
    }
}

/// Only the ranks that are furthest behind count, since a rank that waits in NCCL spins.
fn may_go_on(ranks: &[Liveness]) -> bool {
    let behind = suspects(&Vec::from_iter(ranks.iter().map(|it| Some(it.status.clone()))));
    let behind = Vec::from_iter(behind.into_iter().map(|rank| &ranks[rank]));
    if behind.iter().all(|it| it.is_in_collective) {
        // The network or a device holds them up.
        return false;
    }
    let is_level = behind.len() == ranks.len();
    let validates = |it: &&Liveness| it.status.phase == Phase::Validation;
    // A validation that no other rank takes part in may be one long wait for the device.
    let validate_alone =
        behind.iter().all(validates) && ranks.iter().filter(validates).count() == behind.len();
    is_level || validate_alone || behind.iter().any(|it| it.is_busy)
}

/// Whether this process does, or any that it has started, as `torch.compile` starts its workers.
fn uses_cpu() -> bool {
    let mut system = System::new();
    let cpu = ProcessRefreshKind::nothing().with_cpu().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, cpu);
    thread::sleep(CPU_SAMPLE);
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, cpu);
    let own = Pid::from_u32(std::process::id());
    let is_ours =
        |pid| successors(Some(pid), |it| system.process(*it)?.parent()).any(|it| it == own);
    let ours = system.processes().values().filter(|process| is_ours(process.pid()));
    ours.map(sysinfo::Process::cpu_usage).sum::<f32>() > BUSY
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::Phase::{Compute, Supervision, Validation};

    fn idle(phase: Phase, collectives: u64) -> Liveness {
        let (waiting, collectives) = (phase == Supervision, Some(collectives));
        let status = RankStatus { step: 7, phase, waiting, collectives, stacks: String::new() };
        Liveness { status, is_busy: false, is_in_collective: waiting }
    }

    fn busy(phase: Phase, collectives: u64) -> Liveness {
        Liveness { is_busy: true, ..idle(phase, collectives) }
    }

    fn spinning(collectives: u64) -> Liveness {
        Liveness { is_in_collective: true, ..busy(Compute, collectives) }
    }

    #[test]
    fn a_job_goes_on_unless_it_waits_for_an_idle_rank_or_for_the_network() {
        assert!(may_go_on(&[idle(Compute, 4), idle(Compute, 4)]));
        assert!(may_go_on(&[busy(Compute, 4), idle(Compute, 5)]));
        assert!(may_go_on(&[idle(Validation, 4), idle(Supervision, 4)]));
        assert!(!may_go_on(&[idle(Compute, 4), spinning(5)]));
        assert!(!may_go_on(&[spinning(4), spinning(4)]));
        assert!(!may_go_on(&[spinning(4), spinning(5)]));
        assert!(!may_go_on(&[idle(Validation, 4), busy(Validation, 5)]));
        assert!(!may_go_on(&[idle(Supervision, 4), idle(Supervision, 4)]));
    }
}
