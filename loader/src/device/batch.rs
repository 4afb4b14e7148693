//! One batch in a slot of the ring: what is uploaded, and then what the kernel makes of that.

use std::{fmt, sync::Arc};

use bytemuck::{bytes_of, cast_slice};
use shardmill_gpu::{
    Stream,
    parts::{Expansion, Ring, Slot, Span, Strided},
};
use shardmill_store::{Error, Result};

use super::{frames::DeviceExtent, spans::Narrow};
use crate::{Array, Batch, NO_LOSS, batch::Line, options::require};

/// The copy kernel is fastest from multiples of this.
const ALIGN: usize = 16;

/// A batch on a GPU, in memory that the loader uses again. [`copy_to`](Self::copy_to) moves it into
/// the caller's, which then may be held for ever and used on any stream.
pub struct DeviceBatch {
    /// Its place in the order, from 1.
    pub step: u64,
    /// The host's copy of that array.
    pub loss_tokens: u64,
    /// With document masks: the host's copy of that array.
    pub cu_seqlens: Option<Vec<i32>>,
    /// With document masks: the longest segment.
    pub max_seqlen: Option<u64>,
    arrays: Vec<DeviceArray>,
    slot: Slot,
}

/// One of the fields of a [`Batch`], on the device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceArray {
    /// The field's name.
    pub name: &'static str,
    /// `int64`, `int32` or `bool`.
    pub dtype: &'static str,
    /// It is in row-major order. A count has no dimensions.
    pub shape: Vec<usize>,
    /// Its size.
    pub bytes: usize,
    /// In the slot.
    offset: usize,
}

impl DeviceArray {
    fn new(name: &'static str, (dtype, item): (&'static str, usize), shape: &[usize]) -> Self {
        let bytes = item * shape.iter().product::<usize>();
        Self { name, dtype, shape: shape.into(), bytes, offset: 0 }
    }
}

/// A batch's arrays, and their bytes. Matrices that have no rows get `shape`.
fn arrays_of(batch: &Batch, shape: Option<[usize; 2]>) -> Vec<(DeviceArray, &[u8])> {
    fn matrix<'a, T: bytemuck::NoUninit>(
        (name, dtype): (&'static str, &'static str),
        array: Option<&'a Array<T>>,
        shape: Option<[usize; 2]>,
    ) -> Option<(DeviceArray, &'a [u8])> {
        let shape = shape.unwrap_or(array?.shape());
        Some((DeviceArray::new(name, (dtype, size_of::<T>()), &shape), cast_slice(array?)))
    }
    let bounds = |bounds: &[i32]| DeviceArray::new("cu_seqlens", ("int32", 4), &[bounds.len()]);
    let all = [
        matrix(("input_ids", "int64"), Some(&batch.input_ids), shape),
        matrix(("targets", "int64"), Some(&batch.targets), shape),
        Some((DeviceArray::new("loss_tokens", ("int64", 8), &[]), bytes_of(&batch.loss_tokens))),
        matrix(("position_ids", "int64"), batch.position_ids.as_ref(), shape),
        matrix(("segment_ids", "int32"), batch.segment_ids.as_ref(), shape),
        batch.cu_seqlens.as_deref().map(|all| (bounds(all), cast_slice(all))),
        matrix(("prefix_mask", "bool"), batch.prefix_mask.as_ref(), shape),
        matrix(("attention_mask", "bool"), batch.attention_mask.as_ref(), shape),
        matrix(("decoder_input_ids", "int64"), batch.decoder_input_ids.as_ref(), shape),
    ];
    all.into_iter().flatten().collect()
}

/// Gives places from `start` on to the arrays that have their bytes, and then to the others. Says
/// where each of the two groups ends.
fn lay_out(arrays: &mut [(DeviceArray, &[u8])], start: usize) -> [usize; 2] {
    let mut end = start;
    [false, true].map(|empty| {
        for (array, _) in arrays.iter_mut().filter(|(_, bytes)| bytes.is_empty() == empty) {
            array.offset = end.next_multiple_of(ALIGN);
            end = array.offset + array.bytes;
        }
        end
    })
}

fn write(arrays: &[(DeviceArray, &[u8])], upload: &mut [u8]) {
    for (array, bytes) in arrays.iter().filter(|(_, bytes)| !bytes.is_empty()) {
        upload[array.offset..][..array.bytes].copy_from_slice(bytes);
    }
}

impl DeviceBatch {
    pub(super) fn whole(ring: &Arc<Ring>, batch: &Batch) -> Result<Self> {
        let mut arrays = arrays_of(batch, None);
        let [len, _] = lay_out(&mut arrays, 0);
        let mut slot = ring.take(len, len)?;
        // SAFETY: there is no expansion.
        unsafe { slot.send(len, |upload| write(&arrays, upload), None, Vec::new())? };
        Ok(Self::new(batch, arrays, slot))
    }

