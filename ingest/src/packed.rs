//! A tokenized document as the value of a sort: a head with its origin and mask, and then its ids.

use bytes::{Buf, BufMut};
use shardmill_shards::{Batch, Entry, Origin};
use shardmill_store::{Result, Store};

use crate::spill::malformed;

/// A batch of unpacked documents is written when it has about this size.
pub(crate) const BATCH_BYTES: usize = 1 << 19;
const NO_ID: u32 = u32::MAX;

/// Replaces `head` with all that precedes a document's ids.
pub(crate) fn pack_head(document: Entry, head: &mut Vec<u8>) {
    let Origin { file, row, id, fields } = document.origin;
    head.clear();
    head.put_u64_le(*row);
    let mut put = |text: Option<&str>| {
        head.put_u32_le(text.map_or(NO_ID, |text| text.len() as u32));
        head.put_slice(text.unwrap_or_default().as_bytes());
    };
    put(Some(file));
    put(id.as_deref());
    for (name, value) in fields {
        put(Some(name));
        put(Some(value));
    }
    put(None);
    let flips = document.flips();
    head.put_u32_le(flips.len() as u32);
    flips.iter().for_each(|&flip| head.put_u32_le(flip as u32));
}

/// Adds a packed document to `batch`. `store` is blamed if it is not one.
pub(crate) fn unpack(mut value: &[u8], batch: &mut Batch, store: &dyn Store) -> Result<()> {
    let (origin, flips) = head(&mut value).ok_or_else(|| malformed(store))?;
    batch.push_stored(value, &flips, origin)
}

/// Takes a document's origin and flips from before its ids.
fn head(value: &mut &[u8]) -> Option<(Origin, Vec<usize>)> {
    let row = value.try_get_u64_le().ok()?;
    let mut text = || match value.try_get_u32_le().ok()? {
        NO_ID => Some(None),
        length => {
            Some(Some(String::from_utf8_lossy(value.split_off(..length as usize)?).into_owned()))
        }
    };
    let file = text()??.into();
    let id = text()?;
    let mut fields = Vec::new();
    while let Some(name) = text()? {
        fields.push((name.into(), text()??));
    }
    let count = value.try_get_u32_le().ok()? as usize;
    let flips = value.split_off(..4 * count)?.as_chunks().0.iter();
    let flips = flips.map(|flip| u32::from_le_bytes(*flip) as usize).collect();
    Some((Origin { file, row, id, fields }, flips))
}
