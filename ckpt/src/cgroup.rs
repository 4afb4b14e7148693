//! How much memory a rank's save buffers can take before its cgroup's OOM killer acts.

use std::{fs, path::Path};

use shardmill_store::{Error, ErrorKind, Result, reserved_bytes};

use crate::options::MIN_MEMORY_BUDGET;

/// What launchers call the number of ranks on a node.
const LOCAL_RANKS: [&str; 3] =
    ["LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"];
const USUAL_LOCAL_RANKS: usize = 8;
/// What a memory disk leaves to the job of a large limit.
const MOST_RESERVED: u64 = 8 << 30;

/// A cgroup's limit, and what it has left of that, not counting its page cache.
#[derive(Debug, PartialEq)]
struct Memory {
    left: u64,
    limit: u64,
}

/// `budget`, or this rank's share of half the memory that its cgroup has left, if that is less.
pub(crate) fn within_limit(budget: u64, ranks: usize) -> u64 {
    let Some(left) = own_limits().iter().map(|memory| memory.left).min() else { return budget };
    let told = LOCAL_RANKS.iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
    let sharers = told.unwrap_or(ranks.min(USUAL_LOCAL_RANKS)).max(1);
    budget.min((left / 2 / sharers as u64).max(MIN_MEMORY_BUDGET))
}

/// Fails as `Refused` unless a memory disk can grow by `bytes`. Its files count against the cgroup
/// of the process that has written them, and the kernel kills the job rather than refuse them.
pub(crate) fn check_memory(bytes: u64) -> Result<()> {
    for Memory { left, limit } in own_limits() {
        let needed = bytes + reserved_bytes(limit, MOST_RESERVED);
        if left < needed {
            let [left, needed, limit] = [left, needed, limit].map(|bytes| bytes >> 20);
            let message = format!(
                "a memory disk counts against the cgroup's limit of {limit} MiB, which has {left} \
                 MiB left, of the {needed} that it needs"
            );
            return Err(Error::new(ErrorKind::Refused, message));
        }
    }
    Ok(())
}

fn own_limits() -> Vec<Memory> {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    limits(Path::new("/sys/fs/cgroup"), &own)
}

/// The memory of each limited cgroup above the process.
/// `own` is the text of `/proc/self/cgroup`. A container may have its own cgroup as the `root`.
fn limits(root: &Path, own: &str) -> Vec<Memory> {
    let of_line = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, limit, used) = match controllers {
            "" => (root.to_owned(), "memory.max", ["anon", "shmem"]),
            "memory" => {
                (root.join("memory"), "memory.limit_in_bytes", ["total_rss", "total_shmem"])
            }
            _ => return None,
        };
        let memory = |group: &Path| {
            let read = |name| fs::read_to_string(root.join(group).join(name)).ok();
            let limit: u64 = read(limit)?.trim().parse().ok()?;
            let stat = read("memory.stat").unwrap_or_default();
            let counts = stat.lines().filter_map(|line| line.split_once(' '));
            let counts = counts.filter(|(name, _)| used.contains(name));
            let counts = counts.filter_map(|(_, bytes)| bytes.parse().ok());
            Some(Memory { left: counts.fold(limit, u64::saturating_sub), limit })
        };
        Some(Vec::from_iter(Path::new(path.trim_start_matches('/')).ancestors().filter_map(memory)))
    };
    own.lines().filter_map(of_line).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_of_either_version_counts() -> std::io::Result<()> {
        let root = tempfile::tempdir()?;
        for (path, text) in [
            ("pod/memory.max", "1000\n"),
            ("pod/memory.stat", "anon 300\nfile 600\nshmem 100\nanon_thp 200\n"),
            ("pod/job/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.stat", "rss 1\ntotal_rss 50\ntotal_cache 400\n"),
        ] {
            let path = root.path().join(path);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(path, text)?;
        }
        assert_eq!(limits(root.path(), "0::/pod/job\n"), [Memory { left: 600, limit: 1000 }]);
        let own = "5:cpu:/pod\n4:memory:/docker/1\n0::/\n";
        assert_eq!(limits(root.path(), own), [Memory { left: 450, limit: 500 }]);
        assert_eq!(limits(root.path(), "0::/other\n"), []);
        Ok(())
    }
}
