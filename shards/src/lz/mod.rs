//! Codec 2: LZ77 over whole ids, with no entropy coder. A frame is literals, which are ids, and
//! copies of earlier tokens. `docs/format-dataset.md` specifies it.
//!
//! ```text
//! common ids u16 | literals u16 | copies u16 | lists: common, literals, gaps, lengths, distances
//! ```

mod decode;
mod encode;
mod pack;
mod unpack;

pub(crate) use self::{decode::Decoder, encode::Encoder};

/// So many of a frame's ids may be listed, and then take the lowest numbers.
const MAX_COMMON: usize = 256;

/// The first eight bytes, with zeros for those that are missing.
#[inline(always)]
fn word(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(eight) => u64::from_le_bytes(*eight),
        None => bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// One common id and four literals, then copies of 3 from 2 back, and of 4 from 1 back.
    const GOLDEN: [u8; 41] = [
        1,
        0,
        4,
        0,
        2,
        0, // counts
        0,
        0,
        0,
        9,
        0b11,
        0x2c,
        0x01, // 300
        0,
        3,
        4,
        16,
        0b11_00_01_00,
        0b0000_1110,
        0x00,
        0x04, // 0, 6, 0, 0x8001
        0,
        1,
        2,
        2,
        0b01_10,
        0b1_10, // 2, 1
        2,
        2,
        2,
        2,
        0,
        0b11_10, // 2, 3
        0,
        0,
        0,
        1,
        0b00_11,
        1, // 1, 0
        0,
        0, // not its own
    ];
    const IDS: [u16; 11] = [300, 5, 300, 5, 300, 300, 300, 300, 300, 300, 0x8000];

    #[test]
    fn a_payload_made_by_hand_decodes_and_only_at_its_length() {
        let (mut decoder, ids) = (Decoder::default(), IDS.map(u16::to_le_bytes).concat());
        assert_eq!(decoder.decode(&GOLDEN[..39], 11, 2, 11), Some(&ids[..]));
        for len in (0..39).chain([40]) {
            assert_eq!(decoder.decode(&GOLDEN[..len], 11, 2, 11), None, "{len} bytes");
        }
        for (tokens, width) in [(10, 2), (12, 2), (1 << 16 | 11, 2), (11, 4)] {
            assert_eq!(decoder.decode(&GOLDEN[..39], tokens, width, tokens), None);
        }
    }

    #[test]
    fn lists_that_do_not_fit_their_frame_are_refused() {
        let decodes = |lists: [&[u32]; 5]| {
            let mut payload = [0, 1, 2].map(|n| (lists[n].len() as u16).to_le_bytes()).concat();
            lists.iter().for_each(|list| pack::Packer::default().pack(list, &mut payload));
            Decoder::default().decode(&payload, 5, 2, 5).is_some()
        };
        assert!(decodes([&[], &[7, 0xffff], &[2], &[2], &[1]]));
        assert!(!decodes([&[], &[7, 8], &[2], &[2], &[2]]), "from before the frame");
        assert!(!decodes([&[], &[7, 8], &[2], &[2], &[1 << 16]]), "from far before it");
        assert!(!decodes([&[], &[7, 8], &[3], &[2], &[1]]), "a gap without literals");
        assert!(!decodes([&[], &[7, 8], &[2], &[1 << 16 | 2], &[1]]), "past its end");
        assert!(!decodes([&[], &[7, 1 << 16], &[2], &[2], &[1]]), "a wide literal");
        assert!(!decodes([&[1 << 16], &[7, 0], &[2], &[2], &[1]]), "a wide common id");
        assert!(!decodes([&[0; 257], &[7, 8], &[2], &[2], &[1]]), "too many common ids");
    }

    #[test]
    fn lists_of_every_width_and_length_come_back() {
        let (mut rng, mut packer) = (Rng::with_seed(0), pack::Packer::default());
        for len in 0..400 {
            let (top, spread) = (rng.u32(..=24), rng.u32(..=24));
            let number = |_| rng.u32(..(1 << top) + (1 << top >> 8)) >> rng.u32(..=spread);
            let (numbers, mut stored): (Vec<_>, _) = ((0..len).map(number).collect(), Vec::new());
            packer.pack(&numbers, &mut stored);
            let after = vec![0xff; rng.usize(..200)];
            stored.extend(&after);
            let (mut data, mut found) = (&stored[..], vec![u32::MAX; len]);
            assert_eq!(unpack::unpack(&mut data, &mut found), Some(()));
            assert_eq!((found, data), (numbers, &after[..]));
        }
    }

    /// Ids of any size, with repeats of any length and distance.
    fn text(rng: &mut Rng, width: usize) -> Vec<u8> {
        let (most, mut ids) = (1 << rng.usize(..=15), Vec::new());
        let (tokens, top) = (if rng.bool() { most } else { rng.usize(1..=most) }, 8 * width);
        while ids.len() < tokens {
            for _ in 0..rng.usize(1..64) >> rng.usize(..4) | 1 {
                let id = rng.u32(..1 << top) >> rng.usize(..top);
                ids.push(if rng.u8(..) == 0 { (1 << top) - 1 } else { id });
            }
            let distance = (rng.usize(..ids.len()) >> rng.usize(..16)) + 1;
            for _ in 0..rng.usize(..256) >> rng.usize(..8) {
                ids.push(ids[ids.len() - distance]);
            }
        }
        ids[..tokens].iter().flat_map(|id| id.to_le_bytes().into_iter().take(width)).collect()
    }

    #[test]
    fn frames_come_back_and_no_change_to_one_causes_a_panic() {
        let (mut encoder, mut decoder) = (Encoder::default(), Decoder::default());
        for seed in 0..200 {
            let (mut rng, width) = (Rng::with_seed(seed), 2 + seed as usize % 2);
            let (ids, mut payload) = (text(&mut rng, width), Vec::new());
            let tokens = ids.len() / width;
            assert!(encoder.encode(&ids, width, &mut payload));
            for wanted in [rng.usize(..tokens), tokens] {
                let found = decoder.decode(&payload, tokens, width, wanted);
                assert_eq!(found, Some(&ids[..wanted * width]), "seed {seed}");
            }
            assert!(tokens < 1000 || payload.len() < ids.len() * 3 / 4, "seed {seed}");
            for _ in 0..20 {
                let (mut bent, at) = (payload.clone(), rng.usize(..payload.len()));
                bent[at] ^= 1 << rng.u8(..8);
                let found = decoder.decode(&bent, tokens, width, tokens);
                assert!(found.is_none_or(|found| found.len() == ids.len()), "seed {seed}");
            }
        }
    }
}
