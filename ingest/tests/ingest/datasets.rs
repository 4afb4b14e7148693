//! Datasets as inputs, and as what new documents are compared with.

use std::{fs, num::NonZero};

use fastrand::Rng;
use serde_json::{Value, json};
use shardmill_ingest::{
    Dedup, OnError, Options, Step, Summary, dropped_documents, ingest, ingest_on, ingest_share,
};
use shardmill_shards::Dataset;

use crate::{
    corpus::{assert_tidy, exclusions, lines},
    curating::Wasteful,
    desk::{Desk, END, added, byte_tokenizer, failure, jsonl, refused},
};

/// A desk whose tokenizer decodes. `merging` has the tokens "ab" and " a" too, and a start token.
fn desk() -> Desk {
    let desk = Desk::decoding();
    let mut file = byte_tokenizer();
    file["decoder"] = file["pre_tokenizer"].clone();
    file["model"]["vocab"]["ab"] = 256.into();
    file["model"]["vocab"]["Ġa"] = 257.into();
    file["model"]["merges"] = json!(["a b", "Ġ a"]);
    file["added_tokens"] = json!([added(258, "<|endoftext|>", true), added(259, "<s>", true)]);
    file["post_processor"] =
        json!({"type": "BertProcessing", "cls": ["<s>", 259], "sep": ["<|endoftext|>", 258]});
    desk.put("merging/tokenizer.json", file.to_string());
    desk
}

fn options(desk: &Desk, inputs: &[&str], tokenizer: &str, out: &str) -> Options {
    let tokenizer = if tokenizer.is_empty() { String::new() } else { desk.path(tokenizer) };
    Options::new(inputs.iter().map(|name| desk.path(name)), &tokenizer, &desk.path(out))
}

fn make(
    desk: &Desk,
    inputs: &[&str],
    tokenizer: &str,
    out: &str,
    set: fn(&mut Options),
) -> Summary {
    let mut options = options(desk, inputs, tokenizer, out);
    set(&mut options);
    ingest(&options, drop).unwrap()
}

/// The documents, their masks, their origins and their fields.
fn contents(location: &str) -> Value {
    let dataset = Dataset::open(location).unwrap();
    let manifest = dataset.manifest();
    let origins = dataset.provenance(0..manifest.documents).unwrap();
    json!([manifest.content_hash, manifest.tokenizer.eos, manifest.fields, format!("{origins:?}")])
}

fn prose(rng: &mut Rng) -> String {
    let word = |_| (0..4).map(|_| rng.char('a'..='h')).collect::<String>();
    (0..120).map(word).collect::<Vec<_>>().join(" ") + " 中\n"
}

/// Puts 20 texts with ids and scores in each of a.jsonl and b.jsonl.
fn scored(desk: &Desk) -> Vec<String> {
    let mut rng = Rng::with_seed(0);
    let texts: Vec<_> = (0..40).map(|_| prose(&mut rng)).collect();
    let record =
        |n: usize| json!({"text": texts[n], "id": format!("d{n}"), "meta": {"score": n % 4}});
    for (name, numbers) in [("a.jsonl", 0..20), ("b.jsonl", 20..40)] {
        desk.put(name, numbers.map(|n| format!("{}\n", record(n))).collect::<String>());
    }
    texts
}

fn keep(options: &mut Options) {
    options.keep_field = vec!["meta".into()];
    options.shard_tokens = NonZero::new(3000).unwrap();
}

