//! The stored bytes, against `docs/format-checkpoint.md`.

use std::fs;

use shardmill_ckpt::{Compression, Dtype, Layout, Options, Source, State};
use shardmill_store::{Hash, checksum};
use shardmill_testkit::scratch;

use crate::ranks::{alone, files, options};

/// The pack and the catalog of one tensor `w` and the value `n`.
fn stored(dtype: Dtype, shape: &[u64], data: &[u8], codec: Compression) -> [Vec<u8>; 2] {
    let (_folder, store) = scratch();
    let tensors = vec![Source::new(Layout::whole("w", dtype, shape), data)];
    let state = State { tensors, values: [("n".into(), "7".into())].into(), ..State::default() };
    let mut checkpoints = alone(&store, &Options { codec, ..options() }).checkpoints;
    checkpoints.save(1, state).unwrap().wait().unwrap();
    [".pack", "catalog"].map(|name| fs::read(&files(&store, &[name])[0]).unwrap())
}

#[test]
fn the_catalog_has_the_specified_bytes() {
    let data = [1, 2, 3, 4, 5, 6];
    let [pack, catalog] = stored(Dtype::new("uint8", 1), &[2, 3], &data, Compression::None);
    assert_eq!(pack[..6], data);

    let region = [2, 0, 2, 0, 3];
    let page = [&[1][..], &region, &Hash::of(&data).0.to_le_bytes(), &[0, 0, 6, 0]].concat();
    let header = b"\x01w\x05uint8\x01\x02\x02\x03";
    let sum = postcard::to_stdvec(&checksum(0, &page)).unwrap();
    let directory = [&[1][..], header, &[1], &region, &[0, 26], &sum, b"\x01\x01n\x017"].concat();
    assert_eq!(catalog, [page, directory].concat());
}

#[test]
fn the_float_codec_stores_the_low_planes_and_then_a_zstd_frame() {
    let bits = 0xC049_0FDB_u32;
    let [pack, _] = stored(
        Dtype::new("float32", 4),
        &[500],
        &bits.to_le_bytes().repeat(500),
        Compression::Float,
    );
    // Rotated left, it is 0x80921FB7.
    assert_eq!(pack[..1500], [[0xB7, 0x1F].repeat(500), vec![0x92; 500]].concat());
    let frame = zstd::zstd_safe::find_frame_compressed_size(&pack[1500..]).unwrap();
    assert_eq!(zstd::decode_all(&pack[1500..][..frame]).unwrap(), [0x80; 500]);
}
