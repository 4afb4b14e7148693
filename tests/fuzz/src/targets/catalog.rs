//! A checkpoint's catalog, and the coded tiles in its packs.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::json;
use shardmill_ckpt::{
    Checkpointer, Compression, Dtype, Header, Layout, Options, Part, Region, Solo, Source, State,
};
use shardmill_store::{Hash, Result, Store, checksum};

use super::{checkpoint::read, fields};
use crate::{Errors, Sample, Target, files::Files, memory::Memory};

// These three follow `docs/format-checkpoint.md`.

#[derive(Serialize, Deserialize)]
struct Directory {
    tensors: Vec<(Header, Vec<Page>)>,
    values: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct Page {
    hull: Region,
    bytes: Range<u64>,
    checksum: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Tile {
    region: Region,
    hash: Hash,
    pack: u32,
    offset: u64,
    len: u32,
    codec: u32,
}

/// Saves tensors of each codec, in one tile and in several, a scalar, an empty one, and more.
pub(super) fn save(store: &Arc<dyn Store>, options: Options) -> Result<()> {
    let data: Vec<u8> =
        (0..=u8::MAX).cycle().take(600).flat_map(|byte| [byte % 128, 0x3f]).collect();
    let mut matrix = Layout::whole("model/w", Dtype::new("bfloat16", 2), &[20, 30]);
    matrix.parts = [0..10, 10..20]
        .map(|rows| Part::packed(Region(vec![rows.clone(), 0..30]), 30 * rows.start))
        .into();
    let layouts = [
        matrix,
        Layout::whole("model/b", Dtype::new("float32", 4), &[100]),
        Layout::whole("model/none", Dtype::new("uint8", 1), &[0, 3]),
        Layout::whole("count", Dtype::new("int64", 8), &[]),
    ];
    let state = State {
        tensors: layouts.map(|layout| Source::new(layout, &data)).into(),
        values: [("rate".into(), "0.5".into())].into(),
        files: [("config.json".into(), "{}".into())].into(),
        ..State::default()
    };
    let options = Options { codec: Compression::Float, ..options };
    let mut checkpoints = Checkpointer::new(Arc::clone(store), options, Box::new(Solo))?;
    checkpoints.save(1, state)?.wait()?;
    checkpoints.wait()
}

pub(super) fn saved() -> Files {
    let store = Memory::holding(Files::default());
    save(&store, Options::default()).unwrap();
    Files::of(&*store)
}

pub(crate) fn catalog() -> Target {
    let files = saved();
    let [path, root] = ["catalog", "checkpoint.json"].map(|name| files.paths(name).remove(0));
    let (description, data) = (files.body(&root), &files.0[&path]);
    let offset = description["directory_offset"].as_u64().unwrap() as usize;
    let directory: Directory = postcard::from_bytes(&data[offset..]).unwrap();
    let places =
        Vec::from_iter(directory.tensors.iter().flat_map(|it| &it.1).map(|it| it.bytes.clone()));
    let page = |place: &Range<u64>| postcard::from_bytes(&data[place.start as usize..]).unwrap();
    let pages: Vec<Vec<Tile>> = places.iter().map(page).collect();
    let seed = Sample::of_documents(vec![json!({"directory": directory, "pages": pages})]);
    Target::new(vec![seed], move |sample, _, errors| {
        let document = &sample.documents[0];
        let pages = errors.note(fields::<Vec<Vec<Tile>>>(&document["pages"]));
        let Some((pages, mut directory)) =
            pages.zip(errors.note(fields::<Directory>(&document["directory"])))
        else {
            return;
        };
        let (mut data, mut moved) = (Vec::new(), Vec::new());
        for page in pages {
            let start = data.len() as u64;
            data = postcard::to_extend(&page, data).unwrap();
            moved.push(start..data.len() as u64);
        }
        for page in directory.tensors.iter_mut().flat_map(|(_, pages)| pages) {
            let number = places.iter().position(|place| *place == page.bytes);
            page.bytes = number.and_then(|at| moved.get(at)).unwrap_or(&page.bytes).clone();
            let bytes = data.get(page.bytes.start as usize..page.bytes.end as usize);
            page.checksum = checksum(0, bytes.unwrap_or_default());
        }
        let (mut files, mut description, offset) = (files.clone(), description.clone(), data.len());
        data = postcard::to_extend(&directory, data).unwrap();
        description["directory_offset"] = json!(offset);
        description["directory_hash"] = json!(Hash::of(&data[offset..]));
        files.set_body(&root, &description);
        files.set(&path, data);
        read(&Memory::holding(files), errors);
    })
}

/// A tile is decoded before its hash can be checked, so those are left as they are.
pub(crate) fn pack() -> Target {
    let files = saved();
    let (path, truth) = (
        files.paths(".pack").remove(0),
        read(&Memory::holding(files.clone()), &mut Errors::default()),
    );
    let padding = files.0[&path].iter().rev().take_while(|byte| **byte == 0).count();
    let len = files.0[&path].len();
    let seed = Sample::of_blobs(vec![files.0[&path][..len - padding].into()]);
    Target::new(vec![seed], move |sample, _, errors| {
        let (mut files, mut data) = (files.clone(), sample.blobs[0].clone());
        data.resize(len, 0);
        files.set(&path, data);
        for (found, truth) in read(&Memory::holding(files), errors).iter().zip(&truth) {
            assert!(found.is_none() || found == truth, "wrong bytes were loaded");
        }
    })
}