#[test]
fn datasets_give_what_their_files_give_and_nothing_is_tokenized_again() {
    let desk = desk();
    scored(&desk);
    make(&desk, &["a.jsonl"], "model", "sets/a", keep);
    make(&desk, &["b.jsonl"], "model", "sets/b", keep);
    let curate = |options: &mut Options| {
        options.filter = vec!["meta.score > 0".parse().unwrap(), "id != d5".parse().unwrap()];
        options.shuffle = true;
    };
    let mut direct = options(&desk, &["a.jsonl", "b.jsonl"], "model", "direct");
    keep(&mut direct);
    curate(&mut direct);
    assert_eq!(ingest(&direct, drop).unwrap().counts.documents, 29);

    make(&desk, &["sets/a"], "", "sets/a/within", |_| {});
    let named = &["sets/a", "sets/b/"][..];
    for (inputs, out) in [(named, "named"), (&["sets"], "folder"), (&["sets/[ab]"], "glob")] {
        let summary = make(&desk, inputs, "", out, curate);
        assert_eq!((summary.counts.files, summary.counts.text_bytes), (2, 0));
        assert_eq!(contents(&summary.dataset), contents(&direct.out));
        assert!(make(&desk, inputs, "", out, curate).already_done);
    }
    let mut mixed = options(&desk, &["sets/a", "b.jsonl"], "", "mixed");
    keep(&mut mixed);
    curate(&mut mixed);
    ingest(&mixed, drop).unwrap();
    assert_eq!(contents(&mixed.out), contents(&direct.out));
    assert_tidy(&mixed);

    let mut wrong = options(&desk, &["sets/a"], "", "wrong");
    wrong.filter = vec!["lang == en".parse().unwrap()];
    refused(&wrong, "sets/a has not kept; it has [\"meta\"]");
    desk.put("sets/more.jsonl", jsonl(&["more"]));
    refused(&options(&desk, &["sets"], "model", "wrong"), "holds both the dataset");
    refused(&options(&desk, &["a.jsonl"], "", "wrong"), "is needed, unless an input is a dataset");
    let mut again = options(&desk, &["sets/a"], "", "direct");
    again.append = true;
    assert!(failure(&again).contains("this append would store it and others again"));
}

#[test]
fn named_documents_are_left_out() {
    let desk = desk();
    let texts = scored(&desk);
    make(&desk, &["a.jsonl", "b.jsonl"], "model", "all", keep);
    desk.put("bad.txt", format!("\u{feff}{}:2\r\nd2\r\n\r\n", desk.path("a.jsonl")));
    let mut options = options(&desk, &["all"], "", "out");
    options.exclude =
        vec![format!("@{}", desk.path("bad.txt")), "*/b.jsonl:*".into(), "d19".into()];
    let summary = ingest(&options, drop).unwrap();
    assert_eq!(lines(&options), [&texts[..1], &texts[3..19]].concat());
    assert_eq!(summary.counts.dropped_by_rule["exclude"], 23);
}

