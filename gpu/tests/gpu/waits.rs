//! Proof that the tests can tell when a wait is missing.
//!
//! Each path runs until its first copies have been checked, and then again with one of the driver's
//! three ways to wait turned into nothing. Once past those checks a path has at most one wait of
//! each kind in its source, so each of these runs lacks exactly one.

use shardmill_ckpt::Compression;
use shardmill_gpu::Path;
use shardmill_loader::{Feed, Loader};
use shardmill_shards::Codec;

use crate::{
    batches::{dataset, expected, take},
    double::Gpu,
    tensors::*,
};

const STREAM_WAIT: &str = "cuStreamWaitEvent";
const EVENT_SYNC: &str = "cuEventSynchronize";
const STREAM_SYNC: &str = "cuStreamSynchronize";

/// `path` is given a function to call once it is warm, and says whether all its bytes were right.
/// It must use exactly the `needed` waits, and fail without any one of them.
fn each_is_needed(gpu: fn() -> Gpu, needed: &[&str], path: impl Fn(&Gpu, &dyn Fn()) -> bool) {
    let (whole, all) = (gpu(), [STREAM_WAIT, EVENT_SYNC, STREAM_SYNC]);
    assert!(path(&whole, &|| all.iter().for_each(|wait| whole.set(&format!("calls {wait}"), 0))));
    let used = all.into_iter().filter(|wait| whole.get(&format!("calls {wait}")) > 0);
    assert_eq!(used.collect::<Vec<_>>(), needed);
    for wait in needed {
        let gpu = gpu();
        assert!(!path(&gpu, &|| gpu.set(&format!("drop {wait}"), 1)), "{wait} is not missed");
        // Faults are expected now.
        std::mem::forget(gpu);
    }
}

#[test]
fn batches_need_the_consumers_wait_and_the_rings() {
    let (_folder, mut options) = dataset(1000, Codec::Zstd, 100);
    options.objective = shardmill_loader::Objective::PrefixLm;
    let all = expected(&mut Loader::open(options.clone()).unwrap(), 50);
    each_is_needed(Gpu::new, &[STREAM_WAIT, EVENT_SYNC], |gpu, warm| {
        let (feed, streams) = (Feed::new(gpu.device()).unwrap(), [gpu.default_stream()]);
        let mut loader = Loader::open(options.clone()).unwrap();
        assert!(take(gpu, &mut loader, &feed, &streams, 1) == all[..1]);
        warm();
        take(gpu, &mut loader, &feed, &streams, 49) == all[1..]
    });
}

#[test]
fn a_snapshot_needs_its_wait_for_the_producer_and_for_the_copy() {
    let layouts = assortment();
    for later in [false, true] {
        each_is_needed(Gpu::new, &[STREAM_WAIT, EVENT_SYNC], |gpu, warm| {
            let (_folder, mut checkpoints) = checkpointer(Compression::None);
            let tensors = Tensor::all(gpu, &layouts, 1);
            checkpoints.save(1, lend(&tensors, later)).unwrap().wait().unwrap();
            warm();
            tensors.iter().for_each(|tensor| tensor.write(&contents(&tensor.layout, 2)));
            checkpoints.save(2, lend(&tensors, later)).unwrap().wait().unwrap();
            stored_is(&mut checkpoints, &layouts, 2)
        });
    }
}

#[test]
fn a_replicas_copy_needs_its_wait_for_the_producer_and_for_the_copy() {
    let layout = [strided("w", 4, &[100], 0, &[1])];
    each_is_needed(Gpu::new, &[STREAM_WAIT, STREAM_SYNC], |gpu, warm| {
        warm();
        let state = lend(&Tensor::all(gpu, &layout, 1), false);
        let shardmill_ckpt::Data::Device(memory) = &state.tensors[0].data else { return false };
        memory.read().unwrap() == contents(&layout[0], 1)[..400]
    });
}

fn loads(path: Path) -> impl Fn(&Gpu, &dyn Fn()) -> bool {
    move |gpu, warm| {
        // Every other tensor is loaded, which takes more reads and lanes than there are at once.
        let layout = |n| strided(&format!("{n}/w"), 4, &[5000], 0, &[1]);
        let layouts: Vec<_> = (0..40).map(layout).collect();
        let (_folder, mut checkpoints) = checkpointer(Compression::None);
        save_from_host(&mut checkpoints, &layouts, 1);
        let tensors = Tensor::all(gpu, &Vec::from_iter(layouts.into_iter().step_by(2)), 2);
        assert_eq!(load_into(&mut checkpoints, &tensors).unwrap().path, path);
        warm();
        tensors.iter().for_each(|tensor| tensor.write(&contents(&tensor.layout, 3)));
        let route = load_into(&mut checkpoints, &tensors).unwrap();
        route.path == path && tensors.iter().all(|tensor| tensor.holds(1))
    }
}

#[test]
fn a_load_needs_its_wait_for_the_last_user_for_each_lane_and_for_the_end() {
    each_is_needed(Gpu::new, &[STREAM_WAIT, EVENT_SYNC, STREAM_SYNC], loads(Path::Pinned));
}

#[test]
fn a_direct_load_needs_its_wait_for_the_last_user_for_its_block_and_for_the_hashes() {
    each_is_needed(Gpu::direct, &[STREAM_WAIT, EVENT_SYNC, STREAM_SYNC], loads(Path::Direct));
}
