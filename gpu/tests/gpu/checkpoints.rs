//! Snapshots of device memory, and loads into it, through pinned buffers.

use shardmill_ckpt::{
    Checkpointer, Compression, Dtype, Layout, Options, Part, Region, Source, State, Target,
};
use shardmill_gpu::Path;
use shardmill_testkit::{Faulty, Threads, scratch};

use crate::{double::Gpu, tensors::*};

#[test]
fn a_snapshot_holds_what_was_queued_before_it_and_nothing_after() {
    let (gpu, layouts) = (Gpu::new(), assortment());
    let (_folder, mut checkpoints) = checkpointer(Compression::None);
    for (step, later) in [(1, false), (2, true)] {
        let tensors = Tensor::all(&gpu, &layouts, step);
        let saving = checkpoints.save(step, lend(&tensors, later)).unwrap();
        if later {
            saving.wait_copied().unwrap();
        }
        tensors.iter().for_each(|tensor| tensor.write(&contents(&tensor.layout, 9)));
        gpu.finish(&gpu.default_stream());
        saving.wait().unwrap();
        assert!(stored_is(&mut checkpoints, &layouts, step));
    }
    assert_eq!(gpu.device().checkpoint_route().path, Path::Pinned);
    // The four lanes, and one chunk that both saves use.
    assert_eq!(gpu.get("calls cuMemHostRegister_v2"), 5);
}

#[test]
fn tensors_of_two_devices_and_the_host_give_the_same_pack_as_the_host_alone() {
    let (gpus, layouts) = ([Gpu::new(), Gpu::new()], assortment());
    let data: Vec<_> = layouts.iter().map(|layout| contents(layout, 1)).collect();
    let each = layouts.iter().zip(&data).zip(gpus.iter().cycle());
    let tensors: Vec<_> =
        each.map(|((layout, data), gpu)| Tensor::holding(gpu, layout, data)).collect();
    let packs = [vec![2, 5], Vec::from_iter(0..layouts.len())].map(|on_host| {
        let ((_folder, mut checkpoints), mut state) =
            (checkpointer(Compression::None), lend(&tensors, false));
        on_host.iter().for_each(|&n| state.tensors[n] = Source::new(layouts[n].clone(), &data[n]));
        checkpoints.save(1, state).unwrap().wait().unwrap();
        let checkpoint = checkpoints.history().open("main", None).unwrap();
        checkpoint.description().packs.iter().map(|pack| pack.hash).collect::<Vec<_>>()
    });
    assert_eq!(packs[0], packs[1]);
}

#[test]
fn a_state_larger_than_the_budget_streams_through_the_buffers() {
    let (gpu, (_folder, store), len) = (Gpu::new(), scratch(), 4u64 << 20);
    let options =
        Options { memory_budget: 256 << 20, codec: Compression::None, ..Options::default() };
    let mut checkpoints =
        Checkpointer::new(store, options, Box::new(shardmill_ckpt::Solo)).unwrap();
    // Its rows all share their memory, and are stored once.
    let (layout, mut row) = (strided("rows", 1, &[72, len], 0, &[0, 1]), vec![0; len as usize]);
    fastrand::Rng::with_seed(1).fill(&mut row);
    let tensors = [Tensor::holding(&gpu, &layout, &row)];
    checkpoints.save(1, lend(&tensors, true)).unwrap().wait().unwrap();
    assert!(gpu.get("pinned bytes") <= (256 + 64) << 20);
    let mut found = vec![0; len as usize];
    let parts = vec![Part::packed(Region(vec![71..72, 0..len]), 0)];
    let last = Target { layout: Layout { parts, ..layout }, memory: found.as_mut_slice().into() };
    load(&mut checkpoints, vec![last]).unwrap();
    assert!(found == row);
    checkpoints.free_buffers();
    assert!(gpu.get("calls cuMemHostUnregister") > 0);
    drop(checkpoints);
    gpu.until_freed("pinned bytes", 64 << 20);
}

#[test]
fn a_load_fills_strided_tensors_and_nothing_between_their_elements() {
    let (gpu, layouts) = (Gpu::new(), assortment());
    for codec in [Compression::None, Compression::Float] {
        let (_folder, mut checkpoints) = checkpointer(codec);
        save_from_host(&mut checkpoints, &layouts, 1);
        let tensors = Tensor::all(&gpu, &layouts, 2);
        let route = load_into(&mut checkpoints, &tensors).unwrap();
        let tried = codec == Compression::Float || route.reason.contains("this filesystem");
        assert!(route.path == Path::Pinned && tried, "{route}");
        assert!(tensors.iter().all(|tensor| tensor.holds(1)));
    }
}

/// One rank's box of a matrix, in its own packed memory.
pub fn shard(rows: std::ops::Range<u64>, columns: std::ops::Range<u64>) -> Layout {
    let parts = vec![Part::packed(Region(vec![rows, columns]), 0)];
    Layout { parts, ..Layout::whole("w", Dtype::new("float32", 4), &[400, 600]) }
}

