//! GPUDirect Storage.

use shardmill_ckpt::Compression;
use shardmill_gpu::{
    Path,
    parts::{Digest, Direct, Request},
    probe,
};
use shardmill_loader::{Feed, Loader, LoaderOptions, Objective};
use shardmill_shards::Codec;
use shardmill_store::{ErrorKind, Hash, block_on, checksum, put};
use shardmill_testkit::{flip_bit, scratch};

use crate::{
    batches::{causal_modes, compare, dataset},
    checkpoints::shard,
    double::Gpu,
    tensors::*,
};

#[test]
fn the_kernels_hash_as_the_host_does_at_every_length_and_alignment() {
    let (gpu, (_folder, store), mut rng) = (Gpu::direct(), scratch(), fastrand::Rng::with_seed(1));
    let mut data = vec![0; (4 << 20) + 100];
    rng.fill(&mut data);
    block_on(put(&*store, "data", data.clone().into())).unwrap();
    let mut hashes = Vec::new();
    for len in (0..2200).chain([4095, 4096, 4097, 65_536, 4 << 20]) {
        for digest in [Digest::Wide, Digest::Seeded(rng.u64(..))] {
            let start = rng.u64(5..100);
            hashes.push((start..start + len, digest));
        }
    }
    let on_host = |(part, digest): &(std::ops::Range<u64>, Digest)| {
        let bytes = &data[part.start as usize..part.end as usize];
        if let Digest::Seeded(seed) = digest {
            checksum(*seed, bytes).into()
        } else {
            Hash::of(bytes).0
        }
    };
    let expected: Vec<u128> = hashes.iter().map(on_host).collect();
    let (path, bytes) = (Direct::path(&*store, "data").unwrap(), 5..data.len() as u64);
    let request = Request { path, bytes, hashes, back: vec![9..9, 11..400] };
    let arrived = block_on(Direct::new(gpu.device(), 8 << 20).unwrap().read(request)).unwrap();
    assert!(arrived.hashes == expected);
    assert_eq!(arrived.back, [&[][..], &data[11..400]]);
}

#[test]
fn memory_for_reads_is_used_again_and_its_lack_stops_nothing() {
    let (gpu, (_folder, store)) = (Gpu::direct(), scratch());
    block_on(put(&*store, "data", vec![1; 2 << 20].into())).unwrap();
    let direct = Direct::new(gpu.device(), 2 << 20).unwrap();
    let read = |len: u64| {
        let path = Direct::path(&*store, "data")?;
        block_on(direct.read(Request { path, bytes: 0..len, hashes: Vec::new(), back: Vec::new() }))
    };
    let [first, second, third] = [600 << 10; 3].map(|len| read(len).unwrap());
    assert!(read(600 << 10).is_err() && direct.stopped().is_none());
    drop((first, third, second));
    assert!(read(2 << 20).is_ok());
    drop(direct);
    gpu.until_freed("device bytes", 0);
}

#[test]
fn uncompressed_tiles_never_pass_through_the_host() {
    let (gpu, mut layouts) = (Gpu::direct(), assortment());
    let (_folder, mut checkpoints) = checkpointer(Compression::None);
    layouts.push(shard(17..333, 5..401));
    save_from_host(&mut checkpoints, &layouts, 1);
    let tensors = Tensor::all(&gpu, &layouts, 2);
    assert_eq!(load_into(&mut checkpoints, &tensors).unwrap().path, Path::Direct);
    assert!(tensors.iter().all(|tensor| tensor.holds(1)));
    assert_eq!(gpu.get("calls cuMemcpyHtoDAsync_v2"), 0);
}

#[test]
fn a_few_bytes_that_could_be_read_directly_are_not() {
    let (gpu, scalar) = (Gpu::direct(), strided("step", 4, &[], 0, &[]));
    let (_folder, mut checkpoints) = checkpointer(Compression::None);
    let large = |item| strided("w", item, &[5000], 0, &[1]);
    save_from_host(&mut checkpoints, &[scalar.clone(), large(4)], 1);
    let tensors = Tensor::all(&gpu, &[scalar, large(8)], 2);
    assert_eq!(load_into(&mut checkpoints, &tensors).unwrap().path, Path::Pinned);
    assert!(tensors[0].holds(1) && gpu.get("direct reads") == 0);
}

#[test]
fn a_damaged_tile_is_named_and_never_reaches_its_tensor() {
    let (gpu, layouts) = (Gpu::direct(), [strided("w", 4, &[5000], 0, &[1])]);
    let (folder, mut checkpoints) = checkpointer(Compression::None);
    save_from_host(&mut checkpoints, &layouts, 1);
    let checkpoint = checkpoints.history().open("main", None).unwrap();
    flip_bit(folder.path().join(&checkpoint.description().packs[0].path), 9000);
    let tensors = Tensor::all(&gpu, &layouts, 2);
    let error = load_into(&mut checkpoints, &tensors).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Damaged && error.to_string().contains("w[0:5000]"),
        "{error}"
    );
    assert!(tensors[0].holds(2) && gpu.get("direct reads") == 1);
}

/// Ways in which direct reads do not work, each with a word from the reason that is given.
const TROUBLES: [(&str, &str); 3] = [
    ("compatible", "compatibility mode"),
    ("garble", "checksum"),
    ("skip hash_blocks", "checksum"),
];

