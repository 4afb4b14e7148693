//! The pieces with which a text starts.

use aho_corasick::{Anchored, automaton::Automaton, nfa::contiguous::NFA};

pub(super) struct Trie {
    automaton: NFA,
    /// In the order of the automaton's patterns.
    ids: Vec<u32>,
}

impl Trie {
    /// `None` if there are no pieces.
    pub(super) fn new<'a>(
        pieces: impl Iterator<Item = (&'a str, u32)>,
    ) -> Result<Option<Self>, String> {
        let (pieces, ids): (Vec<_>, Vec<_>) = pieces.unzip();
        let automaton = NFA::builder().prefilter(false).build(&pieces);
        let automaton = automaton.map_err(|error| error.to_string())?;
        Ok((!ids.is_empty()).then_some(Self { automaton, ids }))
    }

    /// The length and id of each, from the shortest on.
    #[inline]
    pub(super) fn prefixes(&self, text: &[u8]) -> impl Iterator<Item = (usize, u32)> {
        let Self { automaton, ids } = self;
        let mut state = automaton.start_state(Anchored::Yes).ok();
        let states = text.iter().map_while(move |byte| {
            let next = automaton.next_state(Anchored::Yes, state?, *byte);
            state = (!automaton.is_dead(next)).then_some(next);
            state
        });
        states.zip(1..).filter_map(|(state, length)| {
            // A state's first match is its longest. The others start later in the text.
            let pattern = automaton.is_match(state).then(|| automaton.match_pattern(state, 0))?;
            (automaton.pattern_len(pattern) == length).then(|| (length, ids[pattern.as_usize()]))
        })
    }
}
