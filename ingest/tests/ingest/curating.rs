//! Filters, duplicates and the shuffle, whose results do not depend on the tasks.

use std::{collections::VecDeque, fs, num::NonZero};

use fastrand::Rng;
use serde_json::{Value, json};
use shardmill_ingest::{
    Cluster, Condition, Dedup, Options, Step, Summary, ingest, ingest_on, ingest_share, run_task,
};
use shardmill_shards::Dataset;
use shardmill_store::Result;

use crate::{
    corpus::{assert_tidy, documents, exclusions, lines},
    desk::{Desk, failure, jsonl, with_flags},
};

fn records(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

/// 60 texts in two files, then a copy of the first 20 and a light edit of the next 20.
fn repetitive(desk: &Desk) -> (Vec<String>, Options) {
    let mut rng = Rng::with_seed(0);
    let mut text = |number| match number % 2 {
        0 => (0..600).map(|_| rng.lowercase()).collect(),
        _ => (0..200).map(|_| rng.char('一'..'龥')).collect::<String>(),
    };
    let texts: Vec<_> = (0..60).map(&mut text).collect();
    let edited = texts[20..40].iter().map(|text| format!("again: {text}!"));
    desk.put("in/a.jsonl", jsonl(&texts[..30]));
    desk.put("in/b.jsonl", jsonl(&texts[30..]));
    desk.put("in/c.jsonl", jsonl(&texts[..20].iter().cloned().chain(edited).collect::<Vec<_>>()));
    (texts, desk.options(&["in"]))
}

/// All that a run says of its result, but for locations and the work it took.
pub fn outcome(summary: &Summary) -> Value {
    let dataset = Dataset::open(&summary.dataset).unwrap();
    let origins = dataset.provenance(0..summary.counts.documents).unwrap();
    json!([summary.content_hash, summary.counts, exclusions(&summary.dropped_file), origins])
}

#[test]
fn filters_leave_records_out_and_say_why() {
    let desk = Desk::new();
    let data = records(&[
        json!({"text": "kept", "meta": {"score": 0.9}, "lang": "en"}),
        json!({"text": "poor", "meta": {"score": 0.1}, "lang": "en", "id": "b"}),
        json!({"text": "unscored", "lang": "en"}),
        json!({"text": "quoted", "meta": {"score": "3"}, "lang": "en"}),
        json!({"text": "autre", "meta": {"score": 1}, "lang": "fr"}),
        json!({"text": "x", "meta": {"score": 1}, "lang": "en"}),
        json!({"text": "far too long", "meta": {"score": 1}, "lang": "en"}),
        json!({"text": "", "meta": {"score": 0.5}, "lang": "en"}),
    ]);
    let mut options = desk.file("in.jsonl", data);
    options.filter = ["meta.score>=.5", "lang == en"].map(|text| text.parse().unwrap()).into();
    (options.min_tokens, options.max_tokens) = (Some(5), Some(7));
    let summary = ingest(&options, drop).unwrap();
    assert_eq!(documents(&options), [("kept".into(), 1), ("quoted".into(), 4)]);
    let counts = &summary.counts;
    assert_eq!((counts.records, counts.filtered, counts.empty, counts.tokens), (8, 5, 1, 12));
    let dropped = exclusions(&summary.dropped_file);
    let causes: Vec<_> = dropped
        .iter()
        .map(|note| format!("{} {}", note["row"], note["cause"].as_str().unwrap()))
        .collect();
    let expected = [
        "2 meta.score >= 0.5 fails: it is 0.1",
        "3 meta.score >= 0.5 fails: the field is missing or null",
        "5 lang == \"en\" fails: it is \"fr\"",
        "6 --min-tokens 5 fails: it has 2",
        "7 --max-tokens 7 fails: it has 13",
    ];
    assert_eq!((causes, &dropped[0]["id"]), (expected.map(String::from).into(), &json!("b")));
    assert_tidy(&options);

    (options.out, options.filter) = (desk.path("none"), vec!["scroe > 0".parse().unwrap()]);
    assert!(failure(&options).contains("no record has a value for the field \"scroe\""));
    options.filter = vec!["lang == de".parse().unwrap()];
    assert!(failure(&options).contains("in.jsonl:1, where lang == \"de\" fails: it is \"en\""));
}

#[test]
fn a_condition_that_could_be_misread_is_refused() {
    for text in ["score", ">1", "a>", "a => 1", "a>1 and b<2", "a>0,5", "a==null", "a==[1]", "a!1"]
    {
        assert!(text.parse::<Condition>().is_err(), "{text}");
    }
    for (text, meant) in
        [("a=='b c'", "a == \"b c\""), ("a=True", "a = true"), ("a<\"1\"", "a < \"1\"")]
    {
        assert_eq!(text.parse::<Condition>().unwrap().to_string(), meant);
    }
}

#[test]
fn the_first_of_each_kind_stays_and_each_copy_names_it() {
    let desk = Desk::new();
    let (texts, mut options) = repetitive(&desk);
    options.dedup = Some(Dedup::Exact);
    let counts = ingest(&options, drop).unwrap().counts;
    assert_eq!((counts.documents, counts.duplicates, counts.near_duplicates), (80, 20, 0));

    (options.out, options.dedup) = (desk.path("near"), Some(Dedup::Near));
    let summary = ingest(&options, drop).unwrap();
    assert_eq!(lines(&options), texts);
    let counts = &summary.counts;
    assert_eq!((counts.records, counts.duplicates, counts.near_duplicates), (100, 20, 20));
    assert_eq!((counts.documents, counts.text_bytes, counts.tokens), (60, 36_000, 36_060));
    for (note, number) in exclusions(&summary.dropped_file).iter().zip(0..) {
        let file = desk.path(if number < 30 { "in/a.jsonl" } else { "in/b.jsonl" });
        assert_eq!(note["of"], json!({"file": file, "row": number % 30 + 1}));
        let (reason, similarity) = (&note["reason"], note["similarity"].as_f64());
        assert_eq!(reason, if number < 20 { "duplicate" } else { "near_duplicate" });
        assert_eq!((&note["row"], similarity > Some(0.9)), (&json!(number + 1), number >= 20));
    }
    assert_tidy(&options);
}

#[test]
fn an_append_drops_copies_of_earlier_versions_and_nothing_of_those() {
    let desk = Desk::new();
    let (texts, mut options) = repetitive(&desk);
    std::fs::copy(desk.path("in/a.jsonl"), desk.path("copy.jsonl")).unwrap();
    let mut first = desk.options(&["in/a.jsonl", "copy.jsonl"]);
    first.shard_tokens = NonZero::new(10_000).unwrap();
    ingest(&first, drop).unwrap();
    (options.append, options.dedup) = (true, Some(Dedup::Near));
    let summary = ingest(&options, drop).unwrap();
    assert_eq!((summary.counts.duplicates, summary.counts.near_duplicates), (50, 20));
    assert_eq!(lines(&options), [&texts[..30], &texts[..]].concat());

    options.inputs = vec![desk.path("in/b.jsonl")];
    let nothing_new = ingest(&options, drop).unwrap();
    assert_eq!((nothing_new.counts.documents, nothing_new.content_hash), (0, summary.content_hash));
    assert_tidy(&options);
}

#[test]
fn a_shuffle_mixes_the_corpus_by_its_seed_and_masks_and_origins_follow() {
    let desk = Desk::new();
    let pair =
        |n: usize| json!({"prompt": "?".repeat(1 + n % 7), "completion": n.to_string(), "id": n});
    let mut options = desk.file("in.jsonl", records(&(0..1000).map(pair).collect::<Vec<_>>()));
    (options.prompt_field, options.chat_template) = (Some("prompt".into()), Some("none".into()));
    (options.shuffle, options.task_bytes) = (true, NonZero::new(20_000));
    let first = ingest(&options, drop).unwrap();
    let (dataset, found) = (Dataset::open(&options.out).unwrap(), documents(&options));
    let (origins, all) =
        (dataset.provenance(0..1000).unwrap(), dataset.documents(0, NonZero::<u64>::MAX).unwrap());
    for (((text, row), origin), tokens) in found.iter().zip(origins).zip(all) {
        let (number, prompt) = (row - 1, 1 + (*row as usize - 1) % 7);
        assert_eq!((&text[prompt..], origin.id), (&*number.to_string(), Some(number.to_string())));
        assert_eq!(tokens.flips, [0, prompt]);
    }
    let mut rows: Vec<_> = found.iter().map(|(_, row)| *row).collect();
    let early = rows[..100].iter().filter(|row| **row <= 500).count();
    let rising = rows.windows(2).filter(|pair| pair[0] < pair[1]).count();
    assert!((35..65).contains(&early) && (460..540).contains(&rising), "{early}, {rising}");
    rows.sort_unstable();
    assert!(rows.into_iter().eq(1..=1000));
    assert_tidy(&options);
    (options.out, options.seed) = (desk.path("other"), 1);
    assert_ne!(ingest(&options, drop).unwrap().content_hash, first.content_hash);
}

/// Runs each task twice, and the last one first.
#[derive(Default)]
pub struct Wasteful(VecDeque<(usize, String)>);

impl Cluster for Wasteful {
    fn start(&mut self, common: &str, tasks: Vec<String>, _: u16) -> Result<()> {
        for (place, task) in tasks.iter().enumerate().rev() {
            self.0.push_back((place, run_task(common, task)));
            run_task(common, task);
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<(usize, String)> {
        Ok(self.0.pop_front().unwrap())
    }
}

/// Its workers have another folder under the output's name.
struct Unshared(Wasteful, [String; 2]);

impl Cluster for Unshared {
    fn start(&mut self, common: &str, tasks: Vec<String>, cores: u16) -> Result<()> {
        self.0.start(&common.replace(&self.1[0], &self.1[1]), tasks, cores)
    }

    fn wait(&mut self) -> Result<(usize, String)> {
        self.0.wait()
    }
}

#[test]
fn shards_on_a_workers_own_disk_are_not_committed() {
    let desk = Desk::new();
    let options = desk.file("in.jsonl", jsonl(&["one"]));
    let mut cluster = Unshared(Wasteful::default(), [options.out.clone(), desk.path("elsewhere")]);
    let error = with_flags(&ingest_on(&mut cluster, &options, drop).unwrap_err());
    assert!(error.contains("an --out that all machines share"), "{error}");
    assert!(Dataset::open(&options.out).is_err());
}

#[test]
fn one_task_many_tasks_a_cluster_and_a_job_array_give_the_same() {
    let desk = Desk::new();
    let (_, mut options) = repetitive(&desk);
    (options.dedup, options.shuffle) = (Some(Dedup::Near), true);
    let expected = outcome(&ingest(&options, drop).unwrap());
    options.task_bytes = NonZero::new(12_000);
    let check = |options: &Options, summary: Summary| {
        assert!(summary.tasks > 15 && outcome(&summary) == expected);
        assert_tidy(options);
        fs::remove_dir_all(&options.out).unwrap();
        summary
    };
    options.out = desk.path("again");
    check(&options, ingest(&options, drop).unwrap());
    check(&options, ingest_on(&mut Wasteful::default(), &options, drop).unwrap());

    let mut finish = options.clone();
    finish.finish = true;
    assert!(failure(&finish).contains("no --task has run"));
    let element =
        |index: u32| ingest_share(format!("{index}/4").parse().unwrap(), &options, drop).unwrap();
    element(1);
    assert!(failure(&finish).contains("run --task I/4 for I in 0,2-3, and then --finish"));
    assert_eq!([3, 0, 2].map(|index| element(index).step), [Some(Step::Tokenizing); 3]);
    // Each further round of the array takes another step off the finishing one.
    for step in [Step::Matching, Step::Rewriting, Step::Shuffling] {
        assert_eq!([3, 2, 1, 0].map(element)[3].step, Some(step));
    }
    assert_eq!(element(0).step, None);
    let summary = check(&options, ingest(&finish, drop).unwrap());
    assert_eq!(summary.resumed_tasks, summary.tasks);
}

#[test]
fn a_damaged_work_file_is_never_taken_for_whole() {
    for name in ["keys", "000000.shard"] {
        let desk = Desk::new();
        let (_, mut options) = repetitive(&desk);
        options.dedup = Some(Dedup::Near);
        ingest_share("0/1".parse().unwrap(), &options, drop).unwrap();
        let folders = fs::read_dir(desk.path("out/data")).unwrap();
        let path = folders
            .map(|folder| folder.unwrap().path().join(name))
            .find(|path| path.exists())
            .unwrap();
        let mut data = fs::read(&path).unwrap();
        data[100] ^= 1;
        fs::write(path, data).unwrap();
        let work = desk.path("out/data/v1-work");
        assert!(failure(&options).contains(&format!("delete {work} to start")));
        fs::remove_dir_all(work).unwrap();
        assert_eq!(ingest(&options, drop).unwrap().counts.documents, 60);
        assert_tidy(&options);
    }
}
