//! What each packing and objective makes of a row.

use std::collections::BTreeSet;

use shardmill_loader::{ContextLayout, LoaderOptions, NO_LOSS, Objective, Packing, Split};

use crate::support::{Data, VOCAB, open, originals, sorted_tokens, take};

const PACKINGS: [Packing; 3] = [Packing::Concat, Packing::BestFit, Packing::None];

#[test]
fn targets_are_the_next_tokens_across_documents_and_shards() {
    let data = Data::new(1..3000, 40);
    for batch in take(&mut open(&data.options(32, 8)), 12) {
        assert_eq!(batch.targets[..], Vec::from_iter(batch.input_ids.iter().map(|id| id + 1)));
        assert_eq!(batch.loss_tokens, 256);
    }
}

#[test]
fn document_masks_mark_each_document_and_let_no_target_cross_one() {
    let data = Data::new(1..3000, 50);
    for packing in PACKINGS {
        let options = LoaderOptions { packing, document_masks: true, ..data.options(32, 8) };
        for batch in take(&mut open(&options), 15) {
            let (positions, segments) = (batch.position_ids.unwrap(), batch.segment_ids.unwrap());
            let (ids, bounds) = (&batch.input_ids, batch.cu_seqlens.unwrap());
            let ends_document = |id: i64| data.documents[data.document_of(id)].end == id + 1;
            let (mut starts, mut segment) = (Vec::new(), 0);
            for (at, &id) in ids.iter().enumerate() {
                let goes_on = at % 32 > 0
                    && if id == 0 { ids[at - 1] == 0 } else { ids[at - 1] + 1 == id }
                    && (id == 0 || !ends_document(id - 1));
                if !goes_on {
                    starts.push(at as i32);
                    segment = if at % 32 == 0 { 1 } else { segment + 1 };
                }
                assert_eq!(positions[at], at as i64 - i64::from(starts[starts.len() - 1]));
                assert_eq!(segments[at], if id == 0 { 0 } else { segment });
                let target = if id == 0 || ends_document(id) { NO_LOSS } else { id + 1 };
                assert_eq!(batch.targets[at], target);
            }
            starts.push(256);
            assert_eq!(bounds, starts);
            assert_eq!(batch.max_seqlen, positions.iter().max().map(|&last| last as u64 + 1));
        }
    }
}

#[test]
fn stored_loss_masks_are_honoured_and_mark_the_prefix() {
    let data = Data::with_loss(1..3000, 30, |place| place >= 4);
    let is_prompt = |id: i64| id < data.documents[data.document_of(id)].start + 4;
    for packing in PACKINGS {
        let options = LoaderOptions { packing, ..data.options(32, 8) };
        for batch in take(&mut open(&options), 10) {
            for (&id, &target) in batch.input_ids.iter().zip(&batch.targets[..]) {
                let scored = id > 0 && id < 2999 && !is_prompt(id + 1);
                assert_eq!(target, if scored { id + 1 } else { NO_LOSS });
            }
        }
        let spans = LoaderOptions { objective: Objective::SpanCorruption, ..options };
        for batch in take(&mut open(&spans), 10) {
            assert!(!batch.targets.iter().any(|&id| (1..VOCAB).contains(&id) && is_prompt(id)));
        }
    }
    let (packing, objective) = (Packing::BestFit, Objective::PrefixLm);
    let options = LoaderOptions { packing, objective, document_masks: true, ..data.options(32, 8) };
    for batch in take(&mut open(&options), 10) {
        for (&id, &open) in batch.input_ids.iter().zip(&batch.prefix_mask.unwrap()[..]) {
            if id > 0 && data.documents[data.document_of(id)].clone().count() > 4 {
                assert_eq!(open, is_prompt(id));
            }
        }
    }
}

#[test]
fn no_target_of_a_prefix_lm_can_be_seen() {
    let data = Data::new(1..9000, 60);
    for document_masks in [false, true] {
        let objective = Objective::PrefixLm;
        let options = LoaderOptions { objective, document_masks, ..data.options(16, 32) };
        let mut lengths = BTreeSet::new();
        for batch in take(&mut open(&options), 15) {
            let prefix = batch.prefix_mask.unwrap();
            for (prefix, targets) in prefix.rows().zip(batch.targets.rows()) {
                assert!((1..16).all(|at| !prefix[at] || targets[at - 1] == NO_LOSS));
                let len = prefix.iter().take_while(|&&open| open).count();
                assert!(document_masks || targets[len - 1..].iter().all(|&id| id != NO_LOSS));
                lengths.insert(len);
            }
        }
        assert_eq!(lengths, BTreeSet::from_iter(1..=16));
    }
}

#[test]
fn span_corruption_has_the_lengths_of_t5_and_can_be_undone() {
    let data = Data::new(1..20_000, 900);
    let options = LoaderOptions { objective: Objective::SpanCorruption, ..data.options(512, 8) };
    let mut loader = open(&options);
    let sentinels = loader.sentinels().to_vec();
    for batch in take(&mut loader, 4) {
        // T5 makes 512 inputs and 114 targets of 568 tokens: 85 are hidden, in 28 spans.
        assert_eq!((batch.input_ids.shape(), batch.targets.shape()), ([8, 512], [8, 114]));
        assert_eq!(batch.loss_tokens, 8 * 114);
        for tokens in originals(&batch, &sentinels) {
            assert_eq!(tokens, Vec::from_iter(tokens[0]..tokens[0] + 568));
        }
        let decoder = batch.decoder_input_ids.as_ref().unwrap();
        for (targets, decoder) in batch.targets.rows().zip(decoder.rows()) {
            let marks = targets.iter().filter(|&&id| id >= VOCAB).map(|&id| id as u32);
            assert_eq!((Vec::from_iter(marks), sentinels.len()), (sentinels.clone(), 28));
            assert_eq!((decoder[0], &decoder[1..], targets[113]), (0, &targets[..113], 0));
        }
    }
    assert_eq!(loader.vocab_size(), VOCAB as u64 + 3 + 28);
    let ul2 = open(&LoaderOptions { objective: Objective::Ul2, ..options });
    assert_eq!(ul2.sentinels()[..28], sentinels);
}

