//! A conversation's loss mask, from the parts of its text that have loss.

use super::{Ids, engine::Engine};
use crate::chat::{Chat, Spelled};

/// A token has loss if any of it lies within an answer, and none of it within a border.
///
/// The engine gives no offsets. So the text is encoded from the last control token up to
/// an answer's edge, and the tokens of the whole that spell the same lie before that edge.
pub(super) fn loss_mask(
    engine: &Engine,
    unknown: Option<u32>,
    chat: Option<&Chat>,
    spelled: &Spelled,
    ids: &[u32],
) -> Result<Vec<bool>, String> {
    // The model itself may give the unknown token.
    let anchors = |id: u32| chat.is_some_and(|chat| chat.is_control(id)) && Some(id) != unknown;
    let controls: Vec<_> = spelled.controls.iter().filter(|(_, id)| anchors(*id)).collect();
    let mut places = chat.map(|chat| chat.control_offsets(ids)).unwrap_or_default();
    places.retain(|at| anchors(ids[*at]));
    if !places.iter().map(|at| ids[*at]).eq(controls.iter().map(|(_, id)| *id)) {
        return Err("the tokenizer does not find a special token where the chat template writes \
                    it; set \"normalized\" and \"single_word\" to false for it in tokenizer.json"
            .into());
    }
    let mut before = Ids::new();
    // The tokens wholly before a byte, and whether the next one starts before it.
    let mut edge = |byte: usize| -> Result<(usize, bool), String> {
        let last = controls.partition_point(|(at, _)| at.start <= byte).checked_sub(1);
        let (from, first) = last.map_or((0, 0), |last| (controls[last].0.start, places[last]));
        if last.is_some_and(|last| controls[last].0.end == byte) {
            return Ok((first + 1, false));
        }
        before.clear();
        if from < byte {
            engine.encode(&spelled.text[from..byte], &mut before)?;
        }
        let same = before.iter().zip(&ids[first..]).take_while(|(a, b)| a == b);
        let same = same.count();
        if same == before.len() {
            return Ok((first + same, false));
        }
        let spelling = |id: &u32| engine.token(*id).unwrap_or_default();
        let differing: String = before[same..].iter().map(spelling).collect();
        let mut left = &*differing;
        let within = ids[first + same..]
            .iter()
            .map(spelling)
            .take_while(|token| left.strip_prefix(token).map(|rest| left = rest).is_some());
        Ok((first + same + within.count(), !left.is_empty()))
    };
    let mut mask = vec![false; ids.len()];
    for (ranges, loss) in [(&spelled.answers, true), (&spelled.borders, false)] {
        for range in ranges.iter().filter(|range| !range.is_empty()) {
            let (start, _) = edge(range.start)?;
            let (end, straddled) = edge(range.end)?;
            mask[start..ids.len().min(end + usize::from(straddled)).max(start)].fill(loss);
        }
    }
    Ok(mask)
}
