//! Reads a few batches on one rank, then resumes as the second of two.
//!
//! ```sh
//! cargo run --release --example batches -- DATASET...
//! ```

use std::error::Error;

use shardmill_loader::{Loader, LoaderOptions, Source, State};

fn main() -> Result<(), Box<dyn Error>> {
    let options = LoaderOptions {
        sources: std::env::args().skip(1).map(|location| Source::new(location, 1.0)).collect(),
        seq_len: 128,
        global_batch_size: 8.into(),
        document_masks: true,
        ..LoaderOptions::default()
    };
    let mut loader = Loader::open(options.clone())?;
    show(&mut loader)?;
    let saved = serde_json::to_value(loader.state())?;

    let mut loader = Loader::open(LoaderOptions { rank: 1, world_size: 2, ..options })?;
    loader.load_state(State::from_json(saved)?)?;
    show(&mut loader)?;
    for source in loader.summary(None) {
        println!("{}: {:.4} epochs so far", source.source, source.epochs);
    }
    Ok(())
}

fn show(loader: &mut Loader) -> shardmill_store::Result<()> {
    for batch in loader.take(3) {
        let batch = batch?;
        let (step, [rows, _], first) = (batch.step, batch.input_ids.shape(), &batch.input_ids[..6]);
        println!("step {step}: {rows} rows from {first:?}, {} with loss", batch.loss_tokens);
    }
    Ok(())
}
