//! A dataset appears whole or not at all, and its content hash is of its content alone.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use fastrand::Rng;
use shardmill_shards::{Codec, Dataset, Layout, Origin};
use shardmill_store::{ErrorKind, block_on};
use shardmill_testkit::{Fault, Faulty, dataset_writer, scratch};

use crate::round_trip::{Document, documents, try_write, write};

#[test]
fn the_content_hash_ignores_the_layout() {
    let documents = documents(&mut Rng::with_seed(2), 50, 40, 1000);
    let layouts = [(Codec::Zstd, u64::MAX, 1 << 15), (Codec::None, 300, 7), (Codec::Zstd, 111, 1)];
    let hashes = layouts.map(|(codec, shard_tokens, frame_tokens)| {
        let layout = Layout { codec, shard_tokens, frame_tokens };
        write(&scratch().1, &documents, 1000, layout).manifest().content_hash
    });
    assert_eq!(hashes, [hashes[0]; 3]);
}

#[test]
fn the_content_hash_follows_ids_order_boundaries_mask_and_vocabulary() {
    let plain = |ids: &[u32]| (ids.to_vec(), vec![true; ids.len()]);
    let cases: [(Vec<Document>, u32); 6] = [
        (vec![plain(&[1, 2]), plain(&[3])], 9),
        (vec![plain(&[1, 2]), plain(&[4])], 9),
        (vec![plain(&[3]), plain(&[1, 2])], 9),
        (vec![plain(&[1]), plain(&[2, 3])], 9),
        (vec![(vec![1, 2], vec![false, true]), plain(&[3])], 9),
        (vec![plain(&[1, 2]), plain(&[3])], 10),
    ];
    let hashes = cases.map(|(documents, vocab)| {
        write(&scratch().1, &documents, vocab, Layout::default()).manifest().content_hash
    });
    assert_eq!(HashSet::from(hashes).len(), 6);
}

#[test]
fn a_failure_at_any_operation_leaves_the_whole_dataset_or_none() {
    let documents = documents(&mut Rng::with_seed(3), 4, 40, 1000);
    let layout = Layout { shard_tokens: 50, ..Layout::default() };
    for fault in [Fault::Fail(ErrorKind::Refused), Fault::LoseReply] {
        for nth in 1.. {
            let ((_folder, store), seen) = (scratch(), Arc::new(AtomicU64::new(0)));
            let count = Arc::clone(&seen);
            let faulty = Faulty::wrap(&store, move |_, _| {
                (count.fetch_add(1, Relaxed) + 1 == nth).then_some(fault)
            });
            let written = try_write(&faulty, &documents, 1000, layout).is_ok();
            match Dataset::open_in(Arc::clone(&store), None) {
                Ok(dataset) => {
                    assert_eq!(
                        (dataset.manifest().documents, dataset.verify(drop)),
                        (4, Ok(vec![]))
                    );
                }
                Err(error) => {
                    assert!(!written && error.kind() == ErrorKind::NotFound, "{nth}: {error}");
                    write(&store, &documents, 1000, layout);
                }
            }
            if seen.load(Relaxed) < nth {
                assert!(written && nth > 20);
                break;
            }
        }
    }
}

#[test]
fn of_two_writers_one_commits_and_the_other_leaves_nothing() {
    let (_folder, store) = scratch();
    let [first, second] = [1, 2].map(|id| {
        let layout = Layout { shard_tokens: 1, ..Layout::default() };
        let mut writer = dataset_writer(&store, 9, layout).unwrap();
        let mut batch = writer.batch();
        batch.push(&[id], None, Origin::default()).unwrap();
        writer.write(&batch).unwrap();
        writer
    });
    let dataset = first.commit(().into()).unwrap();
    assert_eq!(second.commit(().into()).map(drop).unwrap_err().kind(), ErrorKind::Exists);
    let late = dataset_writer(&store, 9, Layout::default());
    assert_eq!(late.map(drop).unwrap_err().kind(), ErrorKind::Exists);
    assert_eq!(dataset.document(0).unwrap().to_vec(), [1]);
    assert_eq!(block_on(store.list("data")).unwrap().len(), dataset.manifest().files().count() + 1);
}

#[test]
fn what_cannot_be_stored_is_refused() {
    let (_folder, store) = scratch();
    let writer = dataset_writer(&store, 9, Layout::default()).unwrap();
    let mut batch = writer.batch();
    let mut push = |ids, mask| batch.push(ids, mask, Origin::default()).unwrap_err().to_string();
    assert!(push(&[], None).contains("cannot be empty"));
    assert!(push(&[1, 9], None).contains("id 9 is outside"));
    assert!(push(&[1, 2], Some(&[true])).contains("mask of 1"));
    assert_eq!(writer.commit(().into()).map(drop).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(block_on(store.list("")).unwrap(), []);
}
