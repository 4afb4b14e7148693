//! Reading tiles: find the pages, merge the reads, and verify each tile before it is used.

use std::{cell::RefCell, collections::BTreeMap, ops::Range};

use futures::{StreamExt, TryStreamExt, stream};
use shardmill_store::{
    Bytes, Error, ErrorKind, Hash, Result, Store, block_on, cpu_pool, read_exact,
};
use tokio::sync::oneshot;

use super::target::{Target, scatter};
use crate::{
    Checkpoint, Header, Region,
    catalog::{Page, Tile},
    device::Uploads,
    save::{Known, LocalTiles},
};

const READ_BYTES: u64 = 8 << 20;
const READS_IN_FLIGHT: usize = 12;
const PAGE_READS_IN_FLIGHT: usize = 32;
/// Reading through a gap this small is cheaper than another request.
const MAX_GAP: u64 = 16 << 10;
/// All ranks ask one file for a few of its pages each, so requests for them are dearer still.
const MAX_PAGE_GAP: u64 = 256 << 10;

fn tied_but_different(first: &Target<'_>, second: &Target<'_>) -> Error {
    Error::invalid(format!(
        "{} and {} are one tensor in the state, but differ in the checkpoint; untie them, or \
         exclude one",
        first.layout.header.key, second.layout.header.key
    ))
}

/// A tile to read, with its tensor's place in the directory.
pub(crate) type Needed = (usize, Tile);