#[test]
fn another_tokenizer_or_end_token_gives_what_the_files_would_masks_included() {
    let desk = desk();
    scored(&desk);
    let pair = |(prompt, completion)| json!({"prompt": prompt, "completion": completion});
    let pairs = [("say ab", "b ab"), ("中文", " a中"), ("ab ", " ab\n"), ("", "b")];
    desk.put("pairs.jsonl", pairs.map(|it| format!("{}\n", pair(it))).concat());
    let as_pairs = |options: &mut Options| {
        options.prompt_field = Some("prompt".into());
        options.chat_template = Some("none".into());
    };
    for (file, set) in [("a.jsonl", keep as fn(&mut Options)), ("pairs.jsonl", as_pairs)] {
        let made =
            ["model", "merging"].map(|it| make(&desk, &[file], it, &format!("{file}-{it}"), set));
        for (from, to, expected) in [("model", "merging", &made[1]), ("merging", "model", &made[0])]
        {
            let summary = make(&desk, &[&format!("{file}-{from}")], to, "out", |_| {});
            assert_eq!(contents(&summary.dataset), contents(&expected.dataset), "{file} to {to}");
            fs::remove_dir_all(summary.dataset).unwrap();
        }
    }

    // A new token that spans the prompt's end has loss.
    desk.put("spanning.jsonl", pair(("中 ", "a b")).to_string());
    make(&desk, &["spanning.jsonl"], "model", "spanning", as_pairs);
    let spanning = make(&desk, &["spanning"], "merging", "spanned", |_| {});
    let document = Dataset::open(&spanning.dataset).unwrap().document(0).unwrap();
    assert_eq!((document.to_vec()[4], document.flips), (257, vec![0, 4]));

    let bare = |options: &mut Options| {
        keep(options);
        (options.bos, options.eos) = (Some("none".into()), Some("none".into()));
    };
    let unframed = contents(&make(&desk, &["a.jsonl"], "merging", "bare", bare).dataset);
    assert_eq!(contents(&make(&desk, &["a.jsonl-merging"], "", "cut", bare).dataset), unframed);
    let mut copy = options(&desk, &["bare"], "", "copy");
    let summary = ingest_on(&mut Wasteful::default(), &copy, drop).unwrap();
    assert_eq!(contents(&summary.dataset), unframed);
    (copy.inputs, copy.out) = (vec![desk.path("a.jsonl-merging")], desk.path("whole copy"));
    assert_eq!(ingest(&copy, drop).unwrap().bos.unwrap().token, "<s>");
    assert_eq!(Dataset::open(&copy.out).unwrap().decode(&[259, 256]).unwrap(), "<s>ab");
    assert_tidy(&copy);
    let framed = make(&desk, &["bare"], "merging", "framed", |_| {});
    assert_eq!(contents(&framed.dataset), contents(&desk.path("a.jsonl-merging")));

    let mut wrong = options(&desk, &["pairs.jsonl-model"], "", "wrong");
    wrong.eos = Some("none".into());
    refused(&wrong, "holds conversations, whose start and end tokens cannot be changed");
    refused(
        &options(&desk, &["bare", "a.jsonl-model"], "", "wrong"),
        "has another vocabulary than",
    );
}

#[test]
fn what_cannot_be_tokenized_again_faithfully_is_refused_by_name() {
    let desk = desk();
    desk.put("in.jsonl", jsonl(&["One", "two<|endoftext|>parts"]));
    let mut file: Value =
        serde_json::from_slice(&fs::read(desk.path("model/tokenizer.json")).unwrap()).unwrap();
    file["normalizer"] = json!({"type": "Lowercase"});
    desk.put("lower/tokenizer.json", file.to_string());
    make(&desk, &["in.jsonl"], "lower", "lossy", |_| {});
    refused(&options(&desk, &["lossy"], "merging", "out"), "lower does not keep capital letters");
    assert_eq!(make(&desk, &["lossy"], "", "copy", |_| {}).counts.documents, 2);

    // Text that only spells a special token stays text, and a real one is never made text.
    make(&desk, &["in.jsonl"], "model", "spelled", |_| {});
    let direct = make(&desk, &["in.jsonl"], "merging", "direct", |_| {});
    assert_eq!(
        make(&desk, &["spelled"], "merging", "again", |_| {}).content_hash,
        direct.content_hash
    );
    let parse = |options: &mut Options| options.parse_special_tokens = true;
    make(&desk, &["in.jsonl"], "model", "parsed", parse);
    let mut options = options(&desk, &["parsed"], "merging", "out");
    let error = failure(&options);
    assert!(
        error.contains("in.jsonl, row 2") && error.contains("special token \"<|endoftext|>\""),
        "{error}"
    );
    options.on_error = OnError::Skip;
    assert_eq!(ingest(&options, drop).unwrap().counts.rejected, 1);
    let direct = make(&desk, &["in.jsonl"], "merging", "direct parsed", parse);
    assert_eq!(
        make(&desk, &["parsed"], "merging", "kept", parse).content_hash,
        direct.content_hash
    );
}

