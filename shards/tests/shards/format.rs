//! The stored bytes: those that must stay readable, and those that must be refused.

use std::{fs, os::unix::fs::FileExt, sync::Arc};

use shardmill_shards::{Codec, Dataset, Draft, Layout, Manifest};
use shardmill_store::{ErrorKind, Hash, Result, Store, block_on, put, sealed::Sealed};
use shardmill_testkit::scratch;

use crate::{
    forge::{self, Frame, publish},
    round_trip::{Document, write},
};

const SALT: u64 = 0x0001_0203_0405_0607;
/// The documents of [`sample`] in frames of four tokens, with [`SALT`].
const GOLDEN: &str = "
    534852444d494c4c 0100000000000000 0706050403020100
    806bdecf6b8c9592 0000000000000000 0400000008000000 0200010000000000
    0100020100000700 000003000300
    99dcac0abda2b455 0200000000000000 0200000004000000 0000020000000000
    0800090000000100
    0300000000000000 0600000000000000 5bb32a02cdf666f1
    1800000000000000 4600000000000000 6e00000000000000 09747defc819f045";
/// A sealed manifest of that shard.
const MANIFEST: &str = include_str!("manifest-1.json");

fn sample() -> Vec<Document> {
    vec![(vec![1, 258, 0], vec![true; 3]), (vec![7, 8, 9], vec![false, false, true])]
}

fn frames() -> Vec<Frame> {
    vec![Frame::plain(0, &[1, 258, 0, 7], &[0, 3], &[3]), Frame::plain(2, &[8, 9], &[], &[0, 1])]
}

