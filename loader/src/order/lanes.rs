//! The order of one source's rows in one epoch.

use std::ops::Range;

use crate::random::{Key, Purpose};

/// The lanes that all sources share, before each one's share is rounded up to a power of two.
pub(crate) fn lanes_for(largest_batch: u64) -> u64 {
    (4 * largest_batch).max(1024)
}

/// A shuffle that slow storage can serve: `lanes` readers take turns, and each works through
/// randomly chosen extents of consecutive rows, one extent at a time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lanes {
    pub rows: u64,
    pub lanes: u64,
    pub extent_rows: u64,
    /// `None` leaves the rows in their stored order.
    key: Option<Key>,
}

/// Where a sample of an epoch falls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub row: u64,
    /// How many more rows its lane takes from the same extent.
    pub left: u64,
}

impl Lanes {
    /// `extent_rows` is halved until each lane has eight extents, so small data is truly shuffled.
    pub fn shuffled(rows: u64, lanes: u64, mut extent_rows: u64, key: Key) -> Self {
        while extent_rows > 1 && rows / lanes / 8 < extent_rows {
            extent_rows /= 2;
        }
        Self { rows, lanes, extent_rows, key: Some(key) }
    }

    pub fn in_order(rows: u64) -> Self {
        Self { rows, lanes: 1, extent_rows: 1, key: None }
    }

    pub fn place(&self, index: u64) -> Place {
        let (lane, turn) = (index % self.lanes, index / self.lanes);
        let slots = self.slots(lane);
        let len = slots.end - slots.start;
        let slot = slots.start + (turn + self.head_start(lane)) % len;
        let within = slot % self.extent_rows;
        let extent = self.extent(slot / self.extent_rows);
        let rows = self.rows_of(extent);
        let row = match self.key {
            Some(key) => key.of(Purpose::Rows).with(extent).permute(rows.end - rows.start, within),
            None => within,
        };
        let left = (self.extent_rows - within).min(slots.end - slot).min(len - turn) - 1;
        Place { row: rows.start + row, left }
    }

    /// The sample that takes `row`: the inverse of [`Lanes::place`].
    pub fn index_of(&self, row: u64) -> u64 {
        let Some(key) = self.key else { return row };
        let (extent, whole) = (row / self.extent_rows, self.rows / self.extent_rows);
        let rows = self.rows_of(extent);
        let within =
            key.of(Purpose::Rows).with(extent).unpermute(rows.end - rows.start, row - rows.start);
        let position =
            if extent < whole { key.of(Purpose::Extents).unpermute(whole, extent) } else { extent };
        let slot = position * self.extent_rows + within;
        let (short, long_lanes) = (self.rows / self.lanes, self.rows % self.lanes);
        let lane = match slot.checked_sub(long_lanes * (short + 1)) {
            Some(past) => long_lanes + past / short,
            None => slot / (short + 1),
        };
        let slots = self.slots(lane);
        let len = slots.end - slots.start;
        let turn = (slot - slots.start + len - self.head_start(lane) % len) % len;
        turn * self.lanes + lane
    }

    /// The extent at a position of the shuffled list. A short last extent stays last.
    pub fn extent(&self, position: u64) -> u64 {
        let whole = self.rows / self.extent_rows;
        match self.key {
            Some(key) if position < whole => key.of(Purpose::Extents).permute(whole, position),
            _ => position,
        }
    }

    pub fn rows_of(&self, extent: u64) -> Range<u64> {
        extent * self.extent_rows..((extent + 1) * self.extent_rows).min(self.rows)
    }

    /// The runs of positions whose extents the first `taken` samples have not touched.
    pub fn untouched(&self, taken: u64) -> Vec<Range<u64>> {
        let mut touched = Vec::new();
        for lane in 0..self.lanes.min(taken) {
            let slots = self.slots(lane);
            let first = slots.start + self.head_start(lane) % (slots.end - slots.start);
            let end = first + (taken - lane).div_ceil(self.lanes);
            touched.push(slots.start..slots.start + end.saturating_sub(slots.end));
            touched.push(first..end.min(slots.end));
        }
        let (mut runs, mut next) = (Vec::new(), 0);
        for slots in touched.into_iter().filter(|slots| !slots.is_empty()) {
            runs.push(next..slots.start / self.extent_rows);
            next = slots.end.div_ceil(self.extent_rows);
        }
        runs.push(next..self.rows.div_ceil(self.extent_rows));
        runs.retain(|run| !run.is_empty());
        runs
    }

    /// All that the order depends on.
    pub fn identity(&self) -> [u64; 4] {
        [self.rows, self.lanes, self.extent_rows, self.key.map_or(0, |key| key.0)]
    }

    fn slots(&self, lane: u64) -> Range<u64> {
        let start = |lane: u64| lane * (self.rows / self.lanes) + lane.min(self.rows % self.lanes);
        start(lane)..start(lane + 1)
    }

    /// Keeps the lanes from all needing a new extent in the same step.
    fn head_start(&self, lane: u64) -> u64 {
        self.key.map_or(0, |key| key.of(Purpose::Lanes).with(lane).below(self.extent_rows))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn cases() -> impl Iterator<Item = (Lanes, fastrand::Rng)> {
        (0..300).map(|seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let rows = if seed % 3 == 0 { rng.u64(1..40) } else { rng.u64(1..2000) };
            (Lanes::shuffled(rows, 1 << rng.u32(0..6), rng.u64(1..14), Key(seed)), rng)
        })
    }

    #[test]
    fn an_epoch_takes_each_row_once() {
        for (lanes, _) in cases() {
            for index in 0..lanes.rows {
                let row = lanes.place(index).row;
                assert!(row < lanes.rows);
                assert_eq!(lanes.index_of(row), index, "{lanes:?}");
            }
        }
    }

    #[test]
    fn a_lane_stays_in_its_extent_for_as_long_as_it_says() {
        for (lanes, _) in cases() {
            for index in 0..lanes.rows {
                let place = lanes.place(index);
                if place.left > 0 {
                    let next = lanes.place(index + lanes.lanes);
                    assert_eq!(next.row / lanes.extent_rows, place.row / lanes.extent_rows);
                    assert_eq!(next.left, place.left - 1);
                }
            }
        }
    }

    #[test]
    fn untouched_extents_are_those_with_no_row_taken() {
        for (lanes, mut rng) in cases() {
            let taken = rng.u64(0..=lanes.rows);
            let mut expected: BTreeSet<u64> = (0..lanes.rows.div_ceil(lanes.extent_rows)).collect();
            for index in 0..taken {
                expected.remove(&(lanes.place(index).row / lanes.extent_rows));
            }
            let mut found: Vec<u64> =
                lanes.untouched(taken).into_iter().flatten().map(|at| lanes.extent(at)).collect();
            found.sort_unstable();
            assert_eq!(found, Vec::from_iter(expected), "{lanes:?} after {taken}");
        }
    }
}
