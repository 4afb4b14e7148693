//! The content hash: a polynomial in the documents' hashes, so that the parts of shards written
//! apart add up to the same value wherever the shards are cut.

use shardmill_store::{Hash, Hasher};

const PRIME: u64 = (1 << 61) - 1;
/// One for each lane: the first digits of pi and of e.
const BASES: [u64; 2] = [314_159_265_358_979_323, 271_828_182_845_904_523];

/// The hash of one document, from its stored ids and its loss mask.
pub(crate) fn of_document(ids: &[u8], mask: Option<&[bool]>) -> Hash {
    let mask = mask.filter(|mask| mask.contains(&false));
    let mask = mask.map_or(0, |mask| Hash::of(bytemuck::cast_slice(mask)).0.rotate_left(1));
    Hash(Hash::of(ids).0 ^ mask)
}

/// The part for the documents of `before` followed by the `documents` of `after`. A document's
/// own hash is the part for that one document.
pub(crate) fn join(before: Hash, after: Hash, documents: u64) -> Hash {
    let lane = |lane: usize| {
        let of = |part: Hash| (part.0 >> (64 * lane)) as u64 % PRIME;
        let sum = (multiply(of(before), power(BASES[lane], documents)) + of(after)) % PRIME;
        u128::from(sum) << (64 * lane)
    };
    Hash(lane(0) | lane(1))
}

/// The hash of a dataset whose documents add up to `all`.
pub(crate) fn of_dataset(all: Hash, tokenizer: Hash, documents: u64, tokens: u64) -> Hash {
    let mut hasher = Hasher::default();
    hasher.update(&all.0.to_le_bytes());
    hasher.update(&tokenizer.0.to_le_bytes());
    hasher.update(&documents.to_le_bytes());
    hasher.update(&tokens.to_le_bytes());
    hasher.finish()
}

fn multiply(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    ((product as u64 & PRIME) + (product >> 61) as u64) % PRIME
}

fn power(base: u64, exponent: u64) -> u64 {
    match exponent {
        0 => 1,
        1 => base,
        _ => multiply(power(multiply(base, base), exponent / 2), power(base, exponent % 2)),
    }
}
