//! Batches that are made on the device.

use bytemuck::cast_slice;
use shardmill_gpu::{Path, Stream, parts::Allocation};
use shardmill_loader::{
    Batch, ContextLayout, Fed, Feed, Loader, LoaderOptions, Objective, Packing, Source,
};
use shardmill_shards::{Codec, Layout, Origin, TokenizerInfo, Writer};
use shardmill_testkit::scratch;
use tempfile::TempDir;

use crate::double::Gpu;

/// Documents with loss masks, in several shards of small frames. Ids are as wide as `vocab` needs.
pub fn dataset(vocab: u32, codec: Codec, frame_tokens: u64) -> (TempDir, LoaderOptions) {
    let ((folder, store), mut rng) = (scratch(), fastrand::Rng::with_seed(vocab.into()));
    let words = [(0, "<eos>"), (vocab - 1, "last")];
    let tokenizer =
        TokenizerInfo { eos: Some(0), pad: Some(7), ..TokenizerInfo::new("ids", "", words) };
    let sources = vec![Source::new(store.location(), 1.0)];
    let layout = Layout { codec, shard_tokens: 2500, frame_tokens };
    let mut writer = Writer::create(store, tokenizer, Vec::new(), layout).unwrap();
    let mut batch = writer.batch();
    for row in 1..=150 {
        let ids: Vec<u32> = (0..rng.u32(1..90)).map(|_| vocab - 1 - rng.u32(..40)).collect();
        let prompt = rng.usize(..6);
        let mask: Vec<bool> = (0..ids.len()).map(|at| at >= prompt && at % 17 != 9).collect();
        batch.push(&ids, Some(&mask), Origin::new("made-up", row)).unwrap();
    }
    writer.write(&batch).unwrap();
    writer.commit(Default::default()).unwrap();
    let global_batch_size = 6.into();
    (folder, LoaderOptions { sources, seq_len: 48, global_batch_size, ..LoaderOptions::default() })
}

