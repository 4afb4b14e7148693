//! Random edits, the same in every run.

use fastrand::Rng;
use shardmill_fuzz::{TARGETS, Target};

#[test]
fn every_reader_takes_its_seeds_and_survives_edits_to_them() {
    for (name, _, inputs) in TARGETS {
        let (target, mut random) = (Target::named(name), Rng::with_seed(1));
        for (seed, how) in target.seeds().iter().zip(0..) {
            assert_eq!(target.attempt(seed, how), [], "seed {} of {name}", seed.seed);
        }
        let mut refused = 0;
        for _ in 0..inputs {
            let mut input = vec![0; random.usize(7..16)];
            random.fill(&mut input);
            println!("{name}: {input:?}");
            refused += usize::from(!target.fuzz(&input).is_empty());
        }
        // Edits arrive, and get past the checksums. These pass over damage, and refuse nothing.
        let is_lenient = ["cache", "ledger", "receipts"].contains(&name);
        assert!(refused < inputs && (refused > 0 || is_lenient), "{name} refused {refused}");
    }
}
