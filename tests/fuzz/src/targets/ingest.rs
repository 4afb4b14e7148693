//! What ingest reads: its own work files, JSON, CSV, WET, tokenizers, and other tools' tokens.

use std::{fs, io::Cursor};

use serde_json::{Value, json};
use shardmill_ingest::{
    Dedup, ExportOptions, Format, ImportOptions, OnError, Options, TokenFormat, export,
    fuzzing::{both_readings, ids, texts},
    import, ingest, ingest_share,
};
use shardmill_shards::Dataset;
use shardmill_store::{Result, checksum};

use crate::{
    Sample, Target,
    files::{Files, Scratch, in_tests},
};

/// The work files after one step of an ingest, and the receipt and the pile that it added.
struct Stage {
    files: Files,
    receipts: Vec<String>,
    pile: Option<String>,
}

pub(crate) fn receipts() -> Target {
    let scratch = Scratch::new();
    let text =
        |first: usize| Vec::from_iter((first..first + 30).map(|n| format!("w{n}"))).join(" ");
    let lines =
        [1, 40, 1, 2, 80].map(|first| format!("{}\n", json!({"text": text(first), "id": first})));
    fs::write(scratch.path("in.jsonl"), lines.concat() + "bad\n").unwrap();
    let tokenizer = Files::golden("text").paths("tokenizer.json").remove(0);
    let tokenizer = in_tests(&format!("golden/1/text/{tokenizer}"));
    let mut options = Options::new([scratch.path("in.jsonl")], &tokenizer, &scratch.path("out"));
    (options.dedup, options.shuffle) = (Some(Dedup::Near), true);
    (options.on_error, options.threads) = (OnError::Skip, Some(1));

    let (mut stages, mut seeds, mut before) = (Vec::new(), Vec::new(), Files::default());
    while ingest_share("0/1".parse().unwrap(), &options, drop).unwrap().step.is_some() {
        let files = Files::read(&options.out);
        let new = |part| files.paths(part).into_iter().filter(|path| !before.0.contains_key(path));
        let receipts = Vec::from_iter(new(".json").filter(|path| path.ends_with(".json")));
        let pile = ["/keys", "/verdicts", "/shuffled"].into_iter().flat_map(new).next();
        let documents = files.bodies(&receipts);
        let footer = documents[0]["pile"]["footer"]["start"].as_u64().unwrap_or(0) as usize;
        let parts = pile.iter().flat_map(|pile| <[_; 2]>::from(files.0[pile].split_at(footer)));
        seeds.push(Sample { seed: 0, documents, blobs: parts.map(Vec::from).collect() });
        before = files.clone();
        stages.push(Stage { files, receipts, pile });
    }
    let lengths =
        Vec::from_iter(seeds.iter().map(|seed| Vec::from_iter(seed.blobs.iter().map(Vec::len))));
    let target = Target::new(seeds, move |sample, _, errors| {
        let Stage { files, receipts, pile } = &stages[sample.seed];
        let mut files = files.with_bodies(receipts, &sample.documents);
        let parts = sample.blobs.iter().zip(&lengths[sample.seed]);
        let data =
            Vec::from_iter(parts.flat_map(|(blocks, len)| sealed_blocks(blocks.clone(), *len)));
        files.0.extend(pile.clone().zip(Some(data.into())));
        scratch.fill("out", &files);
        if errors.note(ingest(&options, drop)).is_some() {
            Dataset::open(&options.out).unwrap();
        }
    });
    // Each of an ingest's sorts reserves its memory at once.
    Target { heap_bytes: target.heap_bytes + (256 << 20), ..target }
}

/// A pile's blocks in `len` bytes, each with its right checksum.
fn sealed_blocks(mut data: Vec<u8>, len: usize) -> Vec<u8> {
    data.resize(len, b' ');
    let mut rest = &mut data[..];
    while let Some(head) = rest.split_off_mut(..12)
        && let Some(block) =
            rest.split_off_mut(..u32::from_le_bytes(*head.first_chunk().unwrap()) as usize)
    {
        head[4..].copy_from_slice(&checksum(0, block).to_le_bytes());
    }
    data
}

fn read(data: &[u8], format: Format, quotes: bool) -> Result<Vec<Result<String, String>>> {
    let mut options = Options::new(["-"], "", "").with_stream(Cursor::new(data.to_vec()));
    (options.format, options.no_quotes) = (Some(format), !quotes);
    texts(&options)
}

fn literals(seeds: &[&str]) -> Vec<Sample> {
    seeds.iter().map(|seed| Sample::of_blobs(vec![seed.as_bytes().into()])).collect()
}

pub(crate) fn json() -> Target {
    let seeds = literals(&[
        r#"{"text":"a"}"#,
        r#"{"id": 7, "text": "1234567\n\t\"é\u00e9\uD83D\ude00\\/" , "m":{"text":[1.5,"}"]}}"#,
        "[{\"text\": \"a]\"},\n \"b\", {\"id\": [[]], \"text\": \"c\"}]",
        "{\n \"text\": \"a\"\n}\n{\"text\": \"b\", \"x\": NaN}\n",
    ]);
    Target::new(seeds, |sample, how, errors| {
        let line = String::from_utf8_lossy(&sample.blobs[0]);
        let [fast, general] = both_readings(&line);
        assert!(fast.is_none() || fast == general, "{line}: {fast:?} is not {general:?}");
        let is_one_line = sample.seed < 2 && how % 2 == 0;
        let found = errors.note(read(
            &sample.blobs[0],
            if is_one_line { Format::Jsonl } else { Format::Json },
            true,
        ));
        let record = serde_json::from_slice::<Value>(&sample.blobs[0]).unwrap_or_default();
        if let Some(text) = record["text"].as_str().filter(|_| !line.contains(['\r', '\n'])) {
            assert_eq!(found, Some(vec![Ok(text.into())]), "{line}");
        }
    })
}