#[test]
fn ul2_mixes_its_denoisers_for_both_kinds_of_model() {
    let data = Data::new(1..100_000, 900);
    for encoder_decoder in [true, false] {
        let objective = Objective::Ul2;
        let options = LoaderOptions { objective, encoder_decoder, ..data.options(512, 700) };
        let mut loader = open(&options);
        let batch = take(&mut loader, 1).remove(0);
        // For each mode, the share of tokens that each of its rows hides.
        let mut shares = [const { Vec::new() }; 3];
        let rows = batch.input_ids.rows().zip(batch.targets.rows());
        for ((inputs, targets), tokens) in rows.zip(originals(&batch, loader.sentinels())) {
            assert!(tokens.is_sorted_by(|a, b| a + 1 == *b));
            let hidden = targets.iter().filter(|id| (1..VOCAB).contains(id)).count();
            shares[(inputs[0] - VOCAB) as usize].push(hidden as f64 / tokens.len() as f64);
            let shifted =
                |at: usize| matches!(targets[at], NO_LOSS | 0) || targets[at] == inputs[at + 1];
            assert!(encoder_decoder || (0..511).all(shifted));
        }
        for (shares, (rows, mean)) in shares.iter().zip([(200, 0.15), (100, 0.25), (400, 0.4125)]) {
            let found = shares.iter().sum::<f64>() / shares.len() as f64;
            assert!(shares.len().abs_diff(rows) < 40, "{} rows, not {rows}", shares.len());
            assert!((found - mean).abs() < 0.04, "{found}, not {mean}");
        }
    }
}

#[test]
fn context_parallel_ranks_get_their_slices() {
    let data = Data::new(1..3000, 20);
    let options = LoaderOptions { document_masks: true, ..data.options(8, 4) };
    let whole = open(&options).batch_at(3).unwrap();
    let layouts = [
        (ContextLayout::Contiguous, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (ContextLayout::Zigzag, [[0, 1, 6, 7], [2, 3, 4, 5]]),
    ];
    for (context_layout, columns) in layouts {
        let mut loss_tokens = 0;
        for (context_rank, columns) in columns.into_iter().enumerate() {
            let part =
                LoaderOptions { context_rank, context_size: 2, context_layout, ..options.clone() };
            let part = open(&part).batch_at(3).unwrap();
            let slice =
                |all: &[i64]| Vec::from_iter(all.chunks(8).flat_map(|r| columns.map(|c| r[c])));
            assert_eq!(part.input_ids[..], slice(&whole.input_ids));
            assert_eq!(part.targets[..], slice(&whole.targets));
            assert_eq!(part.position_ids.unwrap()[..], slice(whole.position_ids.as_ref().unwrap()));
            assert_eq!(part.cu_seqlens, whole.cu_seqlens);
            loss_tokens += part.loss_tokens;
        }
        assert_eq!(loss_tokens, whole.loss_tokens);
    }
}

#[test]
fn an_unshuffled_pass_sees_every_token_once_in_as_many_steps_on_each_rank() {
    let data = Data::new(1..1000, 12);
    for packing in PACKINGS {
        let options = LoaderOptions {
            packing,
            shuffle: false,
            epochs: Some(1),
            world_size: 4,
            ..data.options(16, 12)
        };
        let pass = |rank| take(&mut open(&LoaderOptions { rank, ..options.clone() }), usize::MAX);
        let ranks: Vec<_> = (0..4).map(pass).collect();
        assert!(ranks.iter().all(|batches| batches.len() == ranks[0].len()));
        assert_eq!(ranks[0][0].input_ids[0], 1);
        let batches: Vec<_> = ranks.into_iter().flatten().collect();
        assert!(batches.iter().all(|batch| batch.input_ids.shape() == [3, 16]));
        assert_eq!(sorted_tokens(&batches), Vec::from_iter(1..1000));
        let unpredicted = if packing == Packing::Concat { 1 } else { data.documents.len() as u64 };
        assert_eq!(batches.iter().map(|batch| batch.loss_tokens).sum::<u64>(), 999 - unpredicted);
    }
    let whole_batches = LoaderOptions { drop_last: true, epochs: Some(1), ..data.options(16, 12) };
    assert_eq!(sorted_tokens(&take(&mut open(&whole_batches), usize::MAX)).len(), 5 * 12 * 16);
}

#[test]
fn the_splits_share_no_document_whatever_the_seed() {
    let data = Data::new(1..20_000, 16);
    for packing in PACKINGS {
        let documents = |split, seed| {
            let options = LoaderOptions {
                split,
                seed,
                packing,
                validation_fraction: 0.1,
                shuffle: false,
                epochs: Some(1),
                ..data.options(16, 64)
            };
            let batches = take(&mut open(&options), usize::MAX);
            let ids = batches.iter().flat_map(|b| b.input_ids.iter().chain(&b.targets[..]));
            BTreeSet::from_iter(ids.filter(|&&id| id > 0).map(|&id| data.document_of(id)))
        };
        let (train, held) = (documents(Split::Train, 1), documents(Split::Validation, 2));
        assert!(train.is_disjoint(&held));
        assert_eq!(train.len() + held.len(), data.documents.len());
        assert_eq!(held.len(), (data.documents.len() as f64 * 0.1).round() as usize);
        assert!(held.first() < Some(&50), "sorted data is sampled throughout");
    }
}