    /// The upload holds the spans, the ids and the counts.
    pub(super) fn expanded(ring: &Arc<Ring>, narrow: &Narrow, lines: &[Line]) -> Result<Self> {
        let mut arrays = arrays_of(&narrow.batch, Some(narrow.shape));
        let ids_start = narrow.span_count() * size_of::<Span>();
        let [uploaded, len] = lay_out(&mut arrays, ids_start + narrow.ids_len);
        let mut slot = ring.take(uploaded, len)?;
        let spans = narrow.spans(slot.address() + ids_start as u64);
        let address = |name: &str| {
            let found = arrays.iter().find(|(array, _)| array.name == name);
            found.map_or(0, |(array, _)| slot.address() + array.offset as u64)
        };
        let expansion = Expansion {
            spans: slot.address(),
            input_ids: address("input_ids"),
            targets: address("targets"),
            position_ids: address("position_ids"),
            segment_ids: address("segment_ids"),
            pad: narrow.pad.into(),
            no_loss: NO_LOSS,
            span_count: spans.len() as u32,
            cells: (narrow.shape[0] * narrow.shape[1]) as u32,
        };
        let fill = |upload: &mut [u8]| {
            let mut at = 0;
            for bytes in std::iter::once(Span::bytes(&spans)).chain(narrow.ids.iter().copied()) {
                upload[at..][..bytes.len()].copy_from_slice(bytes);
                at += bytes.len();
            }
            write(&arrays, upload);
        };
        let blocks = lines.iter().filter_map(DeviceExtent::of).flat_map(|r| &r.blocks);
        // SAFETY: the spans lead into the upload or the lines' blocks, and the matrices lie in the slot.
        unsafe { slot.send(uploaded, fill, Some(&expansion), blocks.cloned().collect())? };
        Ok(Self::new(&narrow.batch, arrays, slot))
    }

    fn new(batch: &Batch, arrays: Vec<(DeviceArray, &[u8])>, slot: Slot) -> Self {
        let arrays = arrays.into_iter().map(|(array, _)| array).collect();
        let &Batch { step, loss_tokens, max_seqlen, .. } = batch;
        Self { step, loss_tokens, cu_seqlens: batch.cu_seqlens.clone(), max_seqlen, arrays, slot }
    }

    /// What it holds. `input_ids` comes first.
    pub fn arrays(&self) -> &[DeviceArray] {
        &self.arrays
    }

    /// Queues on `stream` a wait for the batch, and a copy of each array to its address. The host
    /// waits for nothing.
    ///
    /// # Safety
    ///
    /// Each address has room for its array on the batch's device, and `stream` may write there.
    pub unsafe fn copy_to(&mut self, stream: &Stream, addresses: &[u64]) -> Result<()> {
        require(addresses.len() == self.arrays.len(), || {
            format!("{} arrays need as many addresses, not {}", self.arrays.len(), addresses.len())
        })?;
        let copy = |(array, &to): (&DeviceArray, &u64)| {
            Strided::contiguous(self.slot.address() + array.offset as u64, to, array.bytes as u64)
        };
        let copies: Vec<_> = self.arrays.iter().zip(addresses).map(copy).collect();
        // SAFETY: by the contract.
        unsafe { self.slot.deliver(stream, &copies) }
    }

    /// The bytes of each array. They are taken as a consumer takes them, and the host waits.
    pub fn read(&mut self) -> Result<Vec<Vec<u8>>> {
        let len = self.arrays.iter().map(|array| array.offset + array.bytes).max().unwrap_or(0);
        let (stream, scratch) = (Stream::new(self.slot.device())?, self.slot.scratch(len)?);
        let addresses: Vec<_> =
            self.arrays.iter().map(|array| scratch.address() + array.offset as u64).collect();
        // SAFETY: the scratch is laid out as the slot is, and each read waits for the copy.
        unsafe {
            self.copy_to(&stream, &addresses)?;
            self.arrays
                .iter()
                .zip(addresses)
                .map(|(array, at)| stream.read(at, array.bytes))
                .collect()
        }
    }

    /// Compares it with the CPU's.
    pub(super) fn check(&mut self, expected: &Batch) -> Result<()> {
        let (found, expected) = (self.read()?, arrays_of(expected, None));
        let differs = |(bytes, (_, right)): &(Vec<u8>, (DeviceArray, &[u8]))| bytes != right;
        match found.into_iter().zip(expected).find(differs) {
            None => Ok(()),
            Some((_, (array, _))) => Err(Error::invalid(format!(
                "the device's {} of step {} differed from the CPU's",
                array.name, self.step
            ))),
        }
    }
}

impl fmt::Debug for DeviceBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBatch")
            .field("step", &self.step)
            .field("arrays", &self.arrays)
            .finish()
    }
}