#[test]
fn where_direct_reads_fail_the_pinned_path_runs_and_says_why() {
    let ((_folder, mut checkpoints), layouts) = (checkpointer(Compression::None), assortment());
    let (_data, options) = dataset(1000, Codec::None, 500);
    save_from_host(&mut checkpoints, &layouts, 1);
    for (trouble, word) in TROUBLES {
        let gpu = Gpu::direct();
        gpu.set(trouble, 1);
        let tensors = Tensor::all(&gpu, &layouts, 2);
        for route in
            [load_into(&mut checkpoints, &tensors).unwrap(), compare(&gpu, &options, 9).route()]
        {
            assert!(
                route.path == Path::Pinned && route.reason.contains(word),
                "{trouble}: {route}"
            );
        }
        assert!(tensors.iter().all(|tensor| tensor.holds(1)));
    }
}

#[test]
fn the_probe_trusts_only_a_direct_read_that_gives_the_right_bytes() {
    let (gpu, (_folder, store)) = (Gpu::direct(), scratch());
    block_on(put(&*store, "data", vec![3; 10_000].into())).unwrap();
    let path = || block_on(async { Ok(probe(gpu.device(), &*store, "data").await.path) }).unwrap();
    assert_eq!(path(), Path::Direct);
    for (trouble, _) in TROUBLES {
        gpu.set(trouble, 1);
        assert_eq!(path(), Path::Pinned);
        gpu.set(trouble, 0);
    }
}

#[test]
fn a_filesystem_that_is_refused_costs_no_device_memory() {
    let (gpu, (_folder, options)) = (Gpu::new(), dataset(1000, Codec::None, 500));
    let feed = compare(&gpu, &options, 3);
    assert!(feed.route().reason.contains("this filesystem"), "{}", feed.route());
    assert!(gpu.get("device bytes") < 16 << 20);
}

#[test]
fn a_read_that_misses_its_deadline_is_left_behind_and_keeps_its_memory() {
    let (gpu, (_folder, store)) = (Gpu::direct(), scratch());
    block_on(put(&*store, "data", vec![3; 10_000].into())).unwrap();
    let direct = Direct::new(gpu.device(), 2 << 20).unwrap();
    let path = Direct::path(&*store, "data").unwrap();
    let request = Request { path, bytes: 0..10_000, hashes: Vec::new(), back: Vec::new() };
    gpu.set("stall", 1);
    // The paused clock jumps to the deadline once this thread has nothing left to do.
    let stalled = async { gpu.until("stalled", |reads| reads > 0) };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let (read, ()) = runtime.block_on(async { tokio::join!(direct.read(request), stalled) });
    assert!(read.is_err() && direct.stopped().is_some_and(|why| why.contains("took more than")));

    drop(direct);
    assert_eq!(gpu.get("device bytes"), 2 << 20);
    gpu.set("stall", 0);
    gpu.until_freed("device bytes", 0);
    assert_eq!(gpu.get("direct reads"), 1);
}

#[test]
fn uncompressed_frames_are_expanded_from_where_they_were_read() {
    let gpu = Gpu::direct();
    // The last frames of some shards are too short for the kernel's hash, and small ones all are.
    for (vocab, frame_tokens, every) in [(1000, 20, 5), (1 << 20, 301, 1)] {
        let (_folder, options) = dataset(vocab, Codec::None, frame_tokens);
        for options in causal_modes(&options).into_iter().step_by(every) {
            let route = compare(&gpu, &options, 20).route();
            assert_eq!(route.path, Path::Direct, "{route}");
        }
    }
}

#[test]
fn frames_that_the_host_needs_go_through_it() {
    let gpu = Gpu::direct();
    let (_folder, options) = dataset(1 << 25, Codec::Zstd, 2500);
    assert!(compare(&gpu, &options, 5).route().reason.contains("compressed"));
    let (_folder, options) = dataset(1000, Codec::None, 500);
    let options = LoaderOptions { objective: Objective::Ul2, ..options };
    assert!(compare(&gpu, &options, 5).route().reason.contains("objective"));
    assert_eq!(gpu.get("direct reads"), 0);
}

#[test]
fn frames_on_the_device_still_serve_after_a_change_to_plain_copies() {
    let (gpu, (_folder, options)) = (Gpu::direct(), dataset(1000, Codec::None, 500));
    gpu.fail("cuMemcpyHtoDAsync_v2", 12);
    assert_eq!(compare(&gpu, &options, 40).route().path, Path::Plain);
    assert!(gpu.get("direct reads") > 0);
}

#[test]
fn a_damaged_frame_is_an_error_that_names_its_file() {
    let (gpu, (folder, options)) = (Gpu::direct(), dataset(1000, Codec::None, 500));
    let mut loader = Loader::open(LoaderOptions { shuffle: false, ..options }).unwrap();
    let file = loader.datasets()[0].manifest().shards[0].file.path.clone();
    flip_bit(folder.path().join(&file), 500);
    let error = loader.next_on(&Feed::new(gpu.device()).unwrap()).unwrap().unwrap_err();
    assert!(error.kind() == ErrorKind::Damaged && error.to_string().contains(&file), "{error}");
}
