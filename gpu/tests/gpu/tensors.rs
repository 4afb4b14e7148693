//! Tensors on the double's devices, and saving and loading them.

use std::{collections::HashMap, sync::Arc};

use shardmill_ckpt::{
    Checkpointer, Compression, DeviceMemory, Dtype, Layout, LoadOptions, Memory, Options, Part,
    Region, Replicas, Solo, Source, State, Target, Wanted,
};
use shardmill_gpu::{Route, parts::Allocation};
use shardmill_store::{Result, checksum};
use shardmill_testkit::scratch;
use tempfile::TempDir;

use crate::double::Gpu;

/// The bytes of a tensor's memory that are none of its elements.
const FILLER: u8 = 0x5a;

pub struct Tensor<'a> {
    pub gpu: &'a Gpu,
    pub layout: Layout,
    memory: Arc<Allocation>,
    len: usize,
}

/// A whole tensor that starts at element `start` of its memory.
pub fn strided(key: &str, item: u8, shape: &[u64], start: u64, strides: &[u64]) -> Layout {
    let name =
        HashMap::from([(1, "uint8"), (2, "bfloat16"), (4, "float32"), (8, "float64")])[&item];
    let parts = vec![Part { region: Region::whole(shape), start, strides: strides.into() }];
    Layout { parts, ..Layout::whole(key, Dtype::new(name, item), shape) }
}

pub fn packed(layout: &Layout) -> Layout {
    Layout::whole(&layout.header.key, layout.header.dtype.clone(), &layout.header.shape)
}

/// Some of each kind of copy.
pub fn assortment() -> Vec<Layout> {
    vec![
        strided("packed", 4, &[300, 400], 0, &[400, 1]),
        strided("transposed", 2, &[150, 310], 0, &[1, 150]),
        strided("columns", 2, &[200, 333], 7, &[1001, 1]),
        strided("bytes", 1, &[70_001], 3, &[1]),
        strided("every other", 8, &[999], 1, &[2]),
        strided("six axes", 4, &[2, 3, 2, 5, 3, 4], 0, &[1, 2, 6, 12, 60, 180]),
        strided("scalar", 4, &[], 0, &[]),
        strided("empty", 4, &[0, 3], 0, &[3, 1]),
    ]
}

/// The whole memory of a tensor, in which each element's bytes follow from `seed`, its key and
/// its index.
pub fn contents(layout: &Layout, seed: u64) -> Vec<u8> {
    let item = usize::from(layout.header.dtype.size);
    let reach = layout.parts.iter().map(Part::reach).max().unwrap_or(0) as usize;
    let mut memory = vec![FILLER; reach * item + 5];
    let first = checksum(seed, layout.header.key.as_bytes()) >> 1;
    let whole = Part::packed(Region::whole(&layout.header.shape), 0);
    for part in &layout.parts {
        let sides: Vec<_> = part.region.0.iter().zip(&part.strides).zip(&whole.strides).collect();
        for mut rest in 0..part.region.volume() {
            let (mut at, mut index) = (part.start, first);
            for ((side, stride), whole_stride) in &sides {
                let place = rest % (side.end - side.start);
                rest /= side.end - side.start;
                (at, index) = (at + place * *stride, index + (side.start + place) * *whole_stride);
            }
            let mixed = (index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            memory[at as usize * item..][..item].copy_from_slice(&mixed.to_be_bytes()[..item]);
        }
    }
    memory
}

impl<'a> Tensor<'a> {
    /// A tensor whose contents are still queued on the default stream.
    pub fn holding(gpu: &'a Gpu, layout: &Layout, data: &[u8]) -> Self {
        let memory = Arc::new(Allocation::new(gpu.device(), data.len()).unwrap());
        let tensor = Self { gpu, layout: layout.clone(), memory, len: data.len() };
        tensor.write(data);
        tensor
    }

    pub fn all(gpu: &'a Gpu, layouts: &[Layout], seed: u64) -> Vec<Self> {
        layouts.iter().map(|layout| Self::holding(gpu, layout, &contents(layout, seed))).collect()
    }

    pub fn write(&self, data: &[u8]) {
        self.gpu.write(&self.gpu.default_stream(), self.memory.address(), data);
    }

    /// What the default stream's next kernel would see.
    pub fn read(&self) -> Vec<u8> {
        self.gpu.finish(&self.gpu.default_stream());
        self.gpu.peek(self.memory.address(), self.len)
    }

    pub fn holds(&self, seed: u64) -> bool {
        self.read() == contents(&self.layout, seed)
    }

    pub fn target(&self) -> Target<'static> {
        let stream = self.gpu.default_stream();
        let memory = unsafe { Memory::on_device(&stream, self.memory.address(), self.len) };
        Target { layout: self.layout.clone(), memory }
    }
}

/// As the Python package lends them: with one event for each device.
pub fn lend(tensors: &[Tensor], later: bool) -> State<'static> {
    let mut events = HashMap::new();
    let source = |Tensor { gpu, layout, memory, len }: &Tensor| {
        let written =
            events.entry(gpu.0).or_insert_with(|| Arc::new(gpu.default_stream().mark().unwrap()));
        let lent = unsafe {
            DeviceMemory::new(memory.address(), *len, Arc::clone(written), Arc::clone(memory))
        };
        let data = lent.later(later).into_data(layout);
        Source { layout: layout.clone(), data, replicas: Replicas::Compare }
    };
    State { tensors: tensors.iter().map(source).collect(), ..State::default() }
}

pub fn checkpointer(codec: Compression) -> (TempDir, Checkpointer) {
    let ((folder, store), options) = (scratch(), Options { codec, ..Options::default() });
    (folder, Checkpointer::new(store, options, Box::new(Solo)).unwrap())
}

pub fn save_from_host(checkpoints: &mut Checkpointer, layouts: &[Layout], seed: u64) {
    let all: Vec<_> =
        layouts.iter().map(|layout| (packed(layout), contents(&packed(layout), seed))).collect();
    let tensors = all.iter().map(|(layout, data)| Source::new(layout.clone(), data)).collect();
    checkpoints.save(seed, State { tensors, ..State::default() }).unwrap().wait().unwrap();
}

pub fn load(checkpoints: &mut Checkpointer, tensors: Vec<Target>) -> Result<Option<Route>> {
    let wanted = Wanted { tensors, ..Wanted::default() };
    let options = LoadOptions { cast: true, ..LoadOptions::default() };
    Ok(checkpoints.load(&options, |_| Ok(wanted.clone()))?.unwrap().device_route().cloned())
}

pub fn load_into(checkpoints: &mut Checkpointer, tensors: &[Tensor]) -> Result<Route> {
    load(checkpoints, tensors.iter().map(Tensor::target).collect()).map(Option::unwrap)
}

/// Whether the latest checkpoint, as the host loads it, holds the elements of `seed`.
pub fn stored_is(checkpoints: &mut Checkpointer, layouts: &[Layout], seed: u64) -> bool {
    let layouts: Vec<_> = layouts.iter().map(packed).collect();
    let mut found: Vec<_> = layouts.iter().map(|layout| contents(layout, seed + 1)).collect();
    let each = layouts.iter().cloned().zip(&mut found);
    let targets = each.map(|(layout, data)| Target { layout, memory: data.as_mut_slice().into() });
    assert_eq!(load(checkpoints, targets.collect()), Ok(None));
    found.into_iter().eq(layouts.iter().map(|layout| contents(layout, seed)))
}
