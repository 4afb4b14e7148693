//! Unchanged tiles are stored once.

use shardmill_ckpt::{Dtype, Layout, Options, Source, State};
use shardmill_testkit::{flip_bit, scratch};

use crate::ranks::{alone, files, job, options, whole_steps};

#[test]
fn a_save_writes_only_what_changed_and_outlives_the_one_that_it_shares_with() {
    let (_folder, store) = scratch();
    let keep_one = Options { keep_last: Some(1), ..options() };
    let saves = job(&store, &keep_one, 2, |rank| [1, 2, 3].map(|step| rank.save(step).unwrap()));
    let resumed = job(&store, &keep_one, 2, |rank| rank.load(None).and_then(|_| rank.save(4)));
    for ([first, _, third], fourth) in saves.into_iter().zip(resumed) {
        assert!(first.bytes_written >= first.bytes);
        assert!(third.bytes_written < first.bytes * 27 / 100);
        assert_eq!(fourth.unwrap().bytes_written, third.bytes_written);
    }
    assert_eq!((whole_steps(&store), files(&store, &[".pack"]).len()), (vec![4], 4));
}

#[test]
fn tiles_that_a_job_has_not_verified_or_that_have_vanished_are_written_again() {
    let (_folder, store) = scratch();
    alone(&store, &options()).save(1).unwrap();
    flip_bit(&files(&store, &[".pack"])[0], 0);
    let mut rank = alone(&store, &options());
    rank.save(2).unwrap();
    assert_eq!(rank.load(Some(2)), Ok(Some(2)));
    std::fs::remove_file(&files(&store, &["step-00000002", ".pack"])[0]).unwrap();
    rank.save(3).unwrap();
    assert_eq!(rank.load(Some(3)), Ok(Some(3)));
}

#[test]
fn a_little_that_is_unchanged_does_not_keep_a_large_pack_alive() {
    let (_folder, store) = scratch();
    let mut checkpoints = alone(&store, &Options { keep_last: Some(1), ..options() }).checkpoints;
    let mut data = vec![0; 4 << 20];
    for (step, changed) in [(1, 4 << 20), (2, 3 << 20)] {
        fastrand::Rng::with_seed(step).fill(&mut data[..changed]);
        let layout = Layout::whole("w", Dtype::new("uint8", 1), &[data.len() as u64]);
        let tensors = vec![Source::new(layout, &data)];
        checkpoints.save(step, State { tensors, ..State::default() }).unwrap();
    }
    checkpoints.wait().unwrap();
    assert_eq!(files(&store, &[".pack"]).len(), 1);
}
