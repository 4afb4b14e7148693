//! Times one feature through the crates' own interfaces, for `benches/wide.py`. Prints the seconds.
//!
//! ```text
//! timed ingest INPUT TOKENIZER OUT | timed documents DATASET | timed batches DATASET
//! timed save FILE STORE            | timed load FILE STORE
//! ```
//!
//! A save takes the file's bytes as one tensor, and a load must give them back.

use std::{error::Error, hint::black_box, num::NonZero, time::Instant};

use shardmill_ckpt::{
    Checkpointer, Dtype, Layout, LoadOptions, Solo, Source, State, Target, Wanted,
};
use shardmill_loader::{Loader, LoaderOptions};
use shardmill_shards::Dataset;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let seconds = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["ingest", input, tokenizer, out] => timed(|| {
            let options = shardmill_ingest::Options::new([input], tokenizer, out);
            Ok(shardmill_ingest::ingest(&options, drop).map(drop)?)
        }),
        ["documents", dataset] => timed(|| documents(dataset)),
        ["batches", dataset] => timed(|| batches(dataset)),
        ["save", file, store] => save(&std::fs::read(file)?, store),
        ["load", file, store] => load(&std::fs::read(file)?, store),
        _ => Err("the top of cli/examples/timed.rs gives the usage".into()),
    }?;
    println!("{seconds}");
    Ok(())
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn documents(location: &str) -> Result<()> {
    let (dataset, mut next) = (Dataset::open(location)?, 0);
    while next < dataset.manifest().documents {
        for document in dataset.documents(next, NonZero::<u64>::MAX)? {
            black_box(document.to_vec());
            next += 1;
        }
    }
    Ok(())
}

fn batches(location: &str) -> Result<()> {
    let sources = vec![shardmill_loader::Source::new(location, 1.0)];
    let options = LoaderOptions { sources, epochs: Some(1), ..LoaderOptions::default() };
    Ok(Loader::open(options)?.try_for_each(|batch| batch.map(black_box).map(drop))?)
}

fn open(location: &str) -> Result<Checkpointer> {
    let options = shardmill_ckpt::Options::default();
    Ok(Checkpointer::new(shardmill_store::open(location)?, options, Box::new(Solo))?)
}

fn layout(bytes: &[u8]) -> Layout {
    Layout::whole("state", Dtype::new("uint8", 1), &[bytes.len() as u64])
}

fn save(bytes: &[u8], store: &str) -> Result<f64> {
    timed(|| {
        let tensors = vec![Source::new(layout(bytes), bytes)];
        open(store)?.save(1, State { tensors, ..State::default() })?.wait()?;
        Ok(())
    })
}

fn load(saved: &[u8], store: &str) -> Result<f64> {
    let mut memory = vec![1; saved.len()];
    let tensors = vec![Target { layout: layout(saved), memory: memory.as_mut_slice().into() }];
    let wanted = Wanted { tensors, ..Wanted::default() };
    let seconds = timed(|| {
        open(store)?.load(&LoadOptions::default(), |_| Ok(wanted.clone()))?;
        Ok(())
    })?;
    if memory == saved { Ok(seconds) } else { Err("the load gave other bytes".into()) }
}
