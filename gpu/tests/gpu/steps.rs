//! Once training has begun, the host neither waits for the device nor allocates on it.

use shardmill_ckpt::{Checkpointer, Compression, MIN_MEMORY_BUDGET, Options};
use shardmill_gpu::{Path, Stream, parts::Allocation};
use shardmill_loader::{DeviceBatch, Fed, Feed, Loader};
use shardmill_shards::Codec;
use shardmill_testkit::{Threads, scratch};

use crate::{batches::dataset, double::Gpu, tensors::*};

/// A loader with document masks, and room on the device for the arrays of one batch.
struct Training {
    loader: Loader,
    feed: Feed,
    room: Allocation,
    _folder: tempfile::TempDir,
}

impl Training {
    const ARRAY_BYTES: usize = 4096;

    fn new(gpu: &Gpu) -> Self {
        let (_folder, mut options) = dataset(1000, Codec::Zstd, 100);
        options.document_masks = true;
        let room = Allocation::new(gpu.device(), 8 * Self::ARRAY_BYTES).unwrap();
        let (loader, feed) = (Loader::open(options).unwrap(), Feed::new(gpu.device()).unwrap());
        Self { loader, feed, room, _folder }
    }

    fn step(&mut self, stream: &Stream) -> shardmill_store::Result<Box<DeviceBatch>> {
        let Some(Ok(Fed::Device(mut batch))) = self.loader.next_on(&self.feed) else {
            unreachable!("{}", self.feed.route())
        };
        let address = |n| self.room.address() + (n * Self::ARRAY_BYTES) as u64;
        let addresses = Vec::from_iter((0..batch.arrays().len()).map(address));
        unsafe { batch.copy_to(stream, &addresses).map(|()| batch) }
    }
}

#[test]
fn batches_after_the_first_cost_no_wait_and_no_memory() {
    let gpu = Gpu::new();
    let (mut training, stream) = (Training::new(&gpu), gpu.default_stream());
    training.step(&stream).unwrap();
    let before = gpu.memory_calls();
    for _ in 0..100 {
        let batch = training.step(&stream).unwrap();
        let on_host = training.loader.batch_at(batch.step).unwrap();
        assert_eq!(
            (batch.loss_tokens, &batch.cu_seqlens),
            (on_host.loss_tokens, &on_host.cu_seqlens)
        );
    }
    assert_eq!((gpu.get("host waits"), gpu.memory_calls()), (0, before));
}

#[test]
fn dropping_a_loader_does_not_wait_for_the_consumers_stream() {
    let gpu = Gpu::new();
    let mut training = Training::new(&gpu);
    (0..3).for_each(|_| drop(training.step(&gpu.default_stream()).unwrap()));
    drop(training);
    assert_eq!(gpu.get("host waits"), 0);
}

#[test]
fn a_loader_for_each_validation_reuses_the_memory_of_the_last() {
    let gpu = Gpu::new();
    let mut one = 0;
    for _ in 0..8 {
        Training::new(&gpu).step(&gpu.default_stream()).unwrap();
        one = if one == 0 { gpu.get("device bytes") } else { one };
    }
    // A loader's threads may still hold its ring when the next one starts.
    assert!(gpu.get("device bytes") <= 4 * one);
    assert_eq!(gpu.get("calls cuMemFree_v2") + gpu.get("calls cuMemHostUnregister"), 0);
}

#[test]
fn an_overlapped_save_after_a_reserve_costs_no_wait_and_no_memory() {
    let (gpu, (_folder, mut checkpoints)) = (Gpu::new(), checkpointer(Compression::None));
    // Its rows share their memory, and fill more chunks than the smallest budget has.
    let layout = strided("rows", 1, &[72, 4 << 20], 0, &[0, 1]);
    let tensors = [Tensor::holding(&gpu, &layout, &vec![1; 4 << 20])];
    checkpoints.reserve_on(Some(gpu.0), 72 * (4 << 20));
    let before = gpu.memory_calls();
    checkpoints.save(1, lend(&tensors, true)).unwrap().wait().unwrap();
    assert_eq!((gpu.get("host waits"), gpu.memory_calls()), (0, before));
    assert_eq!(gpu.device().checkpoint_route().path, Path::Pinned);
}

#[test]
fn of_several_ranks_none_leaves_a_copy_that_waits_for_storage_to_the_next_step() {
    let (gpu, (_folder, store)) = (Gpu::new(), scratch());
    let layout = strided("rows", 1, &[72, 4 << 20], 0, &[0, 1]);
    let tensors = [Tensor::holding(&gpu, &layout, &vec![1; 4 << 20])];
    let save = |group: Threads, tensors: &[Tensor]| {
        let (codec, memory_budget) = (Compression::None, MIN_MEMORY_BUDGET);
        let options = Options { codec, memory_budget, ..Options::default() };
        let mut checkpoints = Checkpointer::new(store.clone(), options, Box::new(group)).unwrap();
        let saving = checkpoints.save(1, lend(tensors, true)).unwrap();
        // It has two chunks more than buffers, so at least two have been copied by now.
        let pinned = gpu.get("pinned bytes");
        saving.wait().unwrap();
        pinned
    };
    let mut groups = Threads::group(2);
    let (second, first) = (groups.remove(1), groups.remove(0));
    std::thread::scope(|scope| {
        scope.spawn(|| save(second, &[]));
        // The mover has 64 MiB of its own.
        assert!(save(first, &tensors) >= (64 + 32) << 20);
    });
}

#[test]
fn a_capture_is_left_alone_by_the_background_and_refused_by_the_calls() {
    let (gpu, layouts) = (Gpu::new(), assortment());
    let (_folder, mut checkpoints) = checkpointer(Compression::None);
    save_from_host(&mut checkpoints, &layouts, 1);
    let (captured, other) = (gpu.default_stream(), Stream::new(gpu.device()).unwrap());
    let (mut training, tensors) = (Training::new(&gpu), Tensor::all(&gpu, &layouts, 2));
    training.step(&captured).unwrap();
    let state = lend(&tensors, true);
    let (_other_folder, mut unclosed) = checkpointer(Compression::None);
    unclosed.pin_buffers(gpu.0, 0);

    // The double counts a fault for any work on that stream, and for any free.
    gpu.set("capturing", 1);
    checkpoints.save(2, state).unwrap().wait().unwrap();
    (0..30).for_each(|_| drop(training.step(&other).unwrap()));
    let load = load_into(&mut checkpoints, &tensors).err();
    for refusal in [training.step(&captured).err(), captured.mark().err(), load] {
        assert!(refusal.unwrap().to_string().contains("outside the capture"));
    }
    // Python's collector may drop anything at any time.
    drop((training, unclosed));
    gpu.set("capturing", 0);
    assert!(stored_is(&mut checkpoints, &layouts, 2));
}
