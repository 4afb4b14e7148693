//! Index-valued tensors move between random layouts, element for element.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use fastrand::Rng;
use shardmill_ckpt::{
    Compression, Data, Dtype, Header, Layout, LoadOptions, Options, Part, Region, Replicas, Source,
    State, Target, Wanted,
};
use shardmill_testkit::{Faulty, Op, scratch};

use crate::ranks::{alone, job, options};

/// A block of memory, and the index that each of its elements should hold. `None` is padding.
struct Block {
    layout: Layout,
    indexes: Vec<Option<u64>>,
}

impl Block {
    fn new(header: &Header, parts: Vec<Part>) -> Self {
        let mut indexes = vec![None; parts.iter().map(Part::reach).max().unwrap_or(0) as usize];
        for part in &parts {
            for mut rest in 0..part.region.volume() {
                let (mut index, mut step, mut at) = (0, 1, part.start);
                for (d, side) in part.region.0.iter().enumerate().rev() {
                    let local = rest % (side.end - side.start);
                    rest /= side.end - side.start;
                    index += (side.start + local) * step;
                    step *= header.shape[d];
                    at += local * part.strides[d];
                }
                indexes[at as usize] = Some(index);
            }
        }
        Self { layout: Layout { header: header.clone(), parts }, indexes }
    }

    fn bytes(&self, padding: u8) -> Vec<u8> {
        let item = usize::from(self.layout.header.dtype.size);
        let element = |index: &Option<u64>| index.map_or([padding; 8], u64::to_le_bytes);
        self.indexes.iter().flat_map(|index| element(index).into_iter().take(item)).collect()
    }
}

/// A box with its dimensions in any order in memory, and gaps between them.
fn scattered(random: &mut Rng, region: Region) -> Part {
    let sizes: Vec<u64> = region.sizes().collect();
    let mut order: Vec<usize> = (0..sizes.len()).rev().collect();
    if random.u8(..3) == 0 {
        random.shuffle(&mut order);
    }
    let (mut strides, mut stride) = (vec![0; sizes.len()], 1);
    for d in order {
        strides[d] = stride;
        stride *= sizes[d] + u64::from(random.u8(..4) == 0);
    }
    Part { region, start: random.u64(..3), strides }
}

/// Cuts a box at random, into boxes, flat ranges and interleaved runs. Some are empty.
fn cut(random: &mut Rng, region: Region, depth: u32) -> Vec<Vec<Part>> {
    let (sizes, volume): (Vec<u64>, _) = (region.sizes().collect(), region.volume());
    let mut runs: Vec<_> = region.0.iter().map(|side| vec![side.clone()]).collect();
    if sizes.is_empty() || depth == 0 {
        return vec![vec![scattered(random, region)]];
    }
    let d = random.usize(..sizes.len());
    let side = region.0[d].clone();
    let mut edges = [(); 3].map(|()| random.u64(side.start..=side.end));
    edges.sort_unstable();
    let [a, b, c] = edges;
    match random.u8(..5) {
        0 => {
            let edge = random.u64(..=volume);
            let parts = |range| Part::flat(&sizes, range, 1);
            let placed = |range| parts(range).iter().flat_map(|part| part.spread(&runs)).collect();
            vec![placed(0..edge), placed(edge..volume + 3)]
        }
        1 => Vec::from([[side.start..a, b..c], [a..b, c..side.end]].map(|own| {
            let mut local = sizes.clone();
            local[d] = own.iter().map(|run| run.end - run.start).sum();
            runs[d] = own.into();
            scattered(random, Region::whole(&local)).spread(&runs)
        })),
        _ => {
            let mut half = |side| {
                let mut half = region.clone();
                half.0[d] = side;
                cut(random, half, depth - 1)
            };
            [half(side.start..b), half(b..side.end)].concat()
        }
    }
}

/// Each rank's blocks. Every piece goes to one rank, and may have replicas on others.
fn distribute(random: &mut Rng, headers: &[Header]) -> Vec<Vec<Block>> {
    let mut ranks: Vec<Vec<Block>> = (0..random.usize(1..=5)).map(|_| Vec::new()).collect();
    for header in headers {
        let depth = random.u32(..4);
        for parts in cut(random, Region::whole(&header.shape), depth) {
            let (owner, replicated) = (random.usize(..ranks.len()), random.bool());
            for (rank, blocks) in ranks.iter_mut().enumerate() {
                if rank == owner || replicated && random.bool() {
                    // Replicas need not lie alike in memory.
                    let own = match &parts[..] {
                        [only] if random.bool() => vec![scattered(random, only.region.clone())],
                        parts => parts.to_vec(),
                    };
                    blocks.push(Block::new(header, own));
                }
            }
        }
    }
    ranks
}

fn header(random: &mut Rng, number: usize) -> Header {
    let (name, size) = [("uint8", 1), ("bfloat16", 2), ("float32", 4), ("int64", 8)][number % 4];
    let dimensions = random.u32(..5);
    let longest = 1 << ([6, 20][usize::from(random.u8(..3) == 0)] / dimensions.max(1));
    let shape = (0..dimensions).map(|_| random.u64(..=longest)).collect();
    Header { key: format!("t{number}"), dtype: Dtype::new(name, size), shape }
}

