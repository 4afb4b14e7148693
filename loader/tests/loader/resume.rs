//! What may change at a resume, and what may not.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::{Value, json};
use shardmill_loader::{Loader, LoaderOptions, Objective, Packing, Schedule, Source, State};
use shardmill_shards::{Batch, Draft, Layout, Origin, Series};
use shardmill_testkit::{scratch, write_dataset};

use crate::support::{Data, open, refusal, resumed, rows, sorted_tokens, stored, take};

#[test]
fn a_run_goes_on_with_8_then_3_then_12_ranks() {
    let (a, b) = (Data::new(1..9000, 200), Data::new(10_000..12_000, 50));
    let options =
        LoaderOptions { sources: vec![a.source(2.0), b.source(1.0)], ..a.options(16, 24) };
    let (mut whole, mut last) = (open(&options), open(&options));
    for world_size in [8, 3, 12] {
        let part = |rank| LoaderOptions { rank, world_size, ..options.clone() };
        let mut ranks: Vec<_> = (0..world_size).map(|rank| resumed(&part(rank), &last)).collect();
        for batch in take(&mut whole, 15) {
            let joined: Vec<_> = ranks.iter_mut().flat_map(|it| rows(&take(it, 1)[0])).collect();
            assert_eq!(joined, rows(&batch));
        }
        last = ranks.pop().unwrap();
    }
}

#[test]
fn changing_the_batch_size_loses_and_repeats_no_sample() {
    let data = Data::new(1..8002, 100);
    let sized = |size| LoaderOptions { epochs: Some(1), ..data.options(8, size) };
    let ramp = Schedule::Steps(vec![(1, 2), (3, 5), (6, 9)]);
    let mut loader = open(&LoaderOptions { global_batch_size: ramp, ..sized(1) });
    let mut batches = take(&mut loader, 7);
    let sizes: Vec<_> = batches.iter().map(|batch| batch.input_ids.shape()[0]).collect();
    assert_eq!(sizes, [2, 2, 5, 5, 5, 9, 9]);
    // 600 rows call for more lanes, and 7 for fewer again.
    for (size, steps) in [(600, 1), (7, usize::MAX)] {
        loader = resumed(&sized(size), &loader);
        batches.extend(take(&mut loader, steps));
    }
    assert_eq!(sorted_tokens(&batches), Vec::from_iter(1..8001));
    assert_eq!(loader.batch_at(4).unwrap(), batches[3]);
}

#[test]
fn sources_go_on_from_where_they_stood_when_weights_change_and_one_is_added() {
    let [a, b, c] = [1, 5001, 10_001].map(|first| Data::new(first..first + 4001, 100));
    let mixed = |sources| LoaderOptions { sources, ..a.options(8, 10) };
    let mut first = open(&mixed(vec![a.source(0.8), b.source(0.2)]));
    let mut batches = take(&mut first, 20);
    let sources = vec![c.source(5.0), b.source(4.0), a.source(1.0)];
    let mut second = resumed(&LoaderOptions { epochs: Some(1), ..mixed(sources) }, &first);
    batches.extend(take(&mut second, usize::MAX));

    let samples: Vec<u64> = second.summary(None).iter().map(|source| source.samples).collect();
    assert!(
        samples[0] == 500 && samples[1].abs_diff(40 + 400) + samples[2].abs_diff(160 + 100) <= 2
    );
    let tokens = sorted_tokens(&batches);
    assert_eq!(BTreeSet::from_iter(&tokens).len() as u64, 8 * samples.iter().sum::<u64>());
    assert_eq!(second.batch_at(20).unwrap(), batches[19]);
}

#[test]
fn a_finite_mixture_ends_with_its_first_source_and_the_summary_says_so() {
    let (a, b) = (Data::new(1..802, 30), Data::new(1001..5002, 30));
    let sources = vec![a.source(1.0), b.source(1.0)];
    let options = LoaderOptions { sources, epochs: Some(2), ..a.options(8, 16) };
    let mut loader = open(&options);
    let epochs: Vec<f64> = loader.summary(None).iter().map(|source| source.epochs).collect();
    assert!(epochs[0] == 2.0 && (epochs[1] - 0.4).abs() < 0.003, "{epochs:?}");
    assert_eq!(loader.last_step(), Some(take(&mut loader, usize::MAX).len() as u64));
    assert!(loader.next().is_none() && resumed(&options, &loader).next().is_none());

    let mut longer = resumed(&LoaderOptions { epochs: Some(3), ..options }, &loader);
    take(&mut longer, usize::MAX);
    assert_eq!(longer.summary(None)[0].samples, 300);
}

