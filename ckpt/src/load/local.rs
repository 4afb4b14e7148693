//! Taking tiles from the local disk before the store is asked for them.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;
use shardmill_store::{ErrorKind, Result};

use super::{
    Sources,
    read::{Needed, Reader},
};
use crate::{
    Checkpoint, Description,
    catalog::{Directory, Tensor, Tile},
    save::LocalTiles,
};

impl<'a> Reader<'a> {
    pub(super) fn local_first(mut self, local: Option<&'a LocalTiles>) -> Self {
        self.local = local;
        self
    }

    /// Runs `take` on each tile that the local disk has whole, and leaves the others in `tiles`.
    /// Tiles are found by hash, so it does not matter which save left them there.
    pub(super) fn take_local(
        &self,
        tiles: &mut Vec<Needed>,
        take: &(dyn Fn(&Needed, &[u8]) -> Result<()> + Sync),
    ) -> Result<()> {
        let Some(LocalTiles { disk, files, places }) = self.local else { return Ok(()) };
        let moved = |(tensor, tile): &Needed| {
            Some((*tensor, Tile { place: *places.get(&tile.hash)?, ..tile.clone() }))
        };
        let mut local: Vec<Needed> = tiles.iter().filter_map(moved).collect();
        let headers = self.checkpoint.tensors().cloned();
        let tensors = headers.map(|header| Tensor { header, pages: Vec::new() }).collect();
        let copy = Checkpoint {
            store: Arc::clone(disk),
            sources: Sources::new(Arc::clone(disk), Vec::new()),
            description: Description { packs: files.clone(), ..Description::default() },
            directory: Directory { tensors, values: Default::default() },
            route: Default::default(),
        };

        let name = |(tensor, tile): &Needed| (*tensor, tile.region.0.clone());
        let (taken, mut failure) = (Mutex::new(HashSet::new()), None);
        let note = |needed: &Needed, data: &[u8]| {
            take(needed, data).map(|()| _ = taken.lock().insert(name(needed)))
        };
        // Damage spoils one read. Any other failure is likely to come again, and slowly.
        let result = Reader::new(&copy).each_tile(&mut local, &note, |_, error| {
            failure.get_or_insert(error.clone());
            if error.kind() == ErrorKind::Damaged { Ok(()) } else { Err(error) }
        });
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted) {
            return result;
        }
        if let Some(error) = failure {
            log::warn!("reading from the store what local_dir cannot give: {error}");
        }
        let taken = taken.into_inner();
        tiles.retain(|needed| !taken.contains(&name(needed)));
        Ok(())
    }
}
