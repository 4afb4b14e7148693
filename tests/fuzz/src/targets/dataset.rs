//! A dataset's manifest, shards and provenance.

use std::{num::NonZero, ops::Range, sync::Arc};

use serde_json::Value;
use shardmill_loader::{Loader, LoaderOptions, Objective, Packing, Source, Split};
use shardmill_shards::{Codec, Dataset, Draft, Layout, Origin, Shard, TokenizerInfo, Writer};
use shardmill_store::{Store, block_on, checksum};

use super::checkpoint::copy_twice;
use crate::{Errors, Sample, Target, files::Files, memory::Memory};

const FRAME_TOKENS: u64 = 64;
const PAGE_ENTRIES: usize = 256;

/// One shard, of several frames with masks.
fn written(codec: Codec, documents: u64) -> (Files, Shard) {
    let store = Memory::holding(Files::default());
    let tokenizer = TokenizerInfo { eos: Some(0), ..TokenizerInfo::new("ids", "none", [(99, "")]) };
    let layout = Layout { codec, frame_tokens: FRAME_TOKENS, ..Layout::default() };
    let mut writer = Writer::create(Arc::clone(&store), tokenizer, Vec::new(), layout).unwrap();
    let mut batch = writer.batch();
    for row in 0..documents {
        let len = if documents > 100 { 1 } else { 1 + row * row % 41 };
        let mask = Vec::from_iter((0..len).map(|at| row % 3 > 0 || at % 7 > 1));
        let id = (row % 2 == 0).then(|| format!("d{row}"));
        let origin = Origin { id, ..Origin::new(format!("in/{}.jsonl", row / 8), row) };
        batch.push(&vec![row as u32 % 99; len as usize], Some(&mask), origin).unwrap();
    }
    writer.write(&batch).unwrap();
    let shard = writer.commit(Value::Null).unwrap().manifest().shards[0].clone();
    (Files::of(&*store), shard)
}

pub(crate) fn manifest() -> Target {
    let mut files = Files::golden("text");
    let paths = [files.paths("log/"), files.paths("manifest")].concat();
    // No reader may depend on it, and it would take most of the edits.
    let mut manifest = files.body(&paths[1]);
    manifest["ingest"] = Value::Null;
    files.set_body(&paths[1], &manifest);
    Target::new(vec![Sample::of_documents(files.bodies(&paths))], move |sample, how, errors| {
        let store = Memory::holding(files.with_bodies(&paths, &sample.documents));
        if let Some(dataset) = read(&store, how, errors).filter(|_| how >= 192) {
            copy_twice(&store, errors);
            errors.note(Draft::after(&dataset).commit(store, "data/next"));
        }
    })
}

pub(crate) fn shard() -> Target {
    let stores = [(Codec::None, 12), (Codec::Zstd, 12), (Codec::Zstd, 260), (Codec::Lz, 12)]
        .map(|(codec, documents)| written(codec, documents));
    let seeds = stores
        .iter()
        .map(|(files, shard)| Sample::of_blobs(vec![files.0[&shard.file.path].to_vec()]));
    Target::new(seeds.collect(), move |sample, how, errors| {
        let (files, shard) = &stores[sample.seed];
        let (mut files, mut data) = (files.clone(), sample.blobs[0].clone());
        seal(&mut data, &files.0[&shard.file.path], shard);
        files.set(&shard.file.path, data);
        read(&Memory::holding(files), how, errors);
    })
}

/// Gives each page and frame, where the `sound` shard has them, its right checksum.
fn seal(data: &mut Vec<u8>, sound: &[u8], shard: &Shard) {
    let frame_at = |data: &[u8], start: usize| {
        let field = |at: Range<usize>| {
            data[start..][at].iter().rev().fold(0, |n, byte| n << 8 | usize::from(*byte))
        };
        start..start + 32 + field(20..24) + 2 * (field(24..26) + field(26..28))
    };
    data.resize(sound.len(), 0);
    let frames = shard.tokens.div_ceil(FRAME_TOKENS) as usize;
    let starts = Vec::from_iter(
        std::iter::successors(Some(24), |&at| {
            (at + 32 <= sound.len()).then(|| frame_at(sound, at).end)
        })
        .take(frames + 1),
    );
    let mut at = starts[frames];
    for entries in [shard.documents as usize, frames + 1] {
        for first in (0..entries).step_by(PAGE_ENTRIES) {
            let end = at + 8 * PAGE_ENTRIES.min(entries - first);
            let sum = checksum(!(shard.salt + at as u64), &data[at..end]);
            data[end..end + 8].copy_from_slice(&sum.to_le_bytes());
            at = end + 8;
        }
    }
    for (number, &start) in starts[..frames].iter().enumerate().rev() {
        let summed = data.get(start + 8..frame_at(data, start).end).unwrap_or_default();
        let sum = checksum(shard.salt + number as u64, summed);
        data[start..start + 8].copy_from_slice(&sum.to_le_bytes());
    }
}

pub(crate) fn provenance() -> Target {
    let (files, shard) = written(Codec::None, 12);
    let path = shard.provenance.path;
    let seed = Sample::of_blobs(vec![files.0[&path].to_vec()]);
    let target = Target::new(vec![seed], move |sample, how, errors| {
        let mut files = files.clone();
        files.set(&path, sample.blobs[0].clone());
        let dataset = Dataset::open_in(Memory::holding(files), None).unwrap();
        let first = u64::from(how % 12);
        if let Some(origins) = errors.note(dataset.provenance(first..12)) {
            assert_eq!(origins.len() as u64, 12 - first);
        }
    });
    // The parquet crate reserves, and does not touch, up to the 2 GiB that a page may claim.
    Target { heap_bytes: target.heap_bytes + (2 << 30), catches_panics: true, ..target }
}

fn read(store: &Arc<dyn Store>, how: u8, errors: &mut Errors) -> Option<Dataset> {
    let dataset = errors.note(Dataset::open_in(Arc::clone(store), None))?;
    let (documents, tokens) = (dataset.manifest().documents, dataset.manifest().tokens);
    for document in [0, documents / 2, documents - 1] {
        errors.note(dataset.documents(document, NonZero::new(3).unwrap()));
    }
    errors.note(block_on(dataset.raw_frames(0..tokens)));
    errors.note(block_on(dataset.read(0..tokens)));
    errors.note(dataset.scan(|_| Ok(())));
    errors.note(dataset.survey(true));
    // The loader pauses before it believes in damage.
    let is_readable = errors.0.is_empty();
    let damage = errors.note(dataset.verify(drop));
    errors.0.extend(damage.into_iter().flatten());

    let how = usize::from(how);
    let options = LoaderOptions {
        sources: vec![Source::new(store.location(), 1.0)],
        seq_len: 16,
        global_batch_size: 4.into(),
        packing: [Packing::Concat, Packing::BestFit, Packing::None][how % 3],
        split: [Split::All, Split::Train][how / 3 % 2],
        objective: [Objective::Causal, Objective::SpanCorruption][how / 6 % 2],
        document_masks: how / 6 % 2 == 0,
        validation_fraction: 0.2,
        ..LoaderOptions::default()
    };
    if let Some(loader) = errors.note(Loader::new(options, vec![dataset.clone()])) {
        errors.note(loader.documents_at(1));
        if is_readable {
            errors.note(loader.batch_at(1));
        }
    }
    Some(dataset)
}