#[test]
fn conversations_are_merged_and_deduplicated_as_they_are_but_get_no_other_tokenizer() {
    let desk = desk();
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}";
    desk.put("model/chat_template.jinja", template);
    let answer = prose(&mut Rng::with_seed(0));
    let chat = |answer: &str| {
        let messages = [("user", "Why?"), ("assistant", answer)];
        json!({"messages": messages.map(|(role, text)| json!({"role": role, "content": text}))})
    };
    desk.put("in.jsonl", format!("{}\n{}\n", chat(&answer), chat(&format!("{answer}!"))));
    let made = make(&desk, &["in.jsonl"], "model", "chats", |it| {
        it.messages_field = Some("messages".into())
    });
    let copy = make(&desk, &["chats"], "", "copy", |_| {});
    assert_eq!(contents(&copy.dataset), contents(&made.dataset));
    assert_eq!(Dataset::open(&copy.dataset).unwrap().manifest().tokenizer.turn_ends, [END]);
    let fewer = make(&desk, &["chats"], "", "fewer", |it| it.dedup = Some(Dedup::Near));
    assert_eq!(fewer.counts.near_duplicates, 1);
    refused(
        &options(&desk, &["chats"], "merging", "out"),
        "holds conversations in the chat template",
    );
}

#[test]
fn every_released_format_is_read() {
    let desk = desk();
    let golden = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/golden");
    let mut read = 0;
    for release in fs::read_dir(golden).unwrap() {
        for folder in fs::read_dir(release.unwrap().path()).into_iter().flatten() {
            let location = folder.unwrap().path().display().to_string();
            if Dataset::open(&location).is_ok() {
                let out = desk.path(&read.to_string());
                ingest(&Options::new([&location], "", &out), drop).unwrap();
                assert_eq!(contents(&out), contents(&location), "{location}");
                read += 1;
            }
        }
    }
    assert!(read >= 10, "{read}");
}

#[test]
fn what_other_datasets_hold_is_left_out_whatever_their_tokenizer() {
    let desk = desk();
    let texts = scored(&desk);
    make(&desk, &["a.jsonl"], "model", "a", keep);
    make(&desk, &["b.jsonl"], "merging", "b", keep);
    let edited = format!("again: {}", texts[30]);
    let new = [&texts[19], &texts[20], &edited, "new", "new"];
    let mut options = desk.file("new.jsonl", jsonl(&new));
    options.dedup_against = vec![desk.path("a"), desk.path("b")];
    let summary = ingest(&options, drop).unwrap();
    assert_eq!(lines(&options), new[2..]);
    let note = &exclusions(&summary.dropped_file)[1];
    assert_eq!(note["rule"], format!("dedup_against:{}", desk.path("b")));
    assert_eq!(note["of"], json!({"file": desk.path("b.jsonl"), "row": 1}));
    assert_tidy(&options);

    // Without `dedup`, an append is compared with nothing but those datasets.
    desk.put("later.jsonl", jsonl(&["new", &texts[0]]));
    let mut later = options.clone();
    (later.inputs, later.append) = (vec![desk.path("later.jsonl")], true);
    ingest(&later, drop).unwrap();
    assert_eq!(lines(&later), [&edited, "new", "new", "new"]);

    (options.out, options.dedup) = (desk.path("near"), Some(Dedup::Near));
    let counts = ingest(&options, drop).unwrap().counts;
    assert_eq!(
        (counts.duplicates, counts.near_duplicates, lines(&options)),
        (3, 1, vec!["new".into()])
    );
    (options.out, options.dedup_against) = (desk.path("wrong"), vec![desk.path("a.jsonl")]);
    refused(&options, "takes datasets");
    options.dedup_against = vec![desk.path("out")];
    options.inputs = vec![desk.path("out")];
    assert!(failure(&options).contains("every document is a copy of one in"));

    // An input that has grown may be appended if it is compared with the dataset itself.
    desk.put("later.jsonl", jsonl(&["new", "newer"]));
    later.dedup_against = vec![later.out.clone()];
    assert_eq!(ingest(&later, drop).unwrap().counts.documents, 1);
}