#[test]
fn ranks_compare_their_replicas_and_reshard_from_rows_to_columns() {
    let (gpus, (_folder, store)) = ([Gpu::new(), Gpu::new()], scratch());
    // It is not known to be local, so the ranks pass on the tiles that both want.
    let store = Faulty::wrap(&store, |_, _| None);
    let rank = |(group, (gpu, rank)): (Threads, (&Gpu, u64))| {
        let mut checkpoints =
            Checkpointer::new(store.clone(), Options::default(), Box::new(group)).unwrap();
        let norm = strided("norm", 2, &[50, 3], 0, &[1, 50]);
        let different = Tensor::all(gpu, std::slice::from_ref(&norm), rank);
        let refusal = checkpoints.save(1, lend(&different, false)).err().unwrap().to_string();
        assert!(refusal.contains("different values under norm"), "{refusal}");
        let rows =
            Tensor::all(gpu, &[shard(200 * rank..200 * rank + 200, 0..600), norm.clone()], 1);
        checkpoints.save(1, lend(&rows, false)).unwrap().wait().unwrap();
        let columns = Tensor::all(gpu, &[shard(0..400, 299 * rank..299 + 301 * rank), norm], 2);
        load_into(&mut checkpoints, &columns).unwrap();
        assert!(columns.iter().all(|tensor| tensor.holds(1)));
    };
    std::thread::scope(|scope| {
        for each in Threads::group(2).into_iter().zip(gpus.iter().zip(0..)) {
            scope.spawn(move || rank(each));
        }
    });
}

#[test]
fn a_load_casts_and_refuses_tied_tensors_that_differ() {
    let (gpu, (_folder, mut checkpoints)) = (Gpu::direct(), checkpointer(Compression::None));
    let values = [1.5f32, -2.0, 3.25, 4.0].repeat(100);
    let (whole, data) = (|key| strided(key, 4, &[400], 0, &[1]), bytemuck::cast_slice(&values));
    // The second is cut into other tiles, so only its bytes on the device can tell it from the first.
    let halves = [0..200, 200..400].map(|side| Part::packed(Region(vec![side]), 1));
    let tensors = vec![
        Source::new(whole("a"), data),
        Source::new(Layout { parts: halves.into(), ..whole("b") }, data),
    ];
    checkpoints.save(1, State { tensors, ..State::default() }).unwrap().wait().unwrap();

    let wide = Tensor::all(&gpu, &["a", "b"].map(|key| strided(key, 8, &[400], 0, &[1])), 1);
    assert!(load_into(&mut checkpoints, &wide).unwrap().reason.contains("cast"));
    let widened: Vec<f64> = values.iter().map(|&value| value.into()).collect();
    assert!(wide[0].read().starts_with(bytemuck::cast_slice(&widened)));

    let tied = Tensor::all(&gpu, &[whole("a")], 1).remove(0);
    let both = vec![tied.target(), Target { layout: whole("b"), ..tied.target() }];
    assert!(load(&mut checkpoints, both).unwrap_err().to_string().contains("are one tensor"));
}

#[test]
fn a_wrong_first_copy_leads_to_plain_copies() {
    let layouts = assortment();
    for (first_loads, gpu) in [(false, Gpu::new()), (true, Gpu::new()), (true, Gpu::direct())] {
        let (_folder, mut checkpoints) = checkpointer(Compression::None);
        gpu.set("skip copy_strided", 1);
        if first_loads {
            save_from_host(&mut checkpoints, &layouts, 1);
        } else {
            let tensors = Tensor::all(&gpu, &layouts, 1);
            checkpoints.save(1, lend(&tensors, false)).unwrap().wait().unwrap();
            assert!(stored_is(&mut checkpoints, &layouts, 1));
        }
        let tensors = Tensor::all(&gpu, &layouts, 2);
        let route = load_into(&mut checkpoints, &tensors).unwrap();
        assert!(route.path == Path::Plain && route.reason.contains("differed"), "{route}");
        assert!(tensors.iter().all(|tensor| tensor.holds(1)));
    }
}

#[test]
fn a_failure_of_the_driver_fails_the_call_and_commits_nothing() {
    let (gpu, layouts) = (Gpu::new(), assortment());
    let (_folder, mut checkpoints) = checkpointer(Compression::None);
    save_from_host(&mut checkpoints, &layouts, 1);
    let tensors = Tensor::all(&gpu, &layouts, 2);
    for function in ["cuStreamWaitEvent", "cuLaunchKernel", "cuEventRecord", "cuEventSynchronize"] {
        let state = lend(&tensors, false);
        gpu.fail(function, 1);
        let saved = checkpoints.save(2, state).and_then(|saving| saving.wait());
        assert!(saved.unwrap_err().to_string().contains(function));
        assert!(load_into(&mut checkpoints, &tensors).unwrap_err().to_string().contains(function));
        gpu.set(&format!("fail {function}"), 0);
    }
    assert!(stored_is(&mut checkpoints, &layouts, 1));
}

#[test]
fn a_lack_of_memory_is_a_reason_for_a_slower_path() {
    let (gpu, layouts) = (Gpu::new(), assortment());
    gpu.fail("cuMemAlloc_v2", 2);
    let route = gpu.device().checkpoint_route();
    assert!(route.path == Path::Plain && route.reason.contains("OUT_OF_MEMORY"), "{route}");
    assert_eq!((gpu.get("device bytes"), gpu.get("pinned bytes")), (0, 0));
    gpu.set("fail cuMemAlloc_v2", 0);
    assert_eq!(gpu.device().checkpoint_route(), route);
    assert_eq!(gpu.device().prepare_checkpoints().path, Path::Pinned);
    assert_eq!(gpu.device().checkpoint_route().path, Path::Pinned);

    let (_folder, mut checkpoints) = checkpointer(Compression::None);
    gpu.fail("cuMemHostRegister_v2", 1);
    for (step, pinned) in [(1, 64 << 20), (2, 80 << 20)] {
        let tensors = Tensor::all(&gpu, &layouts, step);
        checkpoints.save(step, lend(&tensors, false)).unwrap().wait().unwrap();
        assert!(stored_is(&mut checkpoints, &layouts, step));
        assert_eq!(gpu.get("pinned bytes"), pinned);
        gpu.set("fail cuMemHostRegister_v2", 0);
    }
}
