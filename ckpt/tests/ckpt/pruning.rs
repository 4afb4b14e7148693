//! Pruning deletes nothing that is needed, whatever runs beside it.

use std::{
    fs::{self, File},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use shardmill_ckpt::{History, Options, Retention};
use shardmill_store::{ErrorKind, Store, block_on, put};
use shardmill_testkit::{Fault, Faulty, Minio, Op, scratch};

use crate::ranks::{alone, files, job, options, whole_steps};

const LAST: Retention = Retention { keep_last: Some(1), keep_every: None };

fn prune(store: &Arc<dyn Store>) -> shardmill_store::Result<u64> {
    History::new(Arc::clone(store)).prune("main", LAST, false).map(|pruned| pruned.files)
}

/// Runs `scenario` on a store that stops at its Nth operation, for every N, while another job
/// saves step 9 of the main run and prunes all else of it.
fn pruned_at_every_operation(scenario: impl Fn(&Arc<dyn Store>, &Arc<dyn Store>)) {
    for pause in 1.. {
        let (_folder, store) = scratch();
        alone(&store, &options()).save(1).unwrap();
        let (mut count, other, reached) = (0, store.clone(), Arc::new(AtomicBool::new(false)));
        let noted = Arc::clone(&reached);
        let paused = Faulty::wrap(&store, move |_, _| {
            count += 1;
            if count == pause {
                let other = other.clone();
                let meddle = move || alone(&other, &options()).save(9).and_then(|_| prune(&other));
                tokio::task::block_in_place(|| std::thread::spawn(meddle).join().unwrap().unwrap());
                noted.store(true, Relaxed);
            }
            None
        });
        scenario(&store, &paused);
        if !reached.load(Relaxed) {
            return assert!(pause > 5);
        }
    }
}

#[test]
fn a_load_beside_a_prune_ends_whole() {
    pruned_at_every_operation(|_, paused| {
        assert!(matches!(alone(paused, &options()).load(None), Ok(Some(1 | 9))));
    });
}

#[test]
fn a_save_that_reuses_tiles_beside_a_prune_ends_whole_or_fails_cleanly() {
    let branch = Options { run: "branch".into(), ..options() };
    pruned_at_every_operation(|store, paused| {
        let mut rank = alone(paused, &branch);
        rank.load_from(&format!("{}@latest", store.location())).unwrap();
        let first = rank.save(2).ok();
        assert_eq!(alone(store, &branch).load(None), Ok(first.map(|_| 2)));
        if rank.save(3).is_err() {
            rank.save(3).unwrap();
        }
        assert_eq!(alone(store, &branch).load(None), Ok(Some(3)));
    });
}

#[test]
fn a_prune_beside_another_deletes_nothing_live() {
    pruned_at_every_operation(|store, paused| {
        alone(store, &options()).save(2).unwrap();
        prune(paused).unwrap();
        assert!(matches!(whole_steps(store)[..], [2] | [9]));
    });
}

#[test]
fn a_prune_that_crashes_is_finished_by_the_next() {
    for crash in 1.. {
        let (_folder, store) = scratch();
        for step in 1..=2 {
            alone(&store, &options()).save(step).unwrap();
        }
        let mut count = 0;
        let dying = Faulty::wrap(&store, move |_, _| {
            count += 1;
            (count >= crash).then_some(Fault::Fail(ErrorKind::Unavailable))
        });
        let finished = prune(&dying).is_ok();
        assert_eq!(whole_steps(&store).last(), Some(&2));
        prune(&store).unwrap();
        assert_eq!((whole_steps(&store), files(&store, &["main/"]).len()), (vec![2], 3));
        if finished {
            break;
        }
    }
}

#[test]
fn what_failed_saves_left_is_cleared_and_other_files_are_not() {
    let (folder, store) = scratch();
    let killed = Faulty::wrap(&store, |op, path| {
        (*op == Op::Delete || path.ends_with("catalog")).then_some(Fault::Fail(ErrorKind::Refused))
    });
    let mut first = alone(&killed, &options());
    first.save(1).unwrap_err();
    fs::write(folder.path().join("main/notes.txt"), "the user's").unwrap();
    assert_eq!(prune(&store), Ok(0), "a young attempt of the current job may still commit");
    alone(&store, &options()).save(1).unwrap();
    assert_eq!(prune(&store), Ok(0), "the next job has cleared it");
    assert_eq!(files(&store, &["main/"]).len(), 4);

    let stray = "main/step-00000005-0123456789abcdef-1/rank-00000-0000.pack";
    block_on(put(&*store, stray, "left".into())).unwrap();
    assert_eq!(prune(&store), Ok(0));
    let long_ago = SystemTime::now() - Duration::from_secs(2 * 24 * 3600);
    for path in files(&store, &["main/"]) {
        File::open(path).unwrap().set_modified(long_ago).unwrap();
    }
    assert_eq!((prune(&store), whole_steps(&store)), (Ok(1), vec![1]));

    // This is how a file can look on NFS just after it is created.
    let new = "main/step-00000006-0123456789abcdef-2/rank-00000-0000.pack";
    block_on(put(&*store, new, "".into())).unwrap();
    File::open(folder.path().join(new)).unwrap().set_modified(long_ago).unwrap();
    assert_eq!(prune(&store), Ok(0));
}

#[test]
fn checkpoints_copied_to_a_bucket_and_back_load_and_survive_pruning() {
    let copy = |from: &Arc<dyn Store>, to: &Arc<dyn Store>| {
        block_on(async {
            for file in from.list("").await? {
                put(&**to, &file.path, from.read(&file.path, 0..file.size).await?).await?;
            }
            Ok(())
        })
        .unwrap();
    };
    let (server, (_first, disk), (_second, back)) = (Minio::start(), scratch(), scratch());
    let bucket = server.store("copied");
    job(&disk, &options(), 2, |rank| [1, 2].map(|step| rank.save(step).unwrap()));
    copy(&disk, &bucket);
    prune(&bucket).unwrap();
    job(&bucket, &options(), 3, |rank| {
        assert_eq!(rank.load(None), Ok(Some(2)));
        rank.save(3).unwrap();
    });
    copy(&bucket, &back);
    assert_eq!(whole_steps(&back), [2, 3]);
    prune(&back).unwrap();
    assert_eq!(whole_steps(&back), [3]);
}