#[test]
fn tensors_move_between_random_layouts() {
    for seed in 0..60 {
        let (random, (_folder, store)) = (&mut Rng::with_seed(seed), scratch());
        let headers: Vec<_> = (0..6).map(|number| header(random, number)).collect();
        let codec = [Compression::None, Compression::Float][seed as usize % 2];
        let (saved, loaded) = (distribute(random, &headers), distribute(random, &headers));

        let written = job(&store, &Options { codec, ..options() }, saved.len(), |rank| {
            let blocks = &saved[rank.index];
            let data: Vec<_> = blocks.iter().map(|block| block.bytes(rank.index as u8)).collect();
            let source = |(block, data): (&Block, _)| Source::new(block.layout.clone(), data);
            let tensors = blocks.iter().zip(data.iter().map(Vec::as_slice)).map(source).collect();
            let saving = rank.checkpoints.save(1, State { tensors, ..State::default() });
            saving.and_then(|saving| saving.wait()).map(|saved| saved.bytes)
        });
        let total = headers.iter().map(Header::bytes).sum();
        assert_eq!(written.into_iter().sum::<Result<u64, _>>(), Ok(total), "seed {seed}");

        let right = job(&store, &options(), loaded.len(), |rank| {
            let expected: Vec<_> = loaded[rank.index].iter().map(|b| b.bytes(0xAB)).collect();
            let mut data: Vec<_> = expected.iter().map(|bytes| vec![0xAB; bytes.len()]).collect();
            let tensors = loaded[rank.index].iter().zip(&mut data).map(|(block, data)| Target {
                layout: block.layout.clone(),
                memory: data.as_mut_slice().into(),
            });
            let wanted = Wanted { tensors: tensors.collect(), ..Wanted::default() };
            rank.checkpoints.load(&LoadOptions::default(), |_| Ok(wanted.clone()))?;
            Ok::<_, shardmill_store::Error>(data == expected)
        });
        assert_eq!(right, vec![Ok(true); loaded.len()], "seed {seed}");
    }
}

#[test]
fn a_load_of_columns_reads_little_else() {
    let (_folder, store) = scratch();
    let whole = Layout::whole("w", Dtype::new("float32", 4), &[1536, 2304]);
    let block = |rows, columns| {
        Block::new(&whole.header, vec![Part::packed(Region(vec![rows, columns]), 0)])
    };
    job(&store, &options(), 2, |rank| {
        let rows = block(768 * rank.index as u64..768 * (rank.index as u64 + 1), 0..2304);
        let data = rows.bytes(0);
        let tensors = vec![Source::new(rows.layout, &data)];
        rank.checkpoints.save(1, State { tensors, ..State::default() }).unwrap().wait().unwrap();
    });

    let read = Arc::new(AtomicU64::new(0));
    let counter = Arc::clone(&read);
    let counted = Faulty::wrap(&store, move |op, path| {
        if let (Op::Read(range), true) = (op, path.ends_with(".pack")) {
            counter.fetch_add(range.end - range.start, Relaxed);
        }
        None
    });
    let columns = block(0..1536, 576..1152);
    let mut data = vec![0; 1536 * 576 * 4];
    let checkpoint = alone(&counted, &options()).checkpoints.history().open("main", None).unwrap();
    let target = Target { layout: columns.layout.clone(), memory: data.as_mut_slice().into() };
    checkpoint.read(&[target]).unwrap();
    assert!(data == columns.bytes(0));
    assert_eq!(read.load(Relaxed), data.len() as u64);
}

#[test]
fn a_state_larger_than_the_budget_streams_through_it() {
    let (_folder, store) = scratch();
    let mut checkpoints =
        alone(&store, &Options { memory_budget: 256 << 20, ..options() }).checkpoints;
    let numbers: Vec<u64> = (0..20 << 20).collect();
    let data = shardmill_store::Bytes::copy_from_slice(bytemuck::cast_slice(&numbers));
    let layout = |key| Layout::whole(key, Dtype::new("int64", 8), &[numbers.len() as u64 - 1]);
    // The second save meets tiles that it already has, and holds them while it decides.
    for step in 1..=2 {
        let lent = data.slice(8..);
        let later = Data::Later(Arc::new(move || Ok(lent.clone())));
        let tensors = vec![
            Source::new(layout("now"), &data),
            Source { layout: layout("later"), data: later, replicas: Replicas::Trust(0) },
        ];
        checkpoints.save(step, State { tensors, ..State::default() }).unwrap();
    }
    checkpoints.wait().unwrap();
    let checkpoint = checkpoints.history().open("main", Some(2)).unwrap();
    let mut loaded = vec![0u64; numbers.len() - 1];
    for (key, first) in [("now", 0), ("later", 1)] {
        let memory = bytemuck::cast_slice_mut::<_, u8>(&mut loaded).into();
        checkpoint.read(&[Target { layout: layout(key), memory }]).unwrap();
        assert!(loaded == numbers[first..][..loaded.len()]);
    }
}

#[test]
fn boxes_that_leave_a_gap_overlap_or_disagree_are_never_committed() {
    for (second, size, message) in
        [(5..8, 8, "leave a gap in w"), (3..7, 8, "or overlap"), (4..9, 9, "on rank 1; declare")]
    {
        let (_folder, store) = scratch();
        for outcome in job(&store, &options(), 2, |rank| {
            let (side, size) = if rank.index == 0 { (0..4, 8) } else { (second.clone(), size) };
            let mut layout = Layout::whole("w", Dtype::new("uint8", 1), &[size]);
            layout.parts[0].region.0[0] = side;
            let tensors = vec![Source::new(layout, &[1; 8])];
            rank.checkpoints.save(1, State { tensors, ..State::default() })?.wait()
        }) {
            assert!(outcome.unwrap_err().to_string().contains(message), "{message}");
        }
        assert!(crate::ranks::steps(&store).is_empty());
    }
}