pub(crate) struct Reader<'a> {
    pub(super) checkpoint: &'a Checkpoint,
    pub(super) local: Option<&'a LocalTiles>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(checkpoint: &'a Checkpoint) -> Self {
        Self { checkpoint, local: None }
    }

    fn header(&self, tensor: usize) -> &'a Header {
        &self.checkpoint.directory.tensors[tensor].header
    }

    /// Fills each target from the stored tensor beside it, and gives the tiles verified.
    pub(crate) fn fill(&self, targets: Vec<(usize, &Target<'_>)>) -> Result<Known> {
        let mut by_tensor: BTreeMap<usize, Vec<&Target<'_>>> = BTreeMap::new();
        for &(tensor, target) in &targets {
            target.layout.check(target.memory.len)?;
            let (stored, wanted) = (self.header(tensor), &target.layout.header);
            if let Some(problem) = super::select::mismatch(stored, wanted, true) {
                return Err(Error::invalid(problem));
            }
            by_tensor.entry(tensor).or_default().push(target);
        }
        let boxes = by_tensor.iter().map(|(&tensor, targets)| {
            let parts = targets.iter().flat_map(|target| &target.layout.parts);
            (tensor, parts.map(|part| &part.region).collect())
        });
        let mut tiles = self.find(&boxes.collect())?;
        let unsure = self.untie(&targets, &mut by_tensor, &tiles)?;
        tiles.retain(|(tensor, _)| by_tensor.contains_key(tensor));
        let uploads = Uploads::new(targets.iter().map(|(_, target)| *target))?;
        let scatter = |(tensor, tile): &Needed, data: &[u8]| {
            by_tensor[tensor]
                .iter()
                .try_for_each(|target| scatter(self.header(*tensor), tile, data, target, &uploads))
        };
        let mut read = || {
            self.take_local(&mut tiles, &scatter)?;
            if uploads.is_empty() {
                return self.each_tile(&mut tiles, &scatter, |_, error| Err(error));
            }
            let mut left = tiles.clone();
            let direct = uploads.read_directly(self.checkpoint, &by_tensor, &mut left)?;
            self.each_tile(&mut left, &scatter, |_, error| Err(error))?;
            self.checkpoint.route.get_or_init(|| uploads.route(direct));
            Ok(())
        };
        read().and(uploads.finish())?;
        for (earlier, tensor, target) in unsure {
            let before = target.hash(&uploads)?;
            self.fill(vec![(tensor, target)])?;
            if target.hash(&uploads)? != before {
                return Err(tied_but_different(earlier, target));
            }
        }
        let packs = self.checkpoint.description.packs.clone();
        // A save must not point at a pack that its own store has lost.
        let lost =
            Vec::from_iter(packs.iter().map(|p| self.checkpoint.sources.is_replaced(&p.path)));
        tiles.retain(|(_, tile)| !lost[tile.place.pack as usize]);
        Ok(Known { packs, tiles: tiles.iter().map(|(_, tile)| (tile.hash, tile.place)).collect() })
    }

    /// Of targets that are one tensor under several keys, keeps the first. Stored tensors that
    /// differ cannot both go there. Gives the pairs whose tiles are cut too differently to tell.
    fn untie<'t, 'm>(
        &self,
        targets: &[(usize, &'t Target<'m>)],
        by_tensor: &mut BTreeMap<usize, Vec<&Target<'_>>>,
        tiles: &[Needed],
    ) -> Result<Vec<(&'t Target<'m>, usize, &'t Target<'m>)>> {
        let of = |tensor: usize| {
            let start = tiles.partition_point(|(t, _)| *t < tensor);
            tiles[start..].iter().take_while(move |(t, _)| *t == tensor).map(|(_, tile)| tile)
        };
        let (mut first, mut unsure) = (BTreeMap::new(), Vec::new());
        for &(tensor, target) in targets.iter().filter(|(_, target)| target.memory.len > 0) {
            let (other, earlier) = *first.entry(target.memory.address).or_insert((tensor, target));
            if other == tensor || earlier.layout.parts != target.layout.parts {
                continue;
            }
            let comparable = of(tensor).map(|t| &t.region).eq(of(other).map(|t| &t.region));
            if !comparable {
                unsure.push((earlier, tensor, target));
            } else if !of(tensor).map(|t| t.hash).eq(of(other).map(|t| t.hash)) {
                return Err(tied_but_different(earlier, target));
            }
            if by_tensor.get(&tensor).is_some_and(|targets| targets.len() == 1) {
                by_tensor.remove(&tensor);
            }
        }
        Ok(unsure)
    }

    /// Checks every tile, and gives the first damage in each file, by path.
    pub(crate) fn verify(&self) -> Result<BTreeMap<String, Error>> {
        let description = &self.checkpoint.description;
        let wholes: Vec<_> =
            self.checkpoint.tensors().map(|header| Region::whole(&header.shape)).collect();
        let mut tiles =
            match self.find(&wholes.iter().map(|whole| vec![whole]).enumerate().collect()) {
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    return Ok([(description.catalog.path.clone(), error)].into());
                }
                tiles => tiles?,
            };
        let mut found = BTreeMap::new();
        self.each_tile(&mut tiles, &|_, _| Ok(()), |path, error| {
            if error.kind() != ErrorKind::Damaged {
                return Err(error);
            }
            found.entry(path.to_owned()).or_insert(error);
            Ok(())
        })?;
        Ok(found)
    }

    /// The tiles that touch the boxes of each tensor, in the order of the tensors.
    pub(crate) fn find(&self, boxes: &BTreeMap<usize, Vec<&Region>>) -> Result<Vec<Needed>> {
        let Checkpoint { store, sources, description, directory, .. } = self.checkpoint;
        let catalog = &description.catalog.path;
        let wanted =
            |tensor: usize, region: &Region| boxes[&tensor].iter().any(|b| b.touches(region));
        let pages = boxes
            .keys()
            .flat_map(|&t| directory.tensors[t].pages.iter().map(move |page| (t, page)));
        let pages: Vec<(usize, &Page)> =
            pages.filter(|(tensor, page)| wanted(*tensor, &page.hull)).collect();
        let read = async |(range, pages): (Range<u64>, &[(usize, &Page)])| {
            let (range, wanted) = (&range, &wanted);
            sources
                .read(catalog, |store| async move {
                    let data =
                        read_exact(store, catalog, range.start, range.end - range.start).await?;
                    let mut tiles = Vec::new();
                    for &(tensor, page) in pages {
                        let page = page.parse(
                            within(&data, range, &page.bytes),
                            self.header(tensor),
                            &description.packs,
                        );
                        let page = page
                            .map_err(|what| Error::damaged(store.url(catalog), what))?
                            .into_iter();
                        tiles.extend(
                            page.filter(|tile| wanted(tensor, &tile.region))
                                .map(|tile| (tensor, tile)),
                        );
                    }
                    Ok(tiles)
                })
                .await
        };
        let reads = merge(&pages, MAX_PAGE_GAP, |(_, page)| (0, page.bytes.clone()));
        let tiles: Vec<Needed> =
            block_on(stream::iter(reads).map(read).buffered(PAGE_READS_IN_FLIGHT).try_concat())?;

        let mut rest = tiles.as_slice();
        for (&tensor, boxes) in boxes {
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|(t, _)| *t == tensor));
            for region in boxes {
                let pieces: Vec<_> =
                    own.iter().filter_map(|(_, tile)| tile.region.intersect(region)).collect();
                if !region.is_tiled_by(&pieces) {
                    let key = &self.header(tensor).key;
                    return Err(Error::damaged(
                        store.url(catalog),
                        format!("its tiles do not cover {key}{region}"),
                    ));
                }
            }
        }
        Ok(tiles)
    }

    /// Reads the tiles, and runs `take` on the compute threads with each one's verified bytes.
    /// It has stopped running when this returns, also after a failure or an interrupt.
    pub(super) fn each_tile(
        &self,
        tiles: &mut [Needed],
        take: &(dyn Fn(&Needed, &[u8]) -> Result<()> + Sync),
        mut failed: impl FnMut(&str, Error) -> Result<()>,
    ) -> Result<()> {
        let reads = pack_reads(tiles);
        let Checkpoint { sources, description, .. } = self.checkpoint;
        let path = |tiles: &[Needed]| &description.packs[tiles[0].1.place.pack as usize].path;
        cpu_pool().in_place_scope(|scope| {
            let fetch = async |range: Range<u64>, tiles| {
                let range = &range;
                let attempt = |store: &'a dyn Store| async move {
                    let data = read_exact(store, path(tiles), range.start, range.end - range.start);
                    let data = data.await.map_err(|e| e.context(&self.header(tiles[0].0).key))?;
                    let (range, (done, result)) = (range.clone(), oneshot::channel());
                    let url = store.url(path(tiles));
                    scope.spawn(move |_| {
                        drop(done.send(self.unpack(&url, &data, &range, tiles, take)))
                    });
                    result.await.unwrap_or_else(|_| {
                        Err(Error::new(ErrorKind::Interrupted, "a thread stopped"))
                    })
                };
                sources.read(path(tiles), attempt).await
            };
            let read = async |(range, tiles): (Range<u64>, _)| {
                let mut result = fetch(range, tiles).await;
                // Each store may have lost another of these tiles.
                if sources.has_spares()
                    && result.as_ref().is_err_and(|e| e.kind() == ErrorKind::Damaged)
                {
                    let each = stream::iter(tiles.chunks(1)).map(Ok);
                    result = each.try_for_each(|one| fetch(one[0].1.place.bytes(), one)).await;
                }
                (path(tiles), result)
            };
            block_on(async {
                let mut results = stream::iter(reads).map(read).buffer_unordered(READS_IN_FLIGHT);
                while let Some((path, result)) = results.next().await {
                    result.or_else(|error| failed(path, error))?;
                }
                Ok(())
            })
        })
    }

    fn unpack(
        &self,
        url: &str,
        data: &Bytes,
        range: &Range<u64>,
        tiles: &[Needed],
        take: &(dyn Fn(&Needed, &[u8]) -> Result<()> + Sync),
    ) -> Result<()> {
        thread_local! {
            static DECODED: RefCell<Vec<u8>> = RefCell::default();
        }
        DECODED.with_borrow_mut(|decoded| {
            tiles.iter().try_for_each(|needed @ (tensor, Tile { region, hash, place })| {
                let header = self.header(*tensor);
                let len = region.volume() as usize * usize::from(header.dtype.size);
                match place.codec.decode(within(data, range, &place.bytes()), len, decoded) {
                    Some(tile) if Hash::of(tile) == *hash => take(needed, tile),
                    _ => Err(Error::damaged(
                        url,
                        format!(
                            "{}{region}, at byte {}, fails its checksum",
                            header.key, place.offset
                        ),
                    )),
                }
            })
        })
    }
}