#[test]
fn changing_the_length_repeats_no_token_and_reports_those_it_skips() {
    // The larger dataset has extents of several rows, of which the begun ones are skipped.
    for (tokens, lengths) in [(6000, [8, 24, 5]), (200_000, [4, 16, 8])] {
        let data = Data::new(1..tokens + 2, 40);
        for packing in [Packing::Concat, Packing::BestFit] {
            let size = tokens as u64 / 800;
            let sized = |len| LoaderOptions { packing, epochs: Some(1), ..data.options(len, size) };
            let (mut loader, mut batches) = (open(&sized(lengths[0])), Vec::new());
            for (len, steps) in lengths.into_iter().zip([20, 5, usize::MAX]) {
                loader = resumed(&sized(len), &loader);
                batches.extend(take(&mut loader, steps));
            }
            let seen = sorted_tokens(&batches);
            assert_eq!(BTreeSet::from_iter(&seen).len(), seen.len());
            let skipped = loader.summary(None)[0].skipped_tokens as i64;
            if packing == Packing::Concat {
                assert_eq!(seen.len() as i64 + skipped, tokens);
                assert!(skipped < tokens / 5, "{skipped}");
            } else {
                assert_eq!((seen.len() as i64, skipped), (tokens + 1, 0));
            }
            for step in [3, 22] {
                assert_eq!(loader.batch_at(step).unwrap(), batches[step as usize - 1]);
            }
        }
    }
}

#[test]
fn a_source_whose_weight_leaps_is_shuffled_as_well_as_before_and_loses_no_row() {
    let (a, b) = (Data::new(1..80_002, 4), Data::new(100_000..140_000, 4));
    for packing in [Packing::Concat, Packing::BestFit, Packing::None] {
        let mixed = |weight: f64, len, size| {
            let sources = vec![a.source(weight), b.source(1.0 - weight)];
            LoaderOptions { sources, packing, epochs: Some(1), ..a.options(len, size) }
        };
        let mut rare = open(&mixed(0.0009, 4, 32));
        let mut batches = take(&mut rare, 200);
        let mut common = resumed(&mixed(1.0, 4, 32), &rare);
        let rows = common.summary(None)[0].rows;
        for step in 201..400 {
            let samples = common.samples_at(step).unwrap();
            let eighths = BTreeSet::from_iter(samples.iter().map(|it| 8 * it.row / rows));
            assert!(eighths.len() >= 6, "{packing:?}, step {step}: {eighths:?}");
        }
        batches.extend(take(&mut common, 9));
        let mut last = resumed(&mixed(1.0, 4, 600), &common);
        batches.extend(take(&mut last, 3));
        let mut last = resumed(&mixed(1.0, 8, 600), &last);
        batches.extend(take(&mut last, usize::MAX));

        let mut seen = sorted_tokens(&batches);
        seen.retain(|id| a.ids().contains(id));
        assert!(seen.is_sorted_by(|a, b| a < b));
        let all = 80_000 + u64::from(packing != Packing::Concat);
        assert_eq!(seen.len() as u64 + last.summary(None)[0].skipped_tokens, all);
        assert_eq!(last.batch_at(205).unwrap(), batches[204]);
    }
}

#[test]
fn a_seek_to_before_a_resume_changes_no_step() {
    let (a, b) = (Data::new(1..9000, 50), Data::new(10_000..12_000, 50));
    let mut first = open(&a.options(16, 4));
    let mut batches = take(&mut first, 10);
    let (sources, objective) = (vec![a.source(1.0), b.source(1.0)], Objective::PrefixLm);
    let options = LoaderOptions { sources, objective, ..a.options(8, 2) };
    let mut loader = resumed(&options, &first);
    let state = loader.state();
    batches.extend(take(&mut loader, 10));

    loader.seek(5).unwrap();
    assert_eq!(take(&mut resumed(&options, &loader), 16), batches[4..]);
    let mut other = resumed(&a.options(16, 6), &loader);
    assert_eq!(take(&mut other, 1)[0].input_ids.shape(), [6, 16]);
    assert_eq!(take(&mut loader, 16), batches[4..]);
    loader.seek(11).unwrap();
    assert_eq!(loader.state(), state);
}

