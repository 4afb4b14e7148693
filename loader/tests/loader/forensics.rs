//! Naming a step's documents, and keeping bad ones out of the loss.

use shardmill_loader::{LoaderOptions, NO_LOSS, Objective, Packing};

use crate::support::{Data, open, originals, refusal, resumed, take};

#[test]
fn a_step_lists_its_documents_with_their_files_and_rows() {
    let data = [Data::new(1..3000, 50), Data::new(5000..6000, 10)];
    for packing in [Packing::Concat, Packing::BestFit, Packing::None] {
        let sources = data.iter().map(|data| data.source(1.0)).collect();
        let loader = open(&LoaderOptions { sources, packing, ..data[0].options(32, 8) });
        let (mut expected, mut listed) = (Vec::new(), Vec::new());
        for (row, tokens) in (0..).zip(originals(&loader.batch_at(40).unwrap(), &[])) {
            let data = &data[usize::from(tokens[0] >= 5000)];
            let place = |id| (row, data.location().to_owned(), data.document_of(id) as u64);
            expected.extend(tokens.into_iter().map(place));
        }
        for found in loader.documents_at(40).unwrap() {
            assert_eq!(*found.origin.file, format!("part{}.jsonl", found.document / 10));
            assert_eq!(found.origin.row, found.document % 10 + 1);
            listed.extend(vec![(found.batch_row, found.source, found.document); found.tokens as _]);
        }
        assert_eq!(listed, expected);
    }
}

#[test]
fn skipped_steps_leave_all_others_as_they_were_and_outlast_a_resume() {
    let data = Data::new(1..3000, 50);
    let options = data.options(8, 4);
    let (whole, mut loader) = (take(&mut open(&options), 12), open(&options));
    take(&mut loader, 2);
    loader.skip_steps(3, 4).unwrap();
    loader.skip_steps(7, 10).unwrap();
    assert_eq!(take(&mut loader, 1), whole[4..5]);
    let later = take(&mut resumed(&options, &loader), 3);
    assert_eq!(Vec::from_iter(&later), [&whole[5], &whole[10], &whole[11]]);
    assert!(refusal(loader.skip_steps(9, 8)).contains("cannot skip steps 9 to 8"));
}

#[test]
fn masked_documents_and_files_lose_their_loss_from_a_step_on_and_nothing_else_changes() {
    let data = Data::new(1..1000, 30);
    let is_bad = |id: i64| (1..1000).contains(&id) && matches!(data.document_of(id), 3 | 20..30);
    for objective in [Objective::Causal, Objective::PrefixLm, Objective::SpanCorruption] {
        let options = LoaderOptions { objective, ..data.options(16, 8) };
        let (clean, mut loader) = (take(&mut open(&options), 30), open(&options));
        loader.mask_documents(None, &[3], Some(10)).unwrap();
        loader.mask_files(None, &["part2.jsonl".into()], Some(10)).unwrap();
        let state = loader.state();
        loader.mask_documents(None, &[3, 25], Some(12)).unwrap();
        assert_eq!(loader.state(), state, "masking again adds nothing");

        let masked = take(&mut resumed(&options, &loader), 30);
        assert_eq!(masked[..9], clean[..9]);
        assert_ne!(masked[9..], clean[9..]);
        for (masked, clean) in masked.iter().zip(&clean).skip(9) {
            assert_eq!(masked.input_ids, clean.input_ids);
            let pairs = masked.targets.iter().zip(&clean.targets[..]);
            for (&found, &id) in pairs.filter(|(_, id)| (1..1000).contains(*id)) {
                assert_eq!(found, if is_bad(id) { NO_LOSS } else { id });
            }
        }
    }
    let mut loader = open(&data.options(16, 8));
    assert!(refusal(loader.mask_files(None, &["x".into()], None)).contains("such as \"part0"));
    assert!(refusal(loader.mask_documents(None, &[999], None)).contains("no document 999"));
}

#[test]
fn skips_and_masks_of_steps_already_delivered_hold_after_a_seek() {
    let data = Data::new(1..3000, 50);
    let mut loader = open(&data.options(8, 4));
    take(&mut loader, 12);
    loader.skip_steps(8, 10).unwrap();
    let bad = Vec::from_iter(loader.documents_at(7).unwrap().iter().map(|it| it.document));
    loader.mask_documents(None, &bad, Some(7)).unwrap();
    loader.seek(6).unwrap();
    let again = take(&mut loader, 3);
    assert_eq!(Vec::from_iter(again.iter().map(|batch| batch.step)), [6, 7, 11]);
    assert_eq!((again[0].loss_tokens, again[1].loss_tokens), (32, 0));
}
