//! Language, quality and decontamination.

use std::{fs, num::NonZero};

use fastrand::Rng;
use serde_json::json;
use shardmill_ingest::{Language, Options, Quality, Summary, ingest, ingest_on, ingest_share};

use crate::{
    corpus::{exclusions, lines},
    curating::{Wasteful, outcome},
    desk::{Desk, failure, jsonl, refused},
};

const ENGLISH: &str = "The mill stands where the river bends below the village. Farmers have \
    brought their grain to it for three hundred years. Its wheel was rebuilt after a flood, with \
    oak from the same hills. Visitors can still buy flour there on most days of the week. Nobody \
    remembers a winter in which the stones stopped turning.";
const GERMAN: &str = "Die Mühle steht dort, wo der Fluss unterhalb des Dorfes eine Biegung macht. \
    Seit dreihundert Jahren bringen die Bauern ihr Getreide hierher. Nach einem Hochwasser wurde \
    das Rad mit Eichenholz aus denselben Hügeln erneuert. Besucher können an den meisten Tagen der \
    Woche frisches Mehl kaufen. Niemand erinnert sich an einen Winter ohne das Geräusch der Steine.";
const CHINESE: &str = "磨坊坐落在村子下游河流转弯的地方。三百年来，农民一直把粮食送到这里。";
const JAPANESE: &str =
    "水車小屋は村の下流にあります。農家は三百年のあいだ、ここへ穀物を運んできました。";
const QUESTION: &str = "A baker sells 12 loaves each morning. How many does she sell in a week?";

/// Each record's text if it is kept, or else the rule that drops it.
fn fates(options: &Options) -> (Summary, Vec<String>) {
    let summary = ingest(options, drop).unwrap();
    let mut fates = lines(options);
    for dropped in summary.dropped_file.iter().flat_map(|_| exclusions(&summary.dropped_file)) {
        let row = dropped["row"].as_u64().unwrap() as usize;
        fates.insert(row - 1, dropped["rule"].as_str().unwrap().into());
    }
    fs::remove_dir_all(&options.out).unwrap();
    (summary, fates)
}

#[track_caller]
fn assert_fates(cases: &[(String, &str)], set: impl FnOnce(&mut Options)) {
    let desk = Desk::new();
    let texts: Vec<_> = cases.iter().map(|(text, _)| text).collect();
    let mut options = desk.file("in.jsonl", jsonl(&texts));
    set(&mut options);
    for ((text, expected), fate) in cases.iter().zip(fates(&options).1) {
        assert_eq!(fate, if *expected == "kept" { text } else { *expected }, "{text}");
    }
}

/// Lines of made-up words, none of which comes twice.
fn filler(lines: usize, words: usize, [start, end]: [&str; 2]) -> String {
    let mut rng = Rng::with_seed(0);
    let mut word = |_| (0..5).map(|_| rng.lowercase()).collect::<String>();
    let mut line =
        |_| format!("\n{start}{}{end}", Vec::from_iter((0..words).map(&mut word)).join(" "));
    (0..lines).map(&mut line).collect()
}

#[test]
fn each_of_gophers_rules_drops_its_kind_of_text() {
    let with = |more: &str| format!("{ENGLISH}{more}");
    let phrase = " red barns near old green fields";
    let cases = [
        (with(""), "kept"),
        (ENGLISH.replace(". ", ".\r\n") + "\r\n", "kept"),
        (ENGLISH[..200].into(), "gopher:word_count"),
        (with(&filler(10_000, 10, ["", ""])), "gopher:word_count"),
        (with(&format!(" {}", "the".repeat(200))), "gopher:word_length"),
        (with(&" #".repeat(8)), "gopher:hashes"),
        (with(&filler(8, 1, ["", "... so"])).replace('\n', " "), "kept"),
        (with(&filler(12, 1, ["…", ""])).replace('\n', " "), "gopher:ellipses"),
        (with(&filler(10, 4, ["• ", ""])), "gopher:bullet_lines"),
        (with("\nRead more..."), "gopher:ellipsis_lines"),
        (with(" 1 2 3 4 5 6 7 8 9 10 11"), "gopher:alphabetic_words"),
        (
            ENGLISH
                .replace("the ", "our ")
                .replace(" to ", " at ")
                .replace(" of ", " in ")
                .replace("have", "had"),
            "gopher:stop_words",
        ),
        (with("\r\n\r\nHome\r\n\r\nHome"), "gopher:duplicate_paragraphs"),
        (with("\nHome\nHome"), "gopher:duplicate_lines"),
        (with(&format!("\na\nb\n{ENGLISH}")), "gopher:duplicate_line_chars"),
        (with(&filler(12, 1, ["cheap tickets ", ""])), "gopher:top_2_gram"),
        (with(&format!(" {}", &ENGLISH[..130])), "gopher:duplicate_5_grams"),
        (with(&format!("{phrase} and{phrase}")), "kept"),
    ];
    assert_fates(&cases, |options| options.quality = Some(Quality::Gopher));
}

