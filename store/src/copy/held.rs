//! The files that a growing log's commits hold, without a walk through all of them each time.

use std::collections::HashMap;

use crate::{FileRef, log::State};

/// Files by path.
pub(super) type Files = HashMap<String, FileRef>;

/// Follows the states of one log.
#[derive(Default)]
pub(super) struct Held {
    files: Files,
    /// How many commits they are of, and the entry of the last.
    seen: (usize, Option<u64>),
}

impl Held {
    pub(super) fn by(&mut self, state: &State) -> &Files {
        // Commits are added at the end, so one that has kept its place has lost none before it.
        let (count, last) = self.seen;
        if state.commits.get(..count).and_then(<[_]>::last).map(|record| record.number) != last {
            *self = Self::default();
        }
        let new = state.commits[self.seen.0..].iter().flat_map(|record| record.commit.all_files());
        self.files.extend(new.map(|file| (file.path.clone(), file.clone())));
        self.seen = (state.commits.len(), state.commits.last().map(|record| record.number));
        &self.files
    }
}