pub(crate) fn csv() -> Target {
    let seeds = literals(&[
        "id,text\n1,a\n2,\"b,\"\"c\"\"\nd\"\n",
        "\u{feff}A title\r\n\r\ntext; id\r\n\"a\r\nb\" ; 1\r\r\ntext; id\r\n",
        "id\ttext\r1\t\"a\" b\r2\tc\r",
        "text\na, b\n\n\"c\"",
    ]);
    Target::new(seeds, |sample, how, errors| {
        let format = if how % 2 == 0 { Format::Csv } else { Format::Tsv };
        errors.note(read(&sample.blobs[0], format, how % 8 < 6));
        // The same bytes as cells, rightly quoted, come back as they were.
        let text = String::from_utf8_lossy(&sample.blobs[0]).replace('\0', "");
        let cells = Vec::from_iter(text.split('t').map(|cell| Ok(cell.to_owned())));
        let rows = text.split('t').map(|cell| format!("1,\"{}\"\n", cell.replace('"', "\"\"")));
        let file = rows.fold("id,text\n".to_owned(), |file, row| file + &row);
        assert_eq!(read(file.as_bytes(), Format::Csv, true), Ok(cells), "{file:?}");
    })
}

pub(crate) fn wet() -> Target {
    let record = |kind: &str, text: &str| {
        let headers = format!("WARC-Type: {kind}\r\nWARC-Target-URI: http://a.example/\r\n b");
        format!("WARC/1.0\r\n{headers}\r\nContent-Length: {}\r\n\r\n{text}\r\n\r\n", text.len())
    };
    let pages = ["a\nb", "", "WARC/1.0\r\n"].map(|text| record("conversion", text));
    let seeds = literals(&[
        &(record("warcinfo", "isPartOf: a\r\n") + &pages.concat()),
        "\u{feff}WARC/1.1\nwarc-type:conversion\ncontent-length:2\n\né",
    ]);
    Target::new(seeds, move |sample, _, errors| {
        errors.note(read(&sample.blobs[0], Format::Wet, true));
        // The same bytes as pages come back as they were.
        let text = String::from_utf8_lossy(&sample.blobs[0]);
        let file: String = text.split('t').map(|page| record("conversion", page)).collect();
        let pages = Vec::from_iter(text.split('t').map(|page| Ok(page.to_owned())));
        assert_eq!(read(file.as_bytes(), Format::Wet, true), Ok(pages), "{file:?}");
    })
}

/// SentencePiece's two kinds of model, and a tiktoken file.
pub(crate) fn tokenizer() -> Target {
    let scratch = Scratch::new();
    let seed = |name| fs::read(in_tests(&format!("fuzz/seeds/{name}"))).unwrap();
    let seeds = ["bpe.model", "unigram.model", "bytes.tiktoken"].map(seed);
    let seeds = seeds.map(|data| Sample::of_blobs(vec![data])).into();
    let target = Target::new(seeds, move |sample, _, errors| {
        let file = scratch.path("tokenizer.model");
        fs::write(&file, &sample.blobs[0]).unwrap();
        let mut options = Options::new(["-"], &file, "");
        options.eos = Some("none".into());
        options.split_pattern = (sample.seed == 2).then(|| "gpt2".into());
        errors.note(ids(&options, "  the <x>mill ﬁ \0é漢 ▁ grinds  "));
    });
    Target { catches_panics: true, ..target }
}

pub(crate) fn tokens() -> Target {
    let scratch = Scratch::new();
    let exported = |(name, format): (&str, TokenFormat)| {
        let folder = scratch.fill("in", &Files::default());
        let options =
            ExportOptions::new(&in_tests("golden/1/answers"), &format!("{folder}/{name}"), format);
        export(&options, |_, _| ()).unwrap();
        let mut files = Files::read(&folder);
        files.0.retain(|path, _| !path.ends_with(".metadata") && !path.ends_with(".json"));
        (files, format)
    };
    let flat = ["a.npy", "a.ds", "a.bin"].map(|name| (name, TokenFormat::Bin));
    let mut sets =
        Vec::from_iter([("a", TokenFormat::Megatron)].into_iter().chain(flat).map(exported));
    // llm.c's: a header of 256 integers, and two ids.
    let words = [20_240_520_u32, 1, 2].into_iter().chain([0; 253]).chain([7]);
    let llm_c = Vec::from_iter(words.flat_map(u32::to_le_bytes));
    sets.push((Files([("a.bin".into(), llm_c.into())].into()), TokenFormat::Bin));
    let seed = |(files, _): &(Files, _)| {
        Sample::of_blobs(files.0.values().map(|it| it.to_vec()).collect())
    };
    Target::new(sets.iter().map(seed).collect(), move |sample, how, errors| {
        let (files, format) = &sets[sample.seed];
        let edited = sample.blobs.iter().map(|data| data.clone().into());
        let source = scratch.fill("in", &Files(files.0.keys().cloned().zip(edited).collect()));
        let mut options =
            ImportOptions::new(&source, &scratch.fill("out", &Files::default()), *format);
        (options.eos, options.vocab_size) = (Some("0".into()), (how % 2 == 0).then_some(1 << 16));
        errors.note(import(&options, |_, _| ()));
    })
}