#[test]
fn c4_removes_lines_and_drops_pages() {
    let with = |more: &str| format!("{ENGLISH}\n{more}");
    let litter = "Home page and more\nToo short.\nPlease turn on JavaScript now.\n\
                  Read our Privacy Policy.\nThere is more...\n\nif (a) { b }";
    let cases = [
        (with(litter), ENGLISH),
        (ENGLISH.replace("years.", "years.[12][edit]"), ENGLISH),
        (with(&format!("A long {}.", "o".repeat(1001))), ENGLISH),
        (with("It is called Lorem Ipsum."), "c4:lorem_ipsum"),
        (with("Write { and then stop."), "c4:curly_bracket"),
        (ENGLISH.replacen(". ", ", e.g. ", 1), "c4:sentences"),
    ];
    assert_fates(&cases, |options| options.quality = Some(Quality::C4));
}

#[test]
fn fineweb_adds_its_own_rules_to_the_others() {
    let with = |more: &str| format!("{ENGLISH}{more}");
    let cases = [
        (with("\nA heading without a full stop"), "kept"),
        (with("\nShare"), ENGLISH),
        (ENGLISH[..200].into(), "gopher:word_count"),
        (with("\nif (a) { b"), "c4:curly_bracket"),
        (with(&filler(8, 6, ["", ""])), "fineweb:punctuated_lines"),
        (with(&filler(3, 4, ["", "."])), "fineweb:short_lines"),
        (with(&filler(2, 8, ["", ".\nBack to top."])), "fineweb:duplicate_line_chars"),
    ];
    assert_fates(&cases, |options| options.quality = Some(Quality::Fineweb));
}

#[test]
fn rules_for_english_leave_other_scripts_and_languages_alone() {
    let marked_up = format!("See https://example.org/mill {{a}}\n{CHINESE}\n{CHINESE}");
    let others = [CHINESE, JAPANESE, "Мельница стоит у реки", &marked_up, GERMAN];
    for quality in [Quality::Gopher, Quality::C4, Quality::Fineweb] {
        let cases = others.map(|text| (text.into(), "kept"));
        assert_fates(&cases, |options| options.quality = Some(quality));
    }
}

#[test]
fn only_the_given_languages_are_kept() {
    let basque = "Errota herriaren azpian dago, ibaiak bihurgunea egiten duen tokian. Nekazariek \
        hirurehun urtez ekarri dute hona beren garia. Gurpila uholde baten ondoren berritu zuten.";
    let cases = [
        (ENGLISH.into(), "kept"),
        (format!("{GERMAN} {}", ENGLISH.repeat(20)), "kept"),
        ("What is the capital of France?".into(), "kept"),
        (format!("Install it with pip from https://example.org/packages/mill {CHINESE}"), "kept"),
        (format!("{ENGLISH} {}", GERMAN.repeat(20)), "language"),
        (JAPANESE.into(), "language"),
        (basque.into(), "language"),
        ("1 + 2 = 3".into(), "language"),
    ];
    let languages = ["EN", "zho"].map(|code| code.parse().unwrap());
    assert_fates(&cases, |options| options.language = languages.into());
    let error = "klingon".parse::<Language>().unwrap_err();
    assert!(error.contains("\"klingon\" cannot be detected; choose from af, ak"), "{error}");
}

#[test]
fn passages_are_found_however_they_are_spelled_and_counted_for_each_set() {
    let desk = Desk::new();
    let long = filler(1, 250, ["", ""]);
    let math = json!({"id": 1, "task": {"question": QUESTION, "choices": ["84", "None of these"]}});
    desk.put("math.jsonl", format!("{math}\n{}", json!({"context": long})));
    desk.put("east/zh.csv", format!("id,题目\n1,{CHINESE}\n"));
    desk.put("east/ja.csv", format!("id,q\n1,{JAPANESE}\n"));
    desk.put("unused.txt", format!("{GERMAN}\n"));
    let texts = [
        "Quiz:\nA BAKER sells １２ loaves each\n  morning -- how many does she sell in a week"
            .into(),
        format!("{}{QUESTION}", CHINESE.replace('。', " . ").replace("河流", "河 流")),
        format!("答え：{}", JAPANESE.replace('、', ",")),
        format!("Half of it: {}", &long[300..1100]),
        QUESTION.replace("12", "13"),
        format!("84, or none of these. {}", &QUESTION[..60]),
    ];
    let mut options = desk.file("in.jsonl", jsonl(&texts));
    let sets = ["math.jsonl", "east", "unused.txt"].map(|name| desk.path(name));
    options.decontaminate = sets.to_vec();
    let summary = ingest(&options, drop).unwrap();
    assert_eq!(lines(&options), texts[4..]);
    assert_eq!(sets.each_ref().map(|set| summary.counts.contaminated[set]), [3, 2, 0]);
    let cause =
        format!("it has a passage of {}, line 1, and of {}/zh.csv, line 2", sets[0], sets[1]);
    assert_eq!(exclusions(&summary.dropped_file)[1]["cause"], cause);

    (options.out, options.decontaminate) = (desk.path("fields"), sets[..1].into());
    options.decontaminate_field = vec!["context".into()];
    assert_eq!(ingest(&options, drop).unwrap().counts.filtered, 1);
}

