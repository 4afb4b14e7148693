//! A copy between two strided blocks of memory, as a description.

/// One dimension of a copy, with steps in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// At least 1.
    pub len: u64,
    /// In the source.
    pub from: u64,
    /// In the destination.
    pub to: u64,
}

/// Runs of contiguous bytes, one at each place that the axes lead to. On the device a start is an
/// address, and on the host an offset in a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Strided {
    /// The source's start.
    pub from: u64,
    /// The destination's start.
    pub to: u64,
    /// At least 1.
    pub run: u64,
    /// The outermost first.
    pub axes: Vec<Axis>,
}

impl Strided {
    /// One run.
    pub fn contiguous(from: u64, to: u64, run: u64) -> Self {
        Self { from, to, run, axes: Vec::new() }
    }

    /// The same copy, in the other direction.
    pub(crate) fn reversed(&self) -> Self {
        let axes = self.axes.iter().map(|axis| Axis { from: axis.to, to: axis.from, ..*axis });
        Self { from: self.to, to: self.from, run: self.run, axes: axes.collect() }
    }

    /// With so much added to each start.
    pub(crate) fn moved(&self, from: u64, to: u64) -> Self {
        Self { from: self.from + from, to: self.to + to, ..self.clone() }
    }

    /// The bytes from the first that it reads to the last.
    pub(crate) fn source_span(&self) -> u64 {
        self.run + self.axes.iter().map(|axis| (axis.len - 1) * axis.from).sum::<u64>()
    }

    /// The byte after the last that it writes.
    pub(crate) fn end(&self) -> u64 {
        self.to + self.run + self.axes.iter().map(|axis| (axis.len - 1) * axis.to).sum::<u64>()
    }

    /// The most bytes that one aligned access can move.
    pub(crate) fn unit(&self) -> u64 {
        let bits = 16 | self.from | self.to | self.run;
        1 << self.axes.iter().fold(bits, |bits, axis| bits | axis.from | axis.to).trailing_zeros()
    }

    /// Two copies that make up this one, each of which spans less of the source.
    pub(crate) fn halves(&self) -> Option<[Self; 2]> {
        let spread = self.axes.iter().enumerate().filter(|(_, axis)| axis.len > 1);
        let (widest, axis) = spread.max_by_key(|(_, axis)| (axis.len - 1) * axis.from)?;
        let half = axis.len / 2;
        let mut halves = [self.clone(), self.moved(half * axis.from, half * axis.to)];
        (halves[0].axes[widest].len, halves[1].axes[widest].len) = (half, axis.len - half);
        Some(halves)
    }

    /// The starts of all runs in the source and in the destination.
    pub(crate) fn runs(&self) -> impl Iterator<Item = (u64, u64)> {
        (0..self.axes.iter().map(|axis| axis.len).product()).map(|mut rest: u64| {
            self.axes.iter().rev().fold((self.from, self.to), |(from, to), axis| {
                let place = rest % axis.len;
                rest /= axis.len;
                (from + place * axis.from, to + place * axis.to)
            })
        })
    }
}