#[test]
fn only_the_sizes_still_to_come_must_divide_among_the_ranks() {
    let data = Data::new(1..9000, 50);
    let ramp = Schedule::Steps(vec![(1, 8), (5, 4), (10, 16)]);
    let options = LoaderOptions { global_batch_size: ramp, ..data.options(8, 1) };
    let (mut alone, wide) = (open(&options), LoaderOptions { world_size: 8, ..options });
    assert!(refusal(open(&wide).next().unwrap()).contains("4 does not divide among 8 ranks"));
    take(&mut alone, 9);
    let part = take(&mut resumed(&wide, &alone), 1);
    assert_eq!(rows(&part[0]), rows(&take(&mut alone, 1)[0])[..2]);
}

#[test]
fn changed_data_is_noticed_while_its_weight_is_0_for_a_time() {
    let [a, old, new] = [1..900, 1000..1500, 1000..1600].map(|ids| Data::new(ids, 50));
    let pause = Schedule::Steps(vec![(1, 1.0), (5, 0.0), (20, 1.0)]);
    let with = |data: &Data| {
        let sources = vec![a.source(1.0), data.source(pause.clone())];
        open(&LoaderOptions { sources, ..a.options(8, 4) })
    };
    let mut loader = with(&old);
    take(&mut loader, 10);
    assert!(refusal(with(&new).load_state(stored(&loader))).contains("the data has changed"));
}

#[test]
fn a_run_goes_on_with_its_own_version_of_a_dataset_that_was_appended_to() {
    let data = Data::new(1..5000, 40);
    let options = data.options(16, 8);
    let (mut unbroken, mut stopped) = (open(&options), open(&options));
    take(&mut stopped, 5);
    let mut latest = data.dataset.clone();
    for version in [2, 3] {
        let (manifest, folder) = (latest.manifest(), format!("data/{version}"));
        let layout = Layout { frame_tokens: manifest.frame_tokens, ..Layout::default() };
        let store = Arc::clone(data.store());
        let mut series = Series::new(store, folder.clone(), &manifest.tokenizer, layout).unwrap();
        let mut batch = Batch::new(&manifest.tokenizer);
        batch.push(&[9000; 500], None, Origin::default()).unwrap();
        series.write(&batch).unwrap();
        let mut draft = Draft::after(&latest);
        draft.shards = series.finish().unwrap();
        latest = draft.commit(Arc::clone(data.store()), &folder).unwrap();
    }
    let (fresh, mut going_on) = (open(&options), resumed(&options, &stopped));
    assert_eq!([&fresh, &going_on].map(|loader| loader.dataset_ids()[0].version), [3, 1]);
    let expected: Vec<_> = take(&mut unbroken, 60)[5..].iter().map(rows).collect();
    assert_eq!(take(&mut going_on, 55).iter().map(rows).collect::<Vec<_>>(), expected);
    going_on.load_state(stored(&fresh)).unwrap();
    assert_eq!(going_on.dataset_ids()[0].tokens, 5999);
}

#[test]
fn data_may_move_and_be_listed_in_another_order() {
    let [a, b, copy] = [1, 5001, 1].map(|first| Data::new(first..first + 900, 50));
    let mixed = |sources| LoaderOptions { sources, ..a.options(8, 4) };
    let mut loader = open(&mixed(vec![a.source(1.0), b.source(1.0)]));
    take(&mut loader, 5);
    let mut moved = resumed(&mixed(vec![b.source(1.0), copy.source(1.0)]), &loader);
    assert_eq!(take(&mut moved, 5), take(&mut loader, 5));
}