#[test]
fn conversations_are_decontaminated() {
    let desk = Desk::new();
    desk.put("eval.txt", QUESTION);
    let pairs = [[QUESTION, "84"], ["Ask me one.", QUESTION], ["Hello", "there"]];
    let pairs =
        pairs.map(|[prompt, completion]| json!({"prompt": prompt, "completion": completion}));
    let mut options = desk.file("in.json", json!(pairs).to_string());
    (options.prompt_field, options.chat_template) = (Some("prompt".into()), Some("none".into()));
    options.decontaminate = vec![desk.path("eval.txt")];
    assert_eq!(ingest(&options, drop).unwrap().counts.documents, 1);
    options.quality = Some(Quality::C4);
    assert!(failure(&options).contains("--quality has rules for web pages"));
}

#[test]
fn a_dataset_is_judged_as_its_text_would_be() {
    let desk = Desk::decoding();
    let texts = [&format!("Home\n{ENGLISH}"), GERMAN, &format!("{ENGLISH} {QUESTION}"), CHINESE];
    let raw = desk.file("in.jsonl", jsonl(&texts));
    ingest(&raw, drop).unwrap();
    desk.put("eval.txt", QUESTION);
    let mut options = desk.options(&["out"]);
    (options.out, options.quality) = (desk.path("curated"), Some(Quality::C4));
    options.decontaminate = vec![desk.path("eval.txt")];
    options.language = ["en", "zh"].map(|code| code.parse().unwrap()).into();
    ingest(&options, drop).unwrap();
    assert_eq!(lines(&options), [ENGLISH, CHINESE]);
}

#[test]
fn a_bad_evaluation_set_is_one_error_and_nothing_is_written() {
    let desk = Desk::new();
    let mut options = desk.file("in.jsonl", jsonl(&[ENGLISH]));
    let cut_short = jsonl(&[QUESTION]) + "{\"text\": \"A baker\n";
    for (name, data, cause) in [
        ("cut.jsonl", cut_short.as_bytes(), "cut.jsonl, line 2: it is not JSON"),
        ("short.jsonl", b"{\"answer\": \"B\"}", "short.jsonl has no text of 32 letters"),
        ("empty.csv", b"", "empty.csv has no text of 32 letters"),
        ("ragged.csv", b"q,a\n1,2\n1,2\n1,2\n3,4,5\n", "ragged.csv, line 5: it has 3 cells"),
        ("page.parquet", b"<html>Not found</html>", "page.parquet: it is not a whole Parquet file"),
        ("latin.txt", b"caf\xe9\n", "latin.txt, line 1"),
    ] {
        desk.put(name, data);
        options.decontaminate = vec![desk.path(name)];
        refused(&options, cause);
    }
    options.decontaminate = vec![desk.path("missing.jsonl")];
    refused(&options, "evaluation set: there is no file or folder");
    desk.put("missing.jsonl", jsonl(&[QUESTION]));
    options.decontaminate_field = vec!["text".into(), "qestion".into()];
    refused(&options, "has the field \"qestion\"");
}

#[test]
fn every_executor_gives_the_same_and_a_changed_set_starts_over() {
    let desk = Desk::new();
    let kinds = [ENGLISH, GERMAN, CHINESE, QUESTION, &format!("{ENGLISH}\n{QUESTION}")];
    let texts: Vec<_> = (0..100).map(|n| format!("{}\nPage {n}", kinds[n % 5])).collect();
    let mut options = desk.file("in.jsonl", jsonl(&texts));
    desk.put("eval.txt", QUESTION);
    options.decontaminate = vec![desk.path("eval.txt")];
    options.language = ["en", "zh"].map(|code| code.parse().unwrap()).into();
    options.quality = Some(Quality::Fineweb);
    let summary = ingest(&options, drop).unwrap();
    assert_eq!(summary.counts.documents, 40);
    assert_eq!(Vec::from_iter(summary.counts.dropped_by_rule.values()), [&20; 3]);
    let expected = outcome(&summary);

    (options.out, options.task_bytes) = (desk.path("cluster"), NonZero::new(4000));
    assert_eq!(outcome(&ingest_on(&mut Wasteful::default(), &options, drop).unwrap()), expected);

    // Half of the job is done with another text of the same size in the set.
    options.out = desk.path("array");
    let element = |share: &str| ingest_share(share.parse().unwrap(), &options, drop).unwrap();
    desk.put("eval.txt", QUESTION.replace("12", "13"));
    element("0/2");
    desk.put("eval.txt", QUESTION);
    element("1/2");
    let resumed = ingest(&options, drop).unwrap();
    assert!((1..resumed.tasks).contains(&resumed.resumed_tasks));
    assert_eq!(outcome(&resumed), expected);

    desk.put("eval.txt", QUESTION.replace("12", "13"));
    assert!(failure(&options).contains("made from other inputs or settings"));
}
