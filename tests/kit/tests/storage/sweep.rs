//! Running many small scenarios side by side, so that their pauses overlap.

use std::{
    fmt::Debug,
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use shardmill_store::{Store, block_on};
use shardmill_testkit::{Call, Disk, Effect, Faults, Link, Mount, Rule};

use crate::subject::{Subject, folder};

const MOUNTS: usize = 8;

/// Runs `scenario` for 0, 1, 2 and so on, until it gives false. A failure names its number.
pub fn each(
    threads: usize,
    label: impl Debug + Sync,
    scenario: impl Fn(u64) -> bool + Sync,
) -> u64 {
    let (next, done, over) = (AtomicU64::new(0), AtomicU64::new(0), AtomicBool::new(false));
    let work = || {
        while !over.load(SeqCst) {
            let number = next.fetch_add(1, SeqCst);
            let outcome = catch_unwind(AssertUnwindSafe(|| scenario(number)));
            over.fetch_or(!matches!(outcome, Ok(true)), SeqCst);
            let more = outcome.unwrap_or_else(|_| panic!("FAILED: {label:?}, number {number}"));
            done.fetch_add(more.into(), SeqCst);
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    done.into_inner()
}

/// Whether the test can go on. If not, it has said why.
pub fn have_fuse() -> bool {
    Mount::scratch(Faults::default()).is_some()
}

/// Copies a disk's files into a folder.
pub fn unpack(disk: &Disk, into: &Path) {
    let store = disk.store();
    for file in block_on(store.list("")).unwrap() {
        let path = into.join(&file.path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, block_on(store.read(&file.path, 0..file.size)).unwrap()).unwrap();
    }
}

/// A store's folder on a mount.
pub struct Place<'a> {
    pub path: PathBuf,
    /// The same files, without the faults.
    pub behind: Arc<dyn Store>,
    pub link: &'a Link,
}

/// Runs `scenario` on a store that holds version 1 and whose Nth of `calls` meets `effect`, for
/// every N that it reaches. With no `times`, so do all the later ones.
pub fn at_every_call(
    subject: Subject,
    (effect, calls, times): (Effect, &[Call], Option<u64>),
    faults: &Faults,
    scenario: impl Fn(&Place) + Sync,
) {
    let mounts: Option<Vec<_>> = (0..MOUNTS).map(|_| Mount::scratch(Faults::default())).collect();
    let Some(mounts) = mounts.map(Mutex::new) else { return };
    let first = subject.disk(1);
    let reached = each(MOUNTS, (subject, effect, times), |skip| {
        let (mount, name) = (mounts.lock().pop().unwrap(), format!("store-{skip:04}"));
        let (link, backing) = (mount.link(), mount.backing().join(&name));
        let rules = vec![Rule { skip, times, path: name.clone(), ..Rule::new(effect, calls) }];
        link.set(Faults { rules, ..faults.clone() });
        let before = link.counters().faults;
        unpack(&first, &backing);
        scenario(&Place { path: mount.path().join(name), behind: folder(&backing, 60.0), link });
        let hit = link.counters().faults > before;
        mounts.lock().push(mount);
        hit
    });
    assert!(reached >= 1, "no call met {effect:?}");
}