#[test]
fn a_dropped_document_is_not_shown_with_the_text_of_another_of_its_origin() {
    let desk = desk();
    for (out, texts) in [("a", &["first", "second", "third"][..]), ("b", &["x", "first"])] {
        desk.put("today.jsonl", jsonl(texts));
        make(&desk, &["today.jsonl"], "model", out, |_| {});
    }
    let shown = |tokenizer, out| {
        let summary = make(&desk, &["a", "b"], tokenizer, out, |it| {
            (it.min_tokens, it.dedup) = (Some(4), Some(Dedup::Exact));
        });
        let mut texts = Vec::new();
        dropped_documents(&Dataset::open(&summary.dataset).unwrap(), "", 9, |it| {
            texts.push(it.text);
            Ok(())
        })
        .unwrap();
        json!(texts)
    };
    assert_eq!(shown("", "copied"), json!(["x<|endoftext|>", "first<|endoftext|>"]));
    assert_eq!(shown("merging", "converted"), json!(["x<|endoftext|>", null]));
}

#[test]
fn kept_hashes_are_not_rounded() {
    let desk = desk();
    let hash = u128::MAX.to_string();
    let meta = format!(r#"{{"a":[-{hash},1.5,{}],"b":"\" {hash}"}}"#, u64::MAX);
    desk.put("in.jsonl", format!(r#"{{"text":"a","meta":{meta}}}"#));
    desk.put("in.csv", format!("text,meta\na,{hash}\nb,1234e56\nc,1e-3\n"));
    let summary = make(&desk, &["in.jsonl", "in.csv"], "model", "out", keep);
    let origins = Dataset::open(&summary.dataset).unwrap().provenance(0..4).unwrap();
    let kept = origins.iter().map(|it| it.field("meta").unwrap().parse().unwrap());
    let nested = json!({"a": [format!("-{hash}"), 1.5, u64::MAX], "b": format!("\" {hash}")});
    assert_eq!(kept.collect::<Vec<Value>>(), [nested, json!(hash), json!("1234e56"), json!(0.001)]);
}

#[test]
fn one_process_a_cluster_a_job_array_and_a_resumed_run_give_the_same() {
    let desk = desk();
    let texts = scored(&desk);
    make(&desk, &["a.jsonl"], "model", "a", keep);
    make(&desk, &["b.jsonl", "a.jsonl"], "merging", "b", keep);
    desk.put("seen.jsonl", jsonl(&texts[15..25]));
    make(&desk, &["seen.jsonl"], "model", "seen", |it| {
        it.shard_tokens = NonZero::new(2000).unwrap()
    });
    let mut options = options(&desk, &["a", "b", "seen.jsonl"], "merging", "out");
    (options.dedup, options.shuffle) = (Some(Dedup::Near), true);
    (options.dedup_against, options.exclude) = (vec![desk.path("seen")], vec!["d0".into()]);
    let outcome = |summary: Summary| {
        let dropped = exclusions(&summary.dropped_file);
        let outcome = json!([contents(&summary.dataset), summary.counts, dropped]);
        fs::remove_dir_all(&summary.dataset).unwrap();
        (outcome, summary.resumed_tasks)
    };
    let (expected, _) = outcome(ingest(&options, drop).unwrap());
    assert_eq!(expected[1]["documents"], 29);
    options.task_bytes = NonZero::new(6000);
    assert_eq!(outcome(ingest_on(&mut Wasteful::default(), &options, drop).unwrap()).0, expected);

    let element =
        |at: u32| ingest_share(format!("{at}/3").parse().unwrap(), &options, drop).unwrap();
    element(1);
    let (resumed, tasks) = outcome(ingest(&options, drop).unwrap());
    assert!(resumed == expected && tasks > 0);
    for step in [Step::Tokenizing, Step::Indexing, Step::Matching, Step::Rewriting] {
        assert_eq!([2, 1, 0].map(element)[2].step, Some(step));
    }
    options.finish = true;
    assert_eq!(outcome(ingest(&options, drop).unwrap()).0, expected);
}
