//! What is written is what is read.

use std::{num::NonZero, sync::Arc};

use fastrand::Rng;
use shardmill_shards::{Codec, Dataset, Layout, Origin, TokenizerInfo, Writer};
use shardmill_store::{Store, block_on};
use shardmill_testkit::scratch;

pub type Document = (Vec<u32>, Vec<bool>);

pub fn documents(rng: &mut Rng, count: usize, longest: usize, vocab: u32) -> Vec<Document> {
    let document = |_| {
        // Few distinct ids, so that frames compress.
        let ids: Vec<_> = (0..rng.usize(1..=longest)).map(|_| vocab - 1 - rng.u32(..5)).collect();
        let (masked, mut loss) = (rng.bool(), rng.bool());
        let next = |_| {
            loss ^= rng.u8(..8) == 0;
            loss || !masked
        };
        let mask = (0..ids.len()).map(next).collect();
        (ids, mask)
    };
    (0..count).map(document).collect()
}

pub fn origin(number: usize) -> Origin {
    let id = (!number.is_multiple_of(3)).then(|| format!("é{number}"));
    Origin { id, ..Origin::new(format!("part-{}.jsonl", number / 100), number as u64 + 1) }
}

pub fn try_write(
    store: &Arc<dyn Store>,
    documents: &[Document],
    vocab: u32,
    layout: Layout,
) -> shardmill_store::Result<Dataset> {
    let tokenizer = TokenizerInfo::new("sparse", "ids", [(0, "a"), (vocab - 1, "z")]);
    let files = vec![("notes.txt".into(), "kept".into())];
    let mut writer = Writer::create(Arc::clone(store), tokenizer, files, layout)?;
    let numbered: Vec<_> = documents.iter().enumerate().collect();
    for chunk in numbered.chunks(layout.frame_tokens as usize) {
        let mut batch = writer.batch();
        for (number, (ids, mask)) in chunk {
            batch.push(ids, mask.contains(&false).then_some(mask), origin(*number))?;
        }
        writer.write(&batch)?;
    }
    writer.commit(serde_json::Value::Null)
}

pub fn write(
    store: &Arc<dyn Store>,
    documents: &[Document],
    vocab: u32,
    layout: Layout,
) -> Dataset {
    try_write(store, documents, vocab, layout).unwrap();
    Dataset::open_in(Arc::clone(store), None).unwrap()
}

#[test]
fn any_range_of_any_layout_gives_its_ids_boundaries_and_mask() {
    for seed in 0..16 {
        let (mut rng, (_folder, store)) = (Rng::with_seed(seed), scratch());
        let (vocab, width) = [(1 << 16, 2), ((1 << 16) + 1, 3), (u32::MAX, 4)][seed as usize % 3];
        let documents = documents(&mut rng, 700, [3, 60, 300, 2000][seed as usize % 4], vocab);
        let ids: Vec<_> = documents.iter().flat_map(|d| d.0.clone()).collect();
        let mask: Vec<_> = documents.iter().flat_map(|d| d.1.clone()).collect();
        let mut starts = vec![0];
        documents.iter().for_each(|d| starts.push(starts[starts.len() - 1] + d.0.len()));
        let layout = Layout {
            codec: [Codec::None, Codec::Zstd, Codec::Lz, Codec::Lz][seed as usize / 4],
            shard_tokens: ids.len() as u64 / rng.u64(1..5),
            frame_tokens: rng.u64(1..400),
        };
        let dataset = write(&store, &documents, vocab, layout);
        assert_eq!(dataset.manifest().token_width, width);
        assert_eq!(dataset.manifest().loss_tokens, mask.iter().filter(|m| **m).count() as u64);
        assert_eq!(dataset.verify(drop).unwrap(), []);
        for _ in 0..40 {
            let start = rng.usize(..ids.len());
            let end = ids.len().min(start + (1 << rng.usize(..18)));
            let found = block_on(dataset.read(start as u64..end as u64)).unwrap();
            assert_eq!(
                (found.to_vec(), found.mask()),
                (ids[start..end].into(), mask[start..end].into())
            );
            let inside = starts.iter().filter(|at| (start..end).contains(at));
            assert_eq!(found.starts, inside.map(|at| at - start).collect::<Vec<_>>());
            assert_eq!(
                found.first_document as usize + 1,
                starts.partition_point(|&at| at <= start)
            );

            let (first, last) = (rng.usize(..350), rng.usize(350..=700));
            assert_eq!(dataset.document(first as u64).unwrap().to_vec(), documents[first].0);
            let ends = block_on(dataset.document_ends(first as u64..last as u64)).unwrap();
            assert!(ends.iter().map(|&end| end as usize).eq(starts[first + 1..=last].to_vec()));
            let origins = dataset.provenance(first as u64..last as u64).unwrap();
            assert_eq!(origins, (first..last).map(origin).collect::<Vec<_>>());
        }
    }
}

#[test]
fn many_short_documents_and_a_long_one_come_back_in_a_few_reads() {
    let (mut rng, (_folder, store)) = (Rng::with_seed(0), scratch());
    // More than a frame of starts, a row group of provenance, and the tokens of one read.
    let mut all = documents(&mut rng, 40_000, 1, 70_000);
    all.insert(33_000, ((0..1_200_000).map(|at| at % 70_000).collect(), vec![true; 1_200_000]));
    let layout = Layout { frame_tokens: 1 << 15, ..Layout::default() };
    let dataset = write(&store, &all, 70_000, layout);
    let (mut found, mut reads) = (Vec::new(), 0);
    while found.len() < all.len() {
        for document in dataset.documents(found.len() as u64, NonZero::<u64>::MAX).unwrap() {
            assert_eq!(
                (document.first_document, &*document.starts),
                (found.len() as u64, &[0][..])
            );
            found.push((document.to_vec(), document.mask()));
        }
        reads += 1;
    }
    assert!(found == all && reads < 20);
    let origins = dataset.provenance(16_000..33_000).unwrap();
    assert!(origins.into_iter().eq((16_000..33_000).map(origin)));
    assert_eq!(dataset.verify(drop).unwrap(), []);
    for past in [40_001, u64::MAX] {
        assert!(dataset.document(past).unwrap_err().to_string().contains("which has 40001"));
    }
}
