//! Plans a save of Llama 3.1 405B with its Adam state on 512 ranks, and loads on 2,048, with the
//! real planners and no tensors. Prints the costs as JSON.
//!
//! Usage: `plan_405b EMPTY_FOLDER`

use shardmill_ckpt::{Dtype, Layout, Part, Region, simulate::simulate};
use shardmill_store::{Error, Result};

const LAYERS: u64 = 126;
const WIDTH: u64 = 16_384;
const TENSOR_PARALLEL: u64 = 8;

/// Each weight's name, layer and shape, and the dimension that tensor parallelism cuts.
fn weights() -> Vec<(String, u64, Vec<u64>, Option<usize>)> {
    let layer = [
        ("attention_norm", vec![WIDTH], None),
        ("wq", vec![WIDTH, WIDTH], Some(0)),
        ("wk", vec![1024, WIDTH], Some(0)),
        ("wv", vec![1024, WIDTH], Some(0)),
        ("wo", vec![WIDTH, WIDTH], Some(1)),
        ("ffn_norm", vec![WIDTH], None),
        ("w1", vec![53_248, WIDTH], Some(0)),
        ("w2", vec![WIDTH, 53_248], Some(1)),
        ("w3", vec![53_248, WIDTH], Some(0)),
    ];
    let mut all = vec![
        ("embeddings".into(), 0, vec![128_256, WIDTH], Some(0)),
        ("norm".into(), LAYERS - 1, vec![WIDTH], None),
        ("output".into(), LAYERS - 1, vec![128_256, WIDTH], Some(0)),
    ];
    for n in 0..LAYERS {
        let named = |(name, shape, cut)| (format!("layers.{n}.{name}"), n, shape, cut);
        all.extend(layer.clone().map(named));
    }
    all
}

/// What a rank holds under pipeline × FSDP2 × tensor parallelism.
fn layouts(rank: u64, stages: u64, shards: u64) -> Vec<Layout> {
    let chunk = |region: &mut Region, d: usize, index: u64, count: u64| {
        let side = region.0[d].clone();
        let edge = |n| side.end.min(side.start + n * (side.end - side.start).div_ceil(count));
        region.0[d] = edge(index)..edge(index + 1);
    };
    let stage = rank / TENSOR_PARALLEL / shards;
    let mut held = Vec::new();
    for (name, _, shape, cut) in weights().iter().filter(|w| w.1 * stages / LAYERS == stage) {
        let mut region = Region::whole(shape);
        if let Some(d) = *cut {
            chunk(&mut region, d, rank % TENSOR_PARALLEL, TENSOR_PARALLEL);
        }
        chunk(&mut region, 0, rank / TENSOR_PARALLEL % shards, shards);
        for (copy, size) in [("model", 2), ("master", 4), ("exp_avg", 4), ("exp_avg_sq", 4)] {
            let dtype = Dtype::new(if size == 2 { "bfloat16" } else { "float32" }, size);
            let whole = Layout::whole(&format!("{copy}/{name}"), dtype, shape);
            held.push(Layout { parts: vec![Part::packed(region.clone(), 0)], ..whole });
        }
    }
    held
}

fn main() -> Result<()> {
    let folder = std::env::args().nth(1).ok_or_else(|| Error::invalid("name an empty folder"))?;
    // Every 67th rank, so that all stages and tensor-parallel places are among them.
    let sample = |stages, shards| (0..2048).step_by(67).map(move |r| layouts(r, stages, shards));
    let loaders: Vec<_> = sample(1, 256).chain(sample(16, 16)).collect();
    let saved = |rank| layouts(rank as u64, 1, 64);
    let costs = simulate(shardmill_store::open(&folder)?, 512, saved, &loaders)?;
    println!("{}", serde_json::json!(costs));
    Ok(())
}
