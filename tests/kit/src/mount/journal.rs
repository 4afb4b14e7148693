//! Every change and sync on a mount, and the files that a power cut would leave of them.
//!
//! The model promises what POSIX does and no more. A sync of a file keeps its bytes, and a sync
//! of a folder keeps its names. Any other change may be kept, dropped or torn, in any order.
//! As on Linux, a failed sync drops the bytes that it was for, though a second one succeeds.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    path::PathBuf,
};

use parking_lot::Mutex;

/// A change to a file or a folder.
pub(super) enum Change {
    /// The name now leads to this node, or to none.
    Name(OsString, Option<u64>),
    Write(u64, Vec<u8>),
    Resize(u64),
    /// The node is a new file.
    File,
    Sync,
    /// A sync or a close has failed.
    Lost,
}

/// What a power cut does to the changes that were not synced.
#[derive(Clone, Copy, Debug)]
pub enum Unsynced {
    /// All are lost.
    Dropped,
    /// The names are kept and the bytes are lost.
    NamesKept,
    /// This seed keeps, drops or tears each.
    Torn(u64),
}

/// The changes to a mount's nodes, in order.
#[derive(Default)]
pub struct Journal(Mutex<Option<Vec<(u64, Change)>>>);

impl Journal {
    pub(super) fn start(&self) {
        self.0.lock().get_or_insert_default();
    }

    pub(super) fn note(&self, node: u64, change: impl FnOnce() -> Change) {
        if let Some(changes) = &mut *self.0.lock() {
            changes.push((node, change()));
        }
    }

    /// The number of operations so far.
    pub fn now(&self) -> usize {
        self.0.lock().as_ref().map_or(0, Vec::len)
    }

    /// The files that are there if the power fails after `moment` operations.
    pub fn cut(&self, moment: usize, unsynced: Unsynced) -> BTreeMap<String, Vec<u8>> {
        let changes = self.0.lock();
        let changes = &changes.as_deref().unwrap_or_default()[..moment];
        // Going backwards, a node's next sync or failure is known at each of its changes.
        let (mut next, mut safe) = (HashMap::new(), vec![false; moment]);
        for (at, (node, change)) in changes.iter().enumerate().rev() {
            let (synced, lost) = next.entry(node).or_insert((false, false));
            match change {
                Change::Sync => (*synced, *lost) = (true, false),
                Change::Lost => *lost = true,
                Change::Write(..) => safe[at] = *synced && !*lost,
                _ => safe[at] = *synced,
            }
        }
        let seed = if let Unsynced::Torn(seed) = unsynced { seed } else { 0 };
        let mut random = fastrand::Rng::with_seed(seed);
        let mut files = HashMap::<u64, Vec<u8>>::new();
        let mut names = BTreeMap::<(u64, &OsString), Option<u64>>::new();
        for ((node, change), safe) in changes.iter().zip(safe) {
            let kept = match unsynced {
                Unsynced::Dropped => false,
                Unsynced::NamesKept => matches!(change, Change::Name(..)),
                Unsynced::Torn(_) => random.bool(),
            };
            match change {
                Change::File => drop(files.insert(*node, Vec::new())),
                _ if !safe && !kept => {}
                Change::Name(name, target) => drop(names.insert((*node, name), *target)),
                Change::Resize(len) => files.entry(*node).or_default().resize(*len as usize, 0),
                Change::Write(offset, data) => {
                    let (file, offset) = (files.entry(*node).or_default(), *offset as usize);
                    let len = if safe { data.len() } else { random.usize(0..=2 * data.len()) };
                    let data = &data[..len.min(data.len())];
                    file.resize(file.len().max(offset + data.len()), 0);
                    file[offset..][..data.len()].copy_from_slice(data);
                }
                Change::Sync | Change::Lost => {}
            }
        }
        let mut found = BTreeMap::new();
        let mut folders = vec![(fuser::INodeNo::ROOT.0, PathBuf::new())];
        while let Some((folder, path)) = folders.pop() {
            for ((_, name), node) in names.iter().filter(|((parent, _), _)| *parent == folder) {
                let (Some(node), path) = (node, path.join(name)) else { continue };
                match files.get(node) {
                    Some(data) => drop(found.insert(path.display().to_string(), data.clone())),
                    None => folders.push((*node, path)),
                }
            }
        }
        found
    }
}
