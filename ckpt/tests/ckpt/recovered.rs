//! What rewinds and prunes make of state that only the tiers have.

use std::sync::Arc;

use shardmill_ckpt::{Contents, History, LoadOptions, Options, Pins, State, Wanted};
use shardmill_store::ErrorKind;
use shardmill_testkit::{Faulty, Op};

use crate::{
    cluster::{Cluster, replicate, resume},
    ranks::{Rank, alone, options, steps, whole_steps},
    tier::DOWN,
};

fn rewind(rank: &mut Rank, step: u64) {
    let back = LoadOptions { step: Some(step), rewind: true, ..LoadOptions::default() };
    assert_eq!(rank.load_with(&back), Ok(Some(step as u32)));
}

/// A job that can read the store, and dies before any of its uploads is over.
fn without_uploads(cluster: &Cluster, nodes: &str, work: impl Fn(&mut Rank) + Sync) {
    let store = Faulty::wrap(&cluster.store, |op, path| {
        (*op == Op::Write && path.ends_with(".pack")).then_some(DOWN)
    });
    let hasty = Options { timeout: 0.05, keep_every: Some(5), ..cluster.options.clone() };
    cluster.job_on(&store, &hasty, nodes, work);
}

#[test]
fn a_rewind_gives_up_the_saves_that_have_failed() {
    for to in [1, 2] {
        let cluster = Cluster::new();
        cluster.train("ab", 1);
        without_uploads(&cluster, "ab", |rank| {
            resume(rank);
            replicate(rank, 2);
            rank.save(3).unwrap_err();
            rewind(rank, to);
        });
        assert_eq!(cluster.restart("ab").step, to);
    }
}

#[test]
fn a_rewind_gives_up_a_recovered_state_even_on_a_node_that_is_away() {
    for (to, next) in [(1, "b"), (1, "ac"), (5, "b"), (5, "ac")] {
        let cluster = Cluster::new();
        cluster.train("ab", 1);
        without_uploads(&cluster, "ab", |rank| {
            resume(rank);
            rank.save(5).unwrap_err();
            rank.checkpoints.wait_replicated().unwrap();
            replicate(rank, 6);
        });
        without_uploads(&cluster, "ac", |rank| {
            assert_eq!(resume(rank).step, 6);
            rewind(rank, to);
        });
        assert_eq!(cluster.restart(next).step, to, "{next}");
    }
}

#[test]
fn a_job_that_has_given_up_a_recovered_state_goes_on_unless_it_is_fenced() {
    for is_fenced in [false, true] {
        let cluster = Cluster::new();
        cluster.train("ab", 3);
        without_uploads(&cluster, "a", |rank| {
            resume(rank);
            rank.checkpoints.wait().unwrap_err();
            if is_fenced {
                alone(&cluster.store, &options()).save(2).unwrap();
                let back = LoadOptions { step: Some(1), rewind: true, ..LoadOptions::default() };
                assert_eq!(rank.load_with(&back).unwrap_err().kind(), ErrorKind::Conflict);
            } else {
                rewind(rank, 1);
                rank.checkpoints.wait().unwrap();
                replicate(rank, 2);
            }
        });
        assert_eq!(cluster.restart("a").step, 2);
        assert_eq!(whole_steps(&cluster.store), [1, 2]);
    }
}

#[test]
fn a_job_that_keeps_dying_before_its_first_save_still_prunes() {
    let cluster = Cluster::new();
    cluster.train("ab", 2);
    History::new(cluster.store.clone()).pin("main", Some(1), true).unwrap();
    let options = Options { keep_last: Some(2), ..cluster.options.clone() };
    for step in 2..=6 {
        cluster.job_on(&cluster.store, &options, "ab", |rank| {
            assert_eq!(resume(rank).step, step);
            rank.checkpoints.wait_replicated().unwrap();
            replicate(rank, step + 1);
        });
    }
    assert_eq!(whole_steps(&cluster.store), [1, 5, 6]);
}

#[test]
fn the_prune_of_a_recovery_spares_the_best_and_the_last_with_an_optimizer() {
    let cluster = Cluster::new();
    let options = Options { keep_last: Some(1), ..cluster.options.clone() };
    let best = Pins { rankings: vec![vec![1]], count: 1, ..Pins::default() };
    let mut stored = Vec::new();
    for (step, key) in (1..).zip(["a/groups/0", "a/groups/0", "a/groups/0", "weights", "weights"]) {
        cluster.job_on(&cluster.store, &options, "a", |rank| {
            let all = |contents: &Arc<Contents>| {
                let has = |key: &&str| contents.checkpoint().value(key).is_some();
                let values = ["a/groups/0", "weights"].into_iter().filter(has).map(Into::into);
                Ok(Wanted { values: values.collect(), ..Default::default() })
            };
            rank.checkpoints.load(&LoadOptions::default(), all).unwrap();
            rank.checkpoints.wait_replicated().unwrap();
            let values = [(key.into(), step.to_string())].into();
            let metadata = [(Pins::KEY.into(), serde_json::json!(best))].into_iter().collect();
            let state = State { values, metadata, ..State::default() };
            assert_eq!(rank.checkpoints.snapshot(step, state).unwrap().wait_replicated(), Ok(true));
        });
        stored.push(steps(&cluster.store));
    }
    assert_eq!(stored[1..], [vec![1], vec![1, 2], vec![1, 3], vec![1, 3, 4]]);
}

#[test]
fn a_look_at_an_older_step_prunes_after_it_and_spares_that_step() {
    let cluster = Cluster::new();
    cluster.job("a", |rank| (1..=3).for_each(|step| drop(rank.save(step).unwrap())));
    without_uploads(&cluster, "a", |rank| drop((resume(rank), rank.save(4).unwrap_err())));
    let options = Options { keep_last: Some(1), ..cluster.options.clone() };
    cluster
        .job_on(&cluster.store, &options, "a", |rank| assert_eq!(rank.load(Some(2)), Ok(Some(2))));
    assert_eq!(whole_steps(&cluster.store), [2, 4]);
}