type Arrays = Vec<(&'static str, Vec<u8>)>;

fn arrays(batch: &Batch) -> Arrays {
    let bytes = |name, bytes: Option<&[u8]>| bytes.map(|bytes| (name, bytes.to_vec()));
    let all = [
        bytes("step", Some(cast_slice(&[batch.step, batch.max_seqlen.unwrap_or(0)]))),
        bytes("input_ids", Some(cast_slice(&batch.input_ids))),
        bytes("targets", Some(cast_slice(&batch.targets))),
        bytes("loss_tokens", Some(&batch.loss_tokens.to_le_bytes())),
        bytes("position_ids", batch.position_ids.as_deref().map(cast_slice)),
        bytes("segment_ids", batch.segment_ids.as_deref().map(cast_slice)),
        bytes("cu_seqlens", batch.cu_seqlens.as_deref().map(cast_slice)),
        bytes("prefix_mask", batch.prefix_mask.as_deref().map(cast_slice)),
        bytes("attention_mask", batch.attention_mask.as_deref().map(cast_slice)),
        bytes("decoder_input_ids", batch.decoder_input_ids.as_deref().map(cast_slice)),
    ];
    all.into_iter().flatten().collect()
}

/// Takes `steps` batches as a training loop would, and looks at none of them before it has all.
pub fn take(
    gpu: &Gpu,
    loader: &mut Loader,
    feed: &Feed,
    streams: &[Stream],
    steps: usize,
) -> Vec<Arrays> {
    let mut held = Vec::new();
    for stream in streams.iter().cycle().take(steps) {
        let Some(fed) = loader.next_on(feed) else { break };
        held.push(match fed.unwrap() {
            Fed::Host(batch) => (arrays(&batch), Vec::new()),
            Fed::Device(mut batch) => {
                let each = batch.arrays().iter().cloned();
                let memory =
                    each.map(|array| (Allocation::new(gpu.device(), array.bytes).unwrap(), array));
                let memory: Vec<_> = memory.collect();
                let addresses: Vec<_> = memory.iter().map(|(memory, _)| memory.address()).collect();
                unsafe { batch.copy_to(stream, &addresses).unwrap() };
                let counts = cast_slice(&[batch.step, batch.max_seqlen.unwrap_or(0)]).to_vec();
                (vec![("step", counts)], memory)
            }
        });
    }
    streams.iter().for_each(|stream| gpu.finish(stream));
    let read = |(mut all, memory): (Arrays, Vec<(Allocation, shardmill_loader::DeviceArray)>)| {
        all.extend(
            memory
                .iter()
                .map(|(memory, array)| (array.name, gpu.peek(memory.address(), array.bytes))),
        );
        all
    };
    held.into_iter().map(read).collect()
}

pub fn expected(loader: &mut Loader, steps: usize) -> Vec<Arrays> {
    loader.take(steps).map(|batch| arrays(&batch.unwrap())).collect()
}

/// Compares a pass on the device with one on the CPU, and gives the feed.
pub fn compare(gpu: &Gpu, options: &LoaderOptions, steps: usize) -> Feed {
    let [mut on_device, mut on_host] = [(); 2].map(|()| {
        let mut loader = Loader::open(options.clone()).unwrap();
        loader.mask_documents(None, &Vec::from_iter((3..150).step_by(4)), Some(3)).unwrap();
        loader
    });
    let feed = Feed::new(gpu.device()).unwrap();
    let streams = [gpu.default_stream(), Stream::new(gpu.device()).unwrap()];
    let found = take(gpu, &mut on_device, &feed, &streams, steps);
    assert!(found == expected(&mut on_host, steps), "{options:?}");
    let counts = |loader: &Loader| {
        let stats = loader.stats();
        (stats.batches, stats.tokens, stats.padding_tokens, stats.truncated_tokens, loader.state())
    };
    assert_eq!(counts(&on_device), counts(&on_host));
    feed
}

/// Every packing of the causal objective, whole and sliced, with a last batch that is padded.
pub fn causal_modes(base: &LoaderOptions) -> Vec<LoaderOptions> {
    let mut all = Vec::new();
    for packing in [Packing::Concat, Packing::BestFit, Packing::None] {
        for document_masks in [false, true] {
            let global_batch_size = 23.into();
            let whole = LoaderOptions {
                packing,
                document_masks,
                epochs: Some(1),
                global_batch_size,
                ..base.clone()
            };
            let context_layout =
                if document_masks { ContextLayout::Zigzag } else { ContextLayout::Contiguous };
            all.push(LoaderOptions {
                context_rank: 1,
                context_size: 3,
                context_layout,
                ..whole.clone()
            });
            all.push(whole);
        }
    }
    all
}

#[test]
fn the_kernel_expands_every_packing_and_width_as_the_cpu_does() {
    let gpu = Gpu::new();
    for (vocab, every) in [(1000, 1), (1 << 20, 5), (1 << 25, 5)] {
        let (_folder, options) = dataset(vocab, Codec::Zstd, 100);
        for options in causal_modes(&options).into_iter().step_by(every) {
            assert_eq!(compare(&gpu, &options, 20).route().path, Path::Pinned);
        }
    }
}

#[test]
fn the_other_objectives_are_copied_whole() {
    let (gpu, (_folder, base)) = (Gpu::new(), dataset(1000, Codec::Zstd, 100));
    gpu.set("skip expand", 1);
    for objective in [Objective::PrefixLm, Objective::SpanCorruption, Objective::Ul2] {
        for (encoder_decoder, packing) in [(false, Packing::BestFit), (true, Packing::Concat)] {
            let document_masks = objective == Objective::PrefixLm && encoder_decoder;
            let options = LoaderOptions {
                objective,
                encoder_decoder,
                packing,
                document_masks,
                ..base.clone()
            };
            assert_eq!(compare(&gpu, &options, 12).route().path, Path::Pinned);
        }
    }
}

#[test]
fn the_ring_stops_growing_follows_a_ramp_and_is_freed() {
    let (gpu, (_folder, options)) = (Gpu::new(), dataset(1000, Codec::Zstd, 100));
    let global_batch_size = shardmill_loader::Schedule::Steps(vec![(1, 2), (20, 90)]);
    drop(compare(&gpu, &LoaderOptions { global_batch_size, ..options }, 120));
    assert!(gpu.get("calls cuMemHostRegister_v2") < 40);
    assert_eq!(gpu.get("calls cuMemFree_v2") + gpu.get("calls cuMemHostUnregister"), 0);
    gpu.until_freed("pinned bytes", 0);
    gpu.until_freed("device bytes", 0);
}

#[test]
fn a_loader_seeks_and_changes_between_the_device_and_the_host() {
    let (gpu, (_folder, options)) = (Gpu::new(), dataset(1000, Codec::Zstd, 100));
    let all = expected(&mut Loader::open(options.clone()).unwrap(), 9);
    let (mut loader, feed) = (Loader::open(options).unwrap(), Feed::new(gpu.device()).unwrap());
    let streams = [gpu.default_stream()];
    assert!(take(&gpu, &mut loader, &feed, &streams, 3) == all[..3]);
    assert!(arrays(&loader.batch_at(8).unwrap()) == all[7]);
    assert!(expected(&mut loader, 2) == all[3..5]);
    loader.seek(2).unwrap();
    assert!(take(&gpu, &mut loader, &feed, &streams, 8) == all[1..]);
}

#[test]
fn a_wrong_first_batch_leads_to_plain_copies() {
    let (_folder, options) = dataset(1000, Codec::Zstd, 100);
    for kernel in ["skip expand", "skip copy_strided"] {
        let gpu = Gpu::new();
        gpu.set(kernel, 1);
        let route = compare(&gpu, &options, 10).route();
        assert!(
            route.path == Path::Plain && route.reason.contains("differed from the CPU's"),
            "{route}"
        );
    }
}

#[test]
fn a_failure_of_the_driver_in_the_background_leads_to_plain_copies() {
    let (_folder, options) = dataset(1000, Codec::Zstd, 100);
    let calls = ["cuMemHostRegister_v2", "cuEventCreate", "cuMemcpyHtoDAsync_v2", "cuEventQuery"];
    for function in calls {
        let gpu = Gpu::new();
        gpu.fail(function, 3);
        let route = compare(&gpu, &options, 30).route();
        assert!(route.path == Path::Plain && route.reason.contains(function), "{route}");
    }
}
