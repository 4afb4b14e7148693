//! Warning of ranks that have less than a core each, as a scheduler gives a job that asks for none.

use std::{collections::HashMap, fs, num::NonZero, thread};

use shardmill_ckpt::Group;
use shardmill_store::{Result, checksum};

/// The warning, if any. All ranks call it.
pub(super) fn shortage(group: &dyn Group) -> Result<Option<String>> {
    // This count also allows for a cgroup's quota.
    let cores = thread::available_parallelism().map_or(usize::MAX, NonZero::get);
    Ok(describe(&group.exchange("cores", &(core_set(), cores))?))
}

/// Ranks of one machine that may run on the same cores get the same number. Only Linux tells.
fn core_set() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let allowed = status.lines().find(|line| line.starts_with("Cpus_allowed:"))?;
    let host = fs::read("/proc/sys/kernel/hostname").ok()?;
    Some(checksum(checksum(0, &host), allowed.as_bytes()))
}

/// `ranks` has each rank's set of cores, and how many those are.
fn describe(ranks: &[(Option<u64>, usize)]) -> Option<String> {
    let mut sharing = HashMap::new();
    for set in ranks.iter().filter_map(|(set, _)| *set) {
        *sharing.entry(set).or_insert(0) += 1;
    }
    ranks.iter().enumerate().find_map(|(rank, &(set, cores))| {
        let sharers = sharing[&set?];
        (sharers > cores).then(|| {
            format!(
                "the job has fewer cores than ranks: rank {rank} is one of {sharers} that share \
                 {cores}, which slows every step; ask the scheduler for more, as with Slurm's \
                 --cpus-per-task"
            )
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ranks_with_the_same_cores_share_them() {
        assert_eq!(describe(&[(Some(1), 1), (Some(2), 1), (None, 1), (None, 1)]), None);
        assert_eq!(describe(&[(Some(1), 2), (Some(1), 2)]), None);
        let warning = describe(&[(Some(1), 8), (Some(2), 1), (Some(2), 1)]).unwrap();
        assert!(warning.contains("rank 1 is one of 2 that share 1,"), "{warning}");
    }
}
