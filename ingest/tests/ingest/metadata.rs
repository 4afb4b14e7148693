//! Lists and patterns in filters, kept fields, splits, and seeing what was dropped.

use std::{fs, num::NonZero};

use serde_json::{Value, json};
use shardmill_ingest::{
    Dedup, Options, Summary, dropped_documents, ingest, ingest_on, ingest_share,
};
use shardmill_shards::Dataset;

use crate::{
    corpus::{assert_tidy, lines},
    curating::Wasteful,
    desk::{Desk, END, failure, refused},
};

fn records(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

/// The texts of the records, each named by its place, that one condition keeps.
fn kept_by(desk: &Desk, condition: &str) -> String {
    let mut options = desk.options(&["in.jsonl"]);
    options.filter = vec![condition.parse().unwrap()];
    let written = options.filter[0].to_string();
    assert_eq!(written.parse(), Ok(options.filter[0].clone()), "{written}");
    ingest(&options, drop).unwrap();
    let kept = lines(&options).concat();
    fs::remove_dir_all(&options.out).unwrap();
    kept
}

#[test]
fn filters_take_lists_patterns_and_alternatives() {
    let desk = Desk::new();
    let data = records([
        json!({"text": "a", "url": "http://spam.com/x", "n": 1, "size in kb": 1}),
        json!({"text": "b", "url": "http://mit.edu/a,b", "n": 2.0, "size in kb": 9}),
        json!({"text": "c", "url": "this or that", "n": "3"}),
        json!({"text": "d", "url": "C*", "n": true}),
        json!({"text": "e", "url": "Cx", "n": [1]}),
        json!({"text": "f"}),
    ]);
    desk.put("in.jsonl", data);
    for (condition, kept) in [
        ("url != *spam*", "bcde"),
        ("url == \"*spam*\"", "a"),
        ("url == http://*.edu/*", "b"),
        ("url == *", "abcde"),
        ("url == C*", "de"),
        (r"url == C\*", "d"),
        ("url == C*x*x or n == 1", "a"),
        ("n in [2, 3, true]", "bcd"),
        ("n not in [2]", "acd"),
        ("url in ['this or that', \"*a,b\"]", "bc"),
        ("url == 'this or that' or n in [1] or size in kb > 5", "abc"),
    ] {
        assert_eq!(kept_by(&desk, condition), kept, "{condition}");
    }
    for text in [
        "a in []",
        "a in [b",
        "a in b",
        "a == b or c",
        "a in [b c]",
        "a=~b",
        "a in @",
        "a in @b and c>1",
        "a in [b] and c > 1",
    ] {
        assert!(text.parse::<shardmill_ingest::Condition>().is_err(), "{text}");
    }

    let listed = format!("url not in @{}", desk.path("my list.txt"));
    let list = "\u{feff}Cx\r\n# this or that\r\n\r\n *spam* \r\n\r\n";
    let utf16: Vec<_> = list.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [list.as_bytes(), &utf16] {
        desk.put("my list.txt", saved);
        assert_eq!(kept_by(&desk, &listed), "bcd");
    }
    let mut options = desk.options(&["in.jsonl"]);
    options.filter = vec![listed.parse().unwrap()];
    ingest(&options, drop).unwrap();
    desk.put("my list.txt", "C*\n");
    assert!(failure(&options).contains("already holds another dataset"));
    options.out = desk.path("other");
    desk.put("my list.txt", "\n");
    refused(&options, "my list.txt is not a list");
    fs::remove_file(desk.path("my list.txt")).unwrap();
    refused(&options, "my list.txt");
}

/// Seven languages, more than a task writes at once. The last 30 records repeat the first.
fn many_languages(desk: &Desk) -> Options {
    let values = json!(["en", "zh", "中文", "../x", "data", 3, null]);
    let record = |n: usize| {
        let text = format!("text number {}", n % 210);
        json!({"text": text, "meta": {"lang": values[n % 7], "tags": [n]}, "n": n})
    };
    let mut options = desk.file("in/a.jsonl", records((0..240).map(record)));
    options.inputs = vec![desk.path("in")];
    options.keep_field = vec!["meta.tags".into()];
    options.split_by = Some("meta.lang".into());
    options.filter = vec!["n not in [7, 8]".parse().unwrap()];
    options.task_bytes = NonZero::new(6000);
    options
}

/// Each value with its dataset's content and origins.
fn splits(summary: &Summary) -> Value {
    let describe = |split: &shardmill_ingest::Split| {
        let dataset = Dataset::open(&split.dataset).unwrap();
        assert_eq!(dataset.verify(drop), Ok(vec![]));
        let origins = dataset.provenance(0..split.documents).unwrap();
        json!({"value": split.value, "hash": dataset.manifest().content_hash, "origins": origins})
    };
    summary.splits.iter().map(describe).collect()
}

#[test]
fn each_value_gets_the_dataset_that_a_filter_would_give() {
    let desk = Desk::decoding();
    let mut options = many_languages(&desk);
    options.out = desk.path("in/out");
    let summary = ingest(&options, drop).unwrap();
    let names = summary.splits.iter().map(|it| it.dataset.strip_prefix(&options.out).unwrap());
    let names: Vec<_> = names.map(|name| name.split("--").next().unwrap()).collect();
    assert_eq!(names, ["/3", "/___x", "/_none", "/data", "/en", "/zh", "/中文"]);
    assert!(summary.splits[3].dataset.contains("/data--"));
    assert_eq!(summary.splits.iter().map(|it| it.documents).sum::<u64>(), 238);
    let found = splits(&summary);
    let first = json!({"meta.tags": [3], "meta.lang": "../x"});
    assert_eq!(found[1]["origins"][0]["fields"], first);
    for split in found.as_array().unwrap().iter().filter(|split| !split["value"].is_null()) {
        let mut alone = desk.options(&["in/a.jsonl"]);
        let condition = format!("meta.lang in [{}]", split["value"]);
        alone.filter = [options.filter.clone(), vec![condition.parse().unwrap()]].concat();
        assert_eq!(json!(ingest(&alone, drop).unwrap().content_hash), split["hash"]);
        fs::remove_dir_all(alone.out).unwrap();
    }
    // As an input it has each document once, with its fields, and can show what it drops.
    let mut merged = desk.options(&["in/out"]);
    (merged.split_by, merged.filter) =
        (options.split_by.clone(), vec!["meta.tags.0 > 0".parse().unwrap()]);
    let without_first = ingest(&merged, drop).unwrap();
    assert_eq!((without_first.counts.documents, &splits(&without_first)[1]), (237, &found[1]));
    let mut texts = Vec::new();
    let shown = dropped_documents(&Dataset::open(&merged.out).unwrap(), "", 9, |document| {
        texts.extend(document.text);
        Ok(())
    });
    let first: Vec<_> = "text number 0".bytes().map(u32::from).chain([END]).collect();
    let first = Dataset::open(&options.out).unwrap().decode(&first).unwrap();
    assert_eq!((shown, texts), (Ok(()), vec![first]));
    // Its own output is no input, and a kill between the commits leaves only those to be made.
    assert!(ingest(&options, drop).unwrap().already_done);
    fs::remove_dir_all(desk.path("in/out/zh/log")).unwrap();
    let again = ingest(&options, drop).unwrap();
    assert!(!again.already_done && splits(&again) == found);
    fs::remove_dir_all(desk.path("in/out/zh")).unwrap();
    assert!(failure(&options).contains("its shards have been deleted"));
}

#[test]
fn a_split_is_the_same_however_its_tasks_run() {
    for rewrites in [false, true] {
        let desk = Desk::new();
        let mut options = many_languages(&desk);
        (options.dedup, options.shuffle) = (rewrites.then_some(Dedup::Exact), rewrites);
        let outcome = |summary: Summary| {
            let store = shardmill_store::open(&summary.dataset).unwrap();
            let files = shardmill_store::block_on(store.list("")).unwrap();
            let shards = files.iter().filter(|file| file.path.ends_with(".shard")).count();
            assert_eq!(shards as u64, summary.shards, "no attempt leaves its files behind");
            let outcome = json!([splits(&summary), summary.counts, summary.content_hash]);
            fs::remove_dir_all(summary.dataset).unwrap();
            outcome
        };
        let mut whole = options.clone();
        whole.task_bytes = None;
        let expected = outcome(ingest(&whole, drop).unwrap());
        assert_eq!(expected[1]["documents"], if rewrites { 210 } else { 238 });
        assert_eq!(outcome(ingest_on(&mut Wasteful::default(), &options, drop).unwrap()), expected);

        let element = |name: &str| ingest_share(name.parse().unwrap(), &options, drop).unwrap();
        element("1/2");
        let resumed = ingest(&options, drop).unwrap();
        assert!(resumed.resumed_tasks > 0);
        assert_eq!(outcome(resumed), expected);
        element("1/2");
        element("0/2");
        options.finish = true;
        assert_eq!(outcome(ingest(&options, drop).unwrap()), expected);
    }
}

#[test]
fn an_append_reaches_the_datasets_of_its_values() {
    let desk = Desk::new();
    let mut options = many_languages(&desk);
    ingest(&options, drop).unwrap();
    let new = ["en", "fr"].map(|lang| json!({"text": lang, "n": 0, "meta": {"lang": lang}}));
    desk.put("new.jsonl", records(new));
    (options.inputs, options.append) = (vec![desk.path("new.jsonl")], true);
    // A field that the dataset has is no misspelling, though these records lack it.
    options.keep_field = vec!["meta.tags".into(), "n".into()];
    assert_eq!(ingest(&options, drop).unwrap().splits.len(), 8);
    let open = |name: &str| Dataset::open(&desk.path(&format!("out/{name}"))).unwrap();
    let state = |name| (open(name).version(), open(name).manifest().documents);
    assert_eq!(["en", "fr", "zh"].map(state), [(2, 35), (1, 1), (1, 34)]);
    assert_eq!(open("en").manifest().fields, ["meta.tags", "meta.lang", "n"]);
    assert_eq!(open("en").provenance(34..35).unwrap()[0].field("n"), Some("0"));
    options.split_by = None;
    assert!(failure(&options).contains("is split by \"meta.lang\", and this append differs"));
}

#[test]
fn an_unknown_field_too_many_values_or_a_taken_place_commit_nothing() {
    let desk = Desk::new();
    let data = records((0..257).map(|n| json!({"text": "x", "n": n, "meta": {"lang": "en"}})));
    let plain = desk.file("in.jsonl", data);
    let unknown = "no record has a value for the field \"lang\"";
    let changes: [(fn(&mut Options), _); 5] = [
        (|it| it.keep_field = vec!["n".into(), "lang".into()], unknown),
        (|it| it.split_by = Some("lang".into()), "\"meta.lang\""),
        (|it| it.filter = vec!["n > 3 or lang == en".parse().unwrap()], unknown),
        (|it| it.split_by = Some("n".into()), "\"n\" has more than 256 values"),
        (|it| (it.split_by, it.task_bytes) = (Some("n".into()), NonZero::new(6000)), "256 values"),
    ];
    for (change, cause) in changes {
        let mut options = plain.clone();
        change(&mut options);
        refused(&options, cause);
        assert!(Dataset::open(&options.out).is_err());
    }
    let mut options = plain.clone();
    options.out = desk.path("out/en");
    ingest(&options, drop).unwrap();
    (options.out, options.split_by) = (plain.out, Some("meta.lang".into()));
    assert!(failure(&options).contains("out/en already holds another dataset"));
    assert!(Dataset::open(&options.out).is_err());
}

#[test]
fn drops_are_counted_by_rule_and_shown_with_their_text() {
    let desk = Desk::new();
    let texts = [("first", 1), ("low", 0), ("first", 1), ("x", 1), ("lower", 0)];
    let data = records(texts.map(|(text, n)| json!({"text": text, "n": n})));
    let mut options = desk.file("in.jsonl", data + "{\n");
    options.filter = vec!["n > 0".parse().unwrap()];
    (options.min_tokens, options.dedup) = (Some(3), Some(Dedup::Exact));
    options.on_error = shardmill_ingest::OnError::Skip;
    options.dry_run = true;
    let tried = ingest(&options, drop).unwrap();
    assert!(!fs::exists(&options.out).unwrap());
    options.dry_run = false;
    let summary = ingest(&options, drop).unwrap();
    assert_tidy(&options);
    let rules = json!({"filter:n > 0": 2, "min_tokens": 1, "duplicate": 1});
    assert_eq!(json!(summary.counts.dropped_by_rule), rules);
    assert_eq!(tried.counts, summary.counts);
    assert_eq!(tried.estimate.unwrap().stored_bytes, summary.stored_bytes);

    let shown = |rule, limit| {
        let mut found = Vec::new();
        let dataset = Dataset::open(&options.out).unwrap();
        let result = dropped_documents(&dataset, rule, limit, |document| {
            found.push(json!([document.row, document.text]));
            Ok(())
        });
        result.map(|()| Value::from(found)).unwrap()
    };
    assert_eq!(shown("", 9), json!([[2, "low"], [4, "x"], [5, "lower"], [3, "first"], [6, null]]));
    assert_eq!(shown("filter", 1), json!([[2, "low"]]));
    assert!(!fs::read_to_string(summary.dropped_file.unwrap()).unwrap().contains("lower"));
    fs::remove_file(desk.path("in.jsonl")).unwrap();
    assert_eq!(shown("duplicate", 9), json!([[3, null]]));
}

#[test]
fn a_dry_run_reads_a_sample_from_all_over_and_scales_it() {
    let desk = Desk::new();
    // Padding makes the input large and leaves little to tokenize.
    let line = |n| format!("{}\n", json!({"text": "abc", "n": n, "pad": "x".repeat(100_000)}));
    desk.put("in/a.jsonl", line(0).repeat(400));
    desk.put("in/b.jsonl", line(1).repeat(800));
    let mut options = desk.options(&["in"]);
    options.filter = vec!["n > 0".parse().unwrap()];
    (options.dry_run, options.threads) = (true, Some(2));
    let summary = ingest(&options, drop).unwrap();
    let estimate = summary.estimate.unwrap();
    assert!(summary.counts.records < 700 && summary.counts.input_bytes < estimate.input_bytes);
    assert!(estimate.documents.abs_diff(800) < 80, "{estimate:?}");
    assert!(estimate.tokens.abs_diff(3200) < 320 && estimate.seconds > 0.0);
}