#[test]
fn a_resume_against_changed_data_or_settings_says_what_changed() {
    let (old, new) = (Data::new(1..900, 50), Data::new(1..950, 50));
    let mut loader = open(&old.options(8, 4));
    take(&mut loader, 3);
    let refused = |options: LoaderOptions| {
        let mut other = open(&options);
        let (before, message) = (other.state(), refusal(other.load_state(stored(&loader))));
        assert_eq!(other.state(), before);
        message
    };
    let message = refused(new.options(8, 4));
    assert!(message.contains("899 tokens") && message.contains("949 tokens"), "{message}");
    assert!(message.contains(new.location()), "{message}");
    let message = refused(LoaderOptions { packing: Packing::BestFit, ..old.options(8, 4) });
    assert!(message.contains(r#"packing "concat", not "best_fit""#), "{message}");

    let (_folder, store) = scratch();
    write_dataset(&store, 10, &[vec![3; 99]], Layout::default());
    let other = Source::new(store.location(), 1.0);
    let alone = LoaderOptions { sources: vec![other.clone()], ..old.options(8, 4) };
    assert!(refused(alone).contains("has another tokenizer"));
    let both = LoaderOptions { sources: vec![old.source(1.0), other], ..old.options(8, 4) };
    assert!(refusal(Loader::open(both)).contains("ingest them with the same one"));
}

#[test]
fn the_length_of_rows_may_change_a_thousand_times_in_an_epoch() {
    let data = Data::new(1..9000, 100);
    let mut loader = open(&LoaderOptions { shuffle: false, ..data.options(2, 1) });
    loader.seek(2001).unwrap();
    let saved = serde_json::to_value(loader.state()).unwrap();
    let changed = |times: u64| {
        let cut = |n: u64| json!({"sample": n, "width": 2 + n % 2, "lanes": 1, "extent_rows": 1});
        let mut state = saved.clone();
        state["sources"][0]["cuts"] = Value::Array((0..=times).map(cut).collect());
        State::from_json(state).unwrap()
    };
    assert!(refusal(loader.load_state(changed(1001))).contains("more than 1000 times"));
    loader.load_state(changed(1000)).unwrap();
    // 1,500 rows of two tokens and 500 of three lie before.
    assert_eq!(sorted_tokens(&take(&mut loader, 1)), [4501, 4502]);
}

/// Every number in a JSON value, by its pointer.
fn numbers(value: &Value, pointer: &str) -> Vec<String> {
    match value {
        Value::Number(_) => vec![pointer.into()],
        Value::Array(items) => items
            .iter()
            .zip(0..)
            .flat_map(|(v, at)| numbers(v, &format!("{pointer}/{at}")))
            .collect(),
        Value::Object(map) => {
            map.iter().flat_map(|(key, v)| numbers(v, &format!("{pointer}/{key}"))).collect()
        }
        _ => Vec::new(),
    }
}

#[test]
fn a_state_with_any_number_changed_is_refused_or_gives_batches() {
    let (a, b) = (Data::new(1..900, 50), Data::new(1000..1500, 50));
    for packing in [Packing::Concat, Packing::BestFit, Packing::None] {
        let sources = vec![a.source(1.0), b.source(2.0)];
        let options = LoaderOptions { sources, packing, ..a.options(8, 4) };
        let mut loader = open(&LoaderOptions { seq_len: 12, ..options.clone() });
        take(&mut loader, 3);
        let mut loader = resumed(&options, &loader);
        loader.skip_steps(5, 6).unwrap();
        loader.mask_documents(Some(a.location()), &[2], None).unwrap();
        take(&mut loader, 1);
        let state = serde_json::to_value(loader.state()).unwrap();
        for pointer in numbers(&state, "") {
            for number in [0, 1, 7, 1 << 22, 1 << 40, u64::MAX] {
                let mut state = state.clone();
                *state.pointer_mut(&pointer).unwrap() = json!(number);
                println!("{packing:?}: {pointer} = {number}");
                if State::from_json(state).and_then(|state| loader.load_state(state)).is_ok() {
                    assert!(loader.next().is_none_or(|batch| batch.unwrap().input_ids.len() == 32));
                    loader.summary(None);
                }
            }
        }
    }
    assert!(refusal(State::from_json(json!({"version": 3}))).contains("upgrade Shardmill"));
    assert!(refusal(State::from_json(json!({"step": 2}))).contains("not a loader's state"));
}
