//! How many of the first `n` samples each source gives.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range};

/// One sample, in the fixed point that debts are kept in.
const ONE: i128 = 1 << 32;

/// Weights that change at given samples. Counts are split down a Huffman tree and rounded at each
/// node, which needs no replay and is off by about one sample however many sources there are.
pub(crate) struct Mixture {
    phases: Vec<Phase>,
}

struct Phase {
    first: u64,
    /// Each source's count before this phase.
    before: Vec<u64>,
    /// The root is last.
    nodes: Vec<Node>,
}

struct Node {
    weight: u64,
    kind: Kind,
}

enum Kind {
    Source(usize),
    Split { left: usize, right: usize, rounding: u64 },
}

impl Mixture {
    /// Takes each phase's first sample, from 0 upwards, and weights, of which one is positive.
    pub fn new<'a>(sources: usize, phases: impl IntoIterator<Item = (u64, &'a [u64])>) -> Self {
        let mut built: Vec<Phase> = Vec::new();
        let (mut counts, mut debts) = (vec![0; sources], vec![0; sources]);
        for (first, weights) in phases {
            if let Some(last) = built.last() {
                last.settle(first - last.first, &mut counts, &mut debts);
            }
            built.push(Phase { first, before: counts.clone(), nodes: tree(weights, &debts) });
        }
        Self { phases: built }
    }

    /// Calls `visit` with each source that `samples` draw on, and its own numbers for them.
    /// The range must not cross a change of weights.
    pub fn split(&self, samples: Range<u64>, mut visit: impl FnMut(usize, Range<u64>)) {
        let phase = self.phase(samples.start);
        phase.split(samples.start - phase.first..samples.end - phase.first, |source, own| {
            visit(source, phase.before[source] + own.start..phase.before[source] + own.end);
        });
    }

    /// Each source's part of the first `samples`.
    pub fn counts(&self, samples: u64) -> Vec<u64> {
        let phase = self.phase(samples);
        let mut counts = phase.before.clone();
        phase.split(0..samples - phase.first, |source, own| counts[source] += own.end);
        counts
    }

    fn phase(&self, sample: u64) -> &Phase {
        &self.phases[self.phases.partition_point(|phase| phase.first <= sample) - 1]
    }
}

impl Phase {
    fn split(&self, samples: Range<u64>, mut visit: impl FnMut(usize, Range<u64>)) {
        let mut pending = vec![(self.nodes.len() - 1, samples)];
        while let Some((at, Range { start, end })) = pending.pop() {
            match self.nodes[at].kind {
                _ if start == end => {}
                Kind::Source(source) => visit(source, start..end),
                Kind::Split { left, right, rounding } => {
                    let (part, whole) = (self.nodes[left].weight, self.nodes[at].weight);
                    let [from, to] = [start, end].map(|n| {
                        let scaled = u128::from(n) * u128::from(part) + u128::from(rounding);
                        (scaled / u128::from(whole)) as u64
                    });
                    pending.extend([(left, from..to), (right, start - from..end - to)]);
                }
            }
        }
    }

    /// Adds what `samples` of this phase gave each source, and what they still owe it.
    fn settle(&self, samples: u64, counts: &mut [u64], debts: &mut [i128]) {
        let whole = i128::from(self.nodes[self.nodes.len() - 1].weight);
        for node in &self.nodes {
            if let Kind::Source(source) = node.kind {
                let due = i128::from(samples) * i128::from(node.weight);
                debts[source] += due / whole * ONE + due % whole * ONE / whole;
            }
        }
        self.split(0..samples, |source, own| {
            counts[source] += own.end;
            debts[source] -= i128::from(own.end) * ONE;
        });
    }
}

/// Each node rounds towards the side that earlier phases left short, so errors do not add up.
fn tree(weights: &[u64], debts: &[i128]) -> Vec<Node> {
    let (mut nodes, mut owed, mut heap) = (Vec::new(), Vec::new(), BinaryHeap::new());
    for (source, &weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0) {
        heap.push(Reverse((weight, nodes.len())));
        nodes.push(Node { weight, kind: Kind::Source(source) });
        owed.push(debts[source]);
    }
    while let (Some(Reverse((a, left))), Some(Reverse((b, right)))) = (heap.pop(), heap.pop()) {
        let weight = a + b;
        let lean = (owed[left] * i128::from(b) - owed[right] * i128::from(a)).div_euclid(ONE);
        let rounding = (i128::from(weight / 2) + lean).clamp(0, i128::from(weight - 1)) as u64;
        heap.push(Reverse((weight, nodes.len())));
        nodes.push(Node { weight, kind: Kind::Split { left, right, rounding } });
        owed.push(owed[left] + owed[right]);
    }
    nodes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The furthest that any count strays from its share, at any sample of a random schedule.
    fn worst_error(seed: u64, sources: usize, phases: u64, length: u64) -> f64 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let weights: Vec<Vec<u64>> = (0..phases)
            .map(|_| (0..sources).map(|_| 1 + (rng.u64(..1 << 30) >> rng.u32(..8))).collect())
            .collect();
        let schedule = weights.iter().enumerate().map(|(at, w)| (at as u64 * length, &w[..]));
        let mixture = Mixture::new(sources, schedule);
        let (mut ideal, mut counts, mut worst) = (vec![0.0; sources], vec![0; sources], 0.0_f64);
        for sample in 0..phases * length {
            let mut drawn = 0;
            mixture.split(sample..sample + 1, |source, own| {
                assert_eq!(own, counts[source]..counts[source] + 1);
                counts[source] += 1;
                drawn += 1;
            });
            assert_eq!(drawn, 1);
            let weights = &weights[(sample / length) as usize];
            let whole = weights.iter().sum::<u64>() as f64;
            for source in 0..sources {
                ideal[source] += weights[source] as f64 / whole;
                worst = worst.max((ideal[source] - counts[source] as f64).abs());
            }
        }
        assert_eq!(mixture.counts(phases * length), counts);
        worst
    }

    #[test]
    fn counts_are_within_two_samples_at_every_point() {
        for (seed, sources) in [1, 2, 3, 7, 50, 1000].into_iter().enumerate() {
            let worst = worst_error(seed as u64, sources, 1, 20_000);
            assert!(worst < 1.5, "{sources} sources: {worst}");
        }
    }

    #[test]
    fn errors_do_not_add_up_over_a_long_schedule() {
        for (seed, sources) in [2, 3, 7, 50].into_iter().enumerate() {
            let worst = worst_error(seed as u64, sources, 1000, 37);
            assert!(worst < 2.0, "{sources} sources: {worst}");
        }
    }
}