fn golden() -> Vec<u8> {
    let digits: String = GOLDEN.split_whitespace().collect();
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

fn write_sample(store: &Arc<dyn Store>) -> Manifest {
    let layout = Layout { codec: Codec::None, frame_tokens: 4, ..Layout::default() };
    write(store, &sample(), 300, layout).manifest().clone()
}

/// The sample's dataset, with these bytes as its shard.
fn with_shard(store: &Arc<dyn Store>, data: Vec<u8>) -> Dataset {
    let mut manifest = write_sample(store);
    manifest.shards[0].file = block_on(put(&**store, "forged.shard", data.into())).unwrap();
    manifest.shards[0].salt = SALT;
    publish(store, &manifest).unwrap()
}

fn assert_damaged<T>(result: Result<T>, cause: &str) {
    let error = result.map(drop).unwrap_err();
    assert!(error.kind() == ErrorKind::Damaged && error.to_string().contains(cause), "{error}");
}

#[test]
fn the_writer_makes_the_bytes_of_the_specification() {
    assert_eq!(forge::shard(SALT, &frames(), &[3, 6], |_| ()), golden());
    let (folder, store) = scratch();
    let manifest = write_sample(&store);
    let shard = &manifest.shards[0];
    let expected = forge::shard(shard.salt, &frames(), &[3, 6], |_| ());
    assert_eq!(fs::read(folder.path().join(&shard.file.path)).unwrap(), expected);
    assert_eq!(manifest.content_hash.to_string(), "9344717ce49e60a358170b55b7d9d320");
}

#[test]
fn the_golden_files_of_version_1_are_read() {
    let (_folder, store) = scratch();
    write_sample(&store);
    block_on(put(&*store, "data/golden/000000.shard", golden().into())).unwrap();
    let dataset = forge::publish_bytes(&store, MANIFEST.into()).unwrap();
    let found = [0, 1].map(|n| dataset.document(n).unwrap()).map(|d| (d.to_vec(), d.mask()));
    assert_eq!(found[..], sample());
    // The sample has no provenance file, and all else must add up.
    let damage = dataset.verify(drop).unwrap();
    assert!(matches!(&damage[..], [one] if one.to_string().contains(".parquet")), "{damage:?}");
}

#[test]
fn a_malformed_frame_is_refused_though_its_checksum_matches() {
    type Bend = fn(&mut Frame);
    let cases: [(Bend, &str); 11] = [
        (|frame| frame.codec = 3, "its codec is 3"),
        (|frame| frame.codec = 2, "copies are malformed"),
        (|frame| frame.codec = 1, "zstd says"),
        (|frame| frame.payload.truncate(6), "6 bytes of ids, not 8"),
        (|frame| frame.tokens = u32::MAX, "not the manifest's"),
        (|frame| frame.documents_before = u64::MAX, "not the manifest's"),
        (|frame| frame.starts = vec![3], "not the manifest's"),
        (|frame| frame.starts = vec![3, 0], "out of order"),
        (|frame| frame.starts = vec![0, 4], "out of order"),
        (|frame| frame.flips = vec![3, 3], "out of order"),
        (
            |frame| (frame.codec, frame.payload) = (1, zstd::encode_all(&[0; 999][..], 1).unwrap()),
            "zstd says",
        ),
    ];
    for (bend, cause) in cases {
        let ((_folder, store), mut frames) = (scratch(), frames());
        bend(&mut frames[0]);
        let dataset = with_shard(&store, forge::shard(SALT, &frames, &[3, 6], |_| ()));
        assert_damaged(block_on(dataset.read(0..6)), cause);
    }
}

#[test]
fn a_malformed_index_is_refused_though_its_checksum_matches() {
    type Bend = fn(&mut [u64]);
    let cases: [([u64; 2], Bend, &str); 9] = [
        ([6, 3], |_| (), "documents are out of order"),
        ([0, 6], |_| (), "documents are out of order"),
        ([3, 7], |_| (), "documents are out of order"),
        ([3, 6], |offsets| offsets.reverse(), "frames are out of order"),
        ([3, 6], |offsets| offsets[2] = u64::MAX, "frames are out of order"),
        ([3, 6], |offsets| offsets[2] -= 1, "cut short"),
        ([3, 5], |_| (), "documents are out of order"),
        ([3, 6], |offsets| offsets[0] = offsets[1], "frames are out of order"),
        ([3, 6], |at| (at[0], at[2]) = (at[1], at[1] + 70), "checksum does not match"),
    ];
    for (ends, bend, cause) in cases {
        let (_folder, store) = scratch();
        let dataset = with_shard(&store, forge::shard(SALT, &frames(), &ends, bend));
        assert_damaged(dataset.document(1), cause);
    }
}

#[test]
fn verify_finds_a_shard_that_is_sound_and_says_something_else() {
    type Bend = fn(&mut Frame);
    let cases: [(Bend, [u64; 2], &str); 5] = [
        (|frame| frame.payload[0] = 2, [3, 6], "not the ones in the manifest"),
        (|frame| frame.flips.clear(), [3, 6], "not the ones in the manifest"),
        (|frame| frame.payload[1] = 9, [3, 6], "outside the vocabulary"),
        (|frame| frame.documents_before = 1, [3, 6], "miscount"),
        (|_| (), [2, 6], "disagree"),
    ];
    for (bend, ends, cause) in cases {
        let ((_folder, store), mut frames) = (scratch(), frames());
        bend(&mut frames[0]);
        let dataset = with_shard(&store, forge::shard(SALT, &frames, &ends, |_| ()));
        assert_damaged(dataset.verify(drop).unwrap().pop().map_or(Ok(()), Err), cause);
    }
}

#[test]
fn an_impossible_manifest_is_refused_at_opening() {
    type Bend = fn(&mut Manifest);
    let cases: [(Bend, &str); 8] = [
        (|m| m.token_width = 0, "do not suit"),
        (|m| m.frame_tokens = 0, "cannot hold 0"),
        (|m| m.frame_tokens = 32_769, "cannot hold 32769"),
        (|m| m.tokens += 1, "do not add up"),
        (|m| (m.tokens, m.shards[0].tokens) = (u64::MAX, u64::MAX), "do not add up"),
        (|m| (m.tokens, m.shards[0].tokens) = (1 << 50, 1 << 50), "do not fit"),
        (|m| (m.documents, m.shards[0].documents) = (0, 0), "do not fit"),
        (|m| m.shards[0].file.size = 10, "do not fit"),
    ];
    let (_folder, store) = scratch();
    let sound = write_sample(&store);
    for (bend, cause) in cases {
        let mut manifest = sound.clone();
        bend(&mut manifest);
        assert_damaged(publish(&store, &manifest), cause);
    }
    assert_damaged(forge::publish_bytes(&store, b"{\"format\":".into()), "manifest.json");
    assert_eq!(Dataset::open_in(Arc::clone(&store), Some(1)).unwrap().manifest(), &sound);

    let mut outside = sound;
    outside.shards[0].file.path = "../elsewhere".into();
    assert_damaged(publish(&store, &outside), "not a path inside the store");
}

#[test]
fn only_a_dataset_that_needs_version_2_has_it() {
    for (codec, version) in [(Codec::None, 1), (Codec::Zstd, 1), (Codec::Lz, 2)] {
        let (_folder, store) = scratch();
        let dataset = write(&store, &sample(), 300, Layout { codec, ..Layout::default() });
        let sealed = dataset.manifest().seal().unwrap();
        let sealed: serde_json::Value = serde_json::from_slice(&sealed).unwrap();
        assert_eq!(sealed["version"], version);

        // The shards of an earlier version still need their reader.
        let mut next = Draft::after(&Dataset::open_in(Arc::clone(&store), None).unwrap());
        next.codec = Codec::None;
        next.commit(Arc::clone(&store), "data/next").unwrap();
        assert_eq!(Dataset::open_in(store, None).unwrap().manifest().reader_version, version);
    }
}

#[test]
fn a_later_version_asks_for_an_upgrade() {
    let (_folder, store) = scratch();
    write_sample(&store);
    let sum = Hash(Hash::of(b"{}").0 ^ 3);
    let later =
        format!(r#"{{"format":"shardmill-dataset","version":3,"xxh3":"{sum}","body":{{}}}}"#);
    let error = forge::publish_bytes(&store, later.into()).map(drop).unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("upgrade"), "{error}");
}

/// The shard is a sparse file of 8.6 GB, which holds only the frames that are read.
#[test]
fn tokens_and_bytes_past_two_to_the_31_and_32_are_reached() {
    const SIZE: u64 = 1 << 15;
    let (folder, store) = scratch();
    let (tokens, edges) = ((1 << 32) + SIZE, [1 << 30, 1 << 31, 1 << 32]);
    // A document of four tokens lies across each edge.
    let ends: Vec<u64> = edges.iter().flat_map(|e| [e - 2, e + 2]).chain([tokens]).collect();
    let starts: Vec<u64> = [0].into_iter().chain(ends[..6].iter().copied()).collect();
    let before = |token: u64| starts.partition_point(|&start| start < token);
    let offset = |frame: u64| 24 + frame * (32 + 2 * SIZE) + 2 * before(frame * SIZE) as u64;
    let id = |token: u64| (token % 251) as u16;

    let file = fs::File::create(folder.path().join("sparse.shard")).unwrap();
    for number in edges.iter().flat_map(|edge| [edge / SIZE - 1, edge / SIZE]) {
        let (first, end) = (number * SIZE, (number + 1) * SIZE);
        let marks: Vec<_> =
            starts[before(first)..before(end)].iter().map(|s| (s - first) as u16).collect();
        let ids: Vec<_> = (first..end).map(id).collect();
        let frame = Frame::plain(before(first) as u64, &ids, &marks, &[]);
        file.write_all_at(&frame.bytes(SALT, number), offset(number)).unwrap();
    }
    let offsets: Vec<_> = (0..=tokens / SIZE).map(offset).collect();
    let frames_end = offset(tokens / SIZE);
    file.write_all_at(&forge::indexes(SALT, frames_end, &ends, &offsets), frames_end).unwrap();

    let mut manifest = write_sample(&store);
    let mut shard = manifest.shards[0].clone();
    (shard.file.path, shard.file.size) = ("sparse.shard".into(), file.metadata().unwrap().len());
    (shard.salt, shard.documents, shard.tokens, shard.loss_tokens) = (SALT, 7, tokens, tokens);
    (manifest.documents, manifest.tokens, manifest.loss_tokens) = (14, 2 * tokens, 2 * tokens);
    (manifest.frame_tokens, manifest.shards) = (SIZE, vec![shard; 2]);
    let dataset = publish(&store, &manifest).unwrap();
    for (shard, (edge, number)) in
        [0, 1].into_iter().flat_map(|s| edges.into_iter().zip([1, 3, 5]).map(move |e| (s, e)))
    {
        let expected: Vec<u32> = (edge - 2..edge + 2).map(|token| id(token).into()).collect();
        assert_eq!(dataset.document(7 * shard + number).unwrap().to_vec(), expected);
        let at = shard * tokens + edge;
        let found = block_on(dataset.read(at..at + 3)).unwrap();
        assert_eq!((found.first_document, found.starts), (7 * shard + number, vec![2]));
    }
}
