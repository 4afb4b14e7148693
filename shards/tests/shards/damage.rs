//! Damaged files and faulty reads never give wrong tokens.

use std::{fs, num::NonZero, sync::Arc};

use fastrand::Rng;
use shardmill_shards::{Dataset, Layout};
use shardmill_store::{ErrorKind, Store, block_on};
use shardmill_testkit::{Fault, Faulty, Op, flip_bit, scratch};

use crate::round_trip::{Document, documents, write};

fn small(store: &Arc<dyn Store>, shard_tokens: u64) -> (Vec<Document>, Dataset) {
    let documents = documents(&mut Rng::with_seed(1), 8, 50, 1000);
    let layout = Layout { frame_tokens: 64, shard_tokens, ..Layout::default() };
    let dataset = write(store, &documents, 1000, layout);
    (documents, dataset)
}

fn read_all(store: &Arc<dyn Store>) -> shardmill_store::Result<Vec<Document>> {
    let documents = Dataset::open_in(Arc::clone(store), None)?.documents(0, NonZero::<u64>::MAX)?;
    Ok(documents.iter().map(|document| (document.to_vec(), document.mask())).collect())
}

#[test]
fn a_bit_flipped_in_any_byte_of_a_shard_is_found() {
    let (folder, store) = scratch();
    let (documents, dataset) = small(&store, u64::MAX);
    let file = &dataset.manifest().shards[0].file;
    for offset in 0..file.size {
        flip_bit(folder.path().join(&file.path), offset);
        match read_all(&store) {
            // Readers have no use for the header.
            Ok(found) => assert!(offset < 24 && found == documents, "byte {offset}"),
            Err(error) => {
                assert!(
                    error.kind() == ErrorKind::Damaged && error.to_string().contains(&file.path)
                );
            }
        }
        assert_eq!(dataset.verify(drop).unwrap().len(), 1, "byte {offset}");
        flip_bit(folder.path().join(&file.path), offset);
    }
}

#[test]
fn verify_names_each_file_that_is_changed_cut_grown_or_missing() {
    let (folder, store) = scratch();
    let (_, dataset) = small(&store, 100);
    for file in dataset.manifest().files() {
        let path = folder.path().join(&file.path);
        let sound = fs::read(&path).unwrap();
        let changed = sound.iter().rev().copied().collect();
        let (cut, grown) = (sound[..sound.len() - 1].into(), [&sound[..], b"\0"].concat());
        for data in [Some(changed), Some(cut), Some(grown), Some(Vec::new()), None] {
            data.map_or_else(|| fs::remove_file(&path), |data| fs::write(&path, data)).unwrap();
            let damage = dataset.verify(drop).unwrap();
            assert!(
                matches!(&damage[..], [one] if one.to_string().contains(&file.path)),
                "{damage:?}"
            );
        }
        fs::write(&path, sound).unwrap();
    }
    assert_eq!(dataset.verify(drop).unwrap(), []);
}

#[test]
fn damage_to_the_log_the_manifest_or_the_provenance_is_found_by_their_readers() {
    let (folder, store) = scratch();
    small(&store, u64::MAX);
    let files = block_on(store.list("")).unwrap();
    let read = || Dataset::open_in(Arc::clone(&store), None)?.provenance(0..8);
    let files =
        files.iter().filter(|file| file.path.ends_with(".json") || file.path.ends_with(".parquet"));
    assert_eq!(files.clone().count(), 3);
    for file in files {
        flip_bit(folder.path().join(&file.path), file.size / 2);
        let error = read().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Damaged && error.to_string().contains(&file.path),
            "{error}"
        );
        flip_bit(folder.path().join(&file.path), file.size / 2);
    }
}

#[test]
fn the_same_documents_in_another_datasets_shard_do_not_pass() {
    let [(ours, store), (theirs, other)] = [scratch(), scratch()];
    let [to, from] = [&store, &other].map(|s| small(s, u64::MAX).1.manifest().shards[0].clone());
    fs::copy(theirs.path().join(from.file.path), ours.path().join(to.file.path)).unwrap();
    assert_eq!(read_all(&store).unwrap_err().kind(), ErrorKind::Damaged);
}

#[test]
fn a_read_that_comes_back_corrupt_or_short_is_made_again() {
    let (_folder, store) = scratch();
    let (documents, _) = small(&store, u64::MAX);
    // The manifest, the two indexes and the frames.
    for (nth, fault) in (1..=4).flat_map(|nth| [(nth, Fault::Corrupt), (nth, Fault::Short)]) {
        let mut reads = 0;
        let faulty = Faulty::wrap(&store, move |op, path| {
            let counts = matches!(op, Op::Read(_)) && path.starts_with("data/");
            reads += i32::from(counts);
            (counts && reads == nth).then_some(fault)
        });
        assert_eq!(read_all(&faulty).unwrap(), documents);
    }
}

#[test]
fn opening_touches_no_shard_and_storage_that_fails_is_not_called_damaged() {
    let (_folder, store) = scratch();
    small(&store, 100);
    let down = |_: &Op, path: &str| {
        path.ends_with(".shard").then_some(Fault::Fail(ErrorKind::Unavailable))
    };
    let dataset = Dataset::open_in(Faulty::wrap(&store, down), None).unwrap();
    assert_eq!(dataset.document(0).unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(dataset.verify(drop).unwrap_err().kind(), ErrorKind::Unavailable);
}