/// The reads that fetch `tiles`, each with the tiles that it holds.
pub(crate) fn pack_reads(tiles: &mut [Needed]) -> Vec<(Range<u64>, &[Needed])> {
    tiles.sort_unstable_by_key(|(_, tile)| (tile.place.pack, tile.place.offset));
    merge(tiles, MAX_GAP, |(_, tile)| (tile.place.pack, tile.place.bytes()))
}

/// Joins neighbouring items of one file into one read.
fn merge<T>(
    mut items: &[T],
    gap: u64,
    place: impl Fn(&T) -> (u32, Range<u64>),
) -> Vec<(Range<u64>, &[T])> {
    let mut reads = Vec::new();
    while let Some(first) = items.first() {
        let (file, mut range) = place(first);
        let joins = |item: &&T| {
            let (other, next) = place(item);
            let near = (range.start..=range.end + gap).contains(&next.start);
            let joins = other == file && near && next.end - range.start <= READ_BYTES;
            range.end = if joins { range.end.max(next.end) } else { range.end };
            joins
        };
        let count = 1 + items[1..].iter().take_while(joins).count();
        let joined;
        (joined, items) = items.split_at(count);
        reads.push((range, joined));
    }
    reads
}

fn within<'a>(data: &'a [u8], read: &Range<u64>, item: &Range<u64>) -> &'a [u8] {
    &data[(item.start - read.start) as usize..(item.end - read.start) as usize]
}
