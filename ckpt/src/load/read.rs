//! Reading tiles: find the pages, merge the reads, and verify each tile before it is used.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::OnceLock,
};

use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use parking_lot::Mutex;
use rayon::Scope;
use serde::{Deserialize, Serialize};
use shardmill_gpu::Route;
use shardmill_store::{
    Bytes, Error, ErrorKind, FileRef, Hash, Result, Store, block_on, cpu_pool, read_exact,
    sealed::Sealed,
};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};

use super::sources::TileSource;
use crate::{
    format::{Description, Directory, Page, Tile},
    stores::Copies,
    tensor::{Header, Region},
};

pub(super) const READ_BYTES: u64 = 8 << 20;
pub(crate) const READS_IN_FLIGHT: usize = 12;
/// A job of this many ranks meets a bucket's limit on requests, so its reads are longer, and fewer
/// at a time.
const WIDE_JOB: usize = 1024;
const WIDE_READ_BYTES: u64 = 32 << 20;
pub(crate) const WIDE_READS_IN_FLIGHT: usize = 6;
const PAGE_READS_IN_FLIGHT: usize = 32;
/// Reading through a gap this small is cheaper than another request.
pub(super) const MAX_GAP: u64 = 16 << 10;
/// All ranks ask one file for a few of its pages each, so requests for them are dearer still.
const MAX_PAGE_GAP: u64 = 256 << 10;
/// Ranks share the catalog in blocks, as few of them want exactly the same pages.
const CATALOG_BLOCK_BYTES: u64 = 1 << 20;

/// A tile to read, with its tensor's place in the directory.
pub(crate) type Needed = (usize, Tile);

/// What is done with a tile's verified bytes.
pub(super) type Take<'a> = &'a (dyn Fn(&Needed, &[u8]) -> Result<()> + Sync);

/// The boxes that are wanted of each tensor, by its place in the directory.
pub(crate) type Boxes<'a> = BTreeMap<usize, Vec<&'a Region>>;

/// A range of one file, and the items that it holds.
pub(crate) type Read<'a, T> = (Range<u64>, &'a [T]);

/// Bytes of a file, as they are stored.
#[derive(Clone)]
pub(crate) struct Block {
    /// The number of its pack.
    pub file: u32,
    pub offset: u64,
    pub data: Bytes,
}

impl Block {
    /// A range of the file that lies in the block.
    pub fn slice(&self, range: &Range<u64>) -> Bytes {
        self.data.slice((range.start - self.offset) as usize..(range.end - self.offset) as usize)
    }
}

/// Blocks of the catalog that are at hand, by their offsets.
#[derive(Default)]
pub(crate) struct CatalogBlocks(pub BTreeMap<u64, Bytes>);

impl CatalogBlocks {
    fn get(&self, range: &Range<u64>) -> Option<Vec<u8>> {
        let (mut data, mut at) = (Vec::new(), range.start);
        while at < range.end {
            let start = at - at % CATALOG_BLOCK_BYTES;
            let end = range.end.min(start + CATALOG_BLOCK_BYTES);
            data.extend_from_slice(
                self.0.get(&start)?.get((at - start) as usize..(end - start) as usize)?,
            );
            at = end;
        }
        Some(data)
    }
}

/// A checkpoint's description and its catalog's directory, as they are stored.
#[derive(Serialize, Deserialize)]
pub(crate) struct Head {
    description: Vec<u8>,
    directory: Vec<u8>,
}

impl Head {
    /// Reads both, and checks them.
    pub async fn read(copies: &Copies, root: &FileRef) -> Result<Self> {
        let sealed = copies.get(root).await?;
        let description = Description::unseal(&sealed, &copies.first().url(&root.path))?;
        let (_, directory) = read_directory(copies, &description).await?;
        Ok(Self { description: sealed.into(), directory: directory.into() })
    }
}

async fn read_directory(copies: &Copies, description: &Description) -> Result<(Directory, Bytes)> {
    let Description { catalog, directory_offset: offset, .. } = description;
    copies
        .read(&catalog.path, |store| async move {
            let len = catalog.size.saturating_sub(*offset);
            let data = read_exact(&*store, &catalog.path, *offset, len).await?;
            Ok((parse_directory(&data, description, &*store)?, data))
        })
        .await
}

fn parse_directory(data: &[u8], of: &Description, store: &dyn Store) -> Result<Directory> {
    Directory::parse(data, of.directory_hash, of.directory_offset)
        .map_err(|what| Error::damaged(store.url(&of.catalog.path), what))
}

/// Reads the catalog and the tiles of one checkpoint.
pub(crate) struct Reader {
    pub copies: Copies,
    pub description: Description,
    pub directory: Directory,
    /// How its tiles first reached a GPU.
    pub route: OnceLock<Route>,
    /// Whether so many ranks read it at once that requests must be spared.
    is_wide: bool,
}

impl Reader {
    /// Reads the description at `root`, and the catalog's directory.
    pub(crate) async fn open(copies: Copies, root: &FileRef) -> Result<Self> {
        let description = copies.description(root).await?;
        let (directory, _) = read_directory(&copies, &description).await?;
        Ok(Self::new(copies, description, directory))
    }

    /// As [`open`](Self::open), with what another rank has read.
    pub(crate) fn of(copies: Copies, root: &FileRef, head: Head) -> Result<Self> {
        let description = Description::unseal(&head.description, &copies.first().url(&root.path))?;
        let directory = parse_directory(&head.directory, &description, &**copies.first())?;
        Ok(Self::new(copies, description, directory))
    }

    pub(crate) fn new(copies: Copies, description: Description, directory: Directory) -> Self {
        Self { copies, description, directory, route: OnceLock::new(), is_wide: false }
    }

    /// For one of so many `ranks` that read a remote store.
    pub(crate) fn among(self, ranks: usize) -> Self {
        Self { is_wide: ranks >= WIDE_JOB, ..self }
    }

    pub(super) fn header(&self, tensor: usize) -> &Header {
        &self.directory.tensors[tensor].header
    }

    /// The checkpoint's stores, as a source of tiles.
    pub(super) fn stores(&self) -> TileSource<'_> {
        TileSource::Stores { copies: &self.copies, packs: &self.description.packs }
    }

    /// All tiles of these tensors, in their order.
    pub(super) fn all_tiles(&self, tensors: impl Iterator<Item = usize>) -> Result<Vec<Needed>> {
        let wholes = Vec::from_iter(
            tensors.map(|tensor| (tensor, Region::whole(&self.header(tensor).shape))),
        );
        let boxes = wholes.iter().map(|(tensor, whole)| (*tensor, vec![whole])).collect();
        self.find(&boxes, &CatalogBlocks::default())
    }

    /// Checks every tile, and gives the first damage in each file, by path.
    pub(crate) fn verify(&self) -> Result<BTreeMap<String, Error>> {
        let description = &self.description;
        let mut tiles = match self.all_tiles(0..self.directory.tensors.len()) {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                return Ok([(description.catalog.path.clone(), error)].into());
            }
            tiles => tiles?,
        };
        let mut found = BTreeMap::new();
        self.each_tile(self.stores(), &mut tiles, &|_, _| Ok(()), |pack, error| {
            if error.kind() != ErrorKind::Damaged {
                return Err(error);
            }
            found.entry(description.packs[pack].path.clone()).or_insert(error);
            Ok(())
        })?;
        Ok(found)
    }

    /// The pages that touch the boxes of each tensor, in the order of the tensors.
    fn pages(&self, boxes: &Boxes<'_>) -> Vec<(usize, &Page)> {
        let mut pages = Vec::new();
        for (&tensor, boxes) in boxes {
            let all = self.directory.tensors[tensor].pages.iter();
            let touched = all.filter(|page| boxes.iter().any(|it| it.touches(&page.hull)));
            pages.extend(touched.map(|page| (tensor, page)));
        }
        pages
    }

    /// The blocks of the catalog that hold those pages, in order.
    pub(crate) fn catalog_blocks(&self, boxes: &Boxes<'_>) -> Vec<Range<u64>> {
        let (size, end) = (CATALOG_BLOCK_BYTES, self.description.directory_offset);
        let pages = self.pages(boxes).into_iter().map(|(_, page)| &page.bytes);
        let blocks =
            BTreeSet::from_iter(pages.flat_map(|it| it.start / size..it.end.div_ceil(size)));
        blocks.into_iter().map(|block| block * size..end.min((block + 1) * size)).collect()
    }

    /// The tiles that touch the boxes of each tensor, in the order of the tensors. Pages are read
    /// unless they are whole among those `at_hand`.
    pub(crate) fn find(&self, boxes: &Boxes<'_>, at_hand: &CatalogBlocks) -> Result<Vec<Needed>> {
        let Self { copies, description, .. } = self;
        let (catalog, pages) = (&description.catalog.path, self.pages(boxes));
        let wanted =
            |tensor: usize, region: &Region| boxes[&tensor].iter().any(|b| b.touches(region));
        let parse = |data: &[u8], range: &Range<u64>, pages: &[(usize, &Page)]| {
            let mut tiles = Vec::new();
            for &(tensor, page) in pages {
                let data = within(data, range.start, &page.bytes);
                let page = page.parse(data, self.header(tensor), &description.packs)?.into_iter();
                tiles.extend(page.filter(|it| wanted(tensor, &it.region)).map(|it| (tensor, it)));
            }
            Ok::<_, String>(tiles)
        };
        let read = async |(range, pages): (Range<u64>, &[(usize, &Page)])| {
            let (range, parse) = (&range, &parse);
            let held = |one: &[(usize, &Page)]| {
                parse(&at_hand.get(&one[0].1.bytes)?, &one[0].1.bytes, one).ok()
            };
            if let Some(tiles) = pages.chunks(1).map(held).collect::<Option<Vec<_>>>() {
                return Ok(tiles.into_iter().flatten().collect());
            }
            copies
                .read(catalog, |store| async move {
                    let data =
                        read_exact(&*store, catalog, range.start, range.end - range.start).await?;
                    parse(&data, range, pages)
                        .map_err(|what| Error::damaged(store.url(catalog), what))
                })
                .await
        };
        let reads = merge(&pages, MAX_PAGE_GAP, READ_BYTES, |(_, page)| (0, page.bytes.clone()));
        let tiles: Vec<Needed> =
            block_on(stream::iter(reads).map(read).buffered(PAGE_READS_IN_FLIGHT).try_concat())?;

        let mut rest = tiles.as_slice();
        for (&tensor, boxes) in boxes {
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|(t, _)| *t == tensor));
            for region in boxes {
                let overlaps: Vec<_> =
                    own.iter().filter_map(|(_, tile)| tile.region.intersect(region)).collect();
                if !region.is_tiled_by(&overlaps) {
                    let key = &self.header(tensor).key;
                    let what = format!("its tiles do not cover {key}{region}");
                    return Err(Error::damaged(copies.first().url(catalog), what));
                }
            }
        }
        Ok(tiles)
    }

    /// Reads the tiles, and runs `take` on the compute threads with each one's verified bytes.
    /// It has stopped running when this returns, also after a failure or an interrupt. `failed` is
    /// given the pack and the error of each read that fails, and decides whether to go on.
    pub(super) fn each_tile<'t>(
        &'t self,
        source: TileSource<'_>,
        tiles: &'t mut [Needed],
        take: Take<'t>,
        mut failed: impl FnMut(usize, Error) -> Result<()>,
    ) -> Result<()> {
        let reads = self.pack_reads(tiles);
        let in_flight = if self.is_wide { WIDE_READS_IN_FLIGHT } else { READS_IN_FLIGHT };
        // A disk answers in bursts. It gets its next reads while the last burst is being unpacked.
        let slots = &Semaphore::new(in_flight);
        cpu_pool().in_place_scope(|scope| {
            let read = |read: Read<'t, Needed>| async move {
                let (pack, slot) = (read.1[0].1.place.pack, slots.acquire().await.ok());
                (pack, self.read_tiles(scope, source, read, take, slot).await.map(drop))
            };
            block_on(async {
                let mut results = stream::iter(reads).map(read).buffer_unordered(2 * in_flight);
                while let Some((pack, result)) = results.next().await {
                    result.or_else(|error| failed(pack as usize, error))?;
                }
                Ok(())
            })
        })
    }

    /// The reads by which [`each_tile`](Self::each_tile) fetches `tiles`.
    pub(crate) fn pack_reads<'t>(&self, tiles: &'t mut [Needed]) -> Vec<Read<'t, Needed>> {
        pack_reads(tiles, if self.is_wide { WIDE_READ_BYTES } else { READ_BYTES })
    }

    /// Makes one read, and runs `take` in `scope` with each tile's verified bytes. Gives what it read.
    /// The `slot` is given up as soon as bytes arrive.
    pub(super) async fn read_tiles<'s>(
        &'s self,
        scope: &Scope<'s>,
        source: TileSource<'_>,
        (range, tiles): Read<'s, Needed>,
        take: Take<'s>,
        slot: Option<SemaphorePermit<'_>>,
    ) -> Result<Vec<Block>> {
        let slot = Mutex::new(slot);
        let (file, blocks) = (tiles[0].1.place.pack, Mutex::new(Vec::new()));
        let fetch = async |range: Range<u64>, tiles: &'s [Needed]| {
            let unpack = |data: Bytes, url: String| {
                drop(slot.lock().take());
                let (block, (done, result)) =
                    (Block { file, offset: range.start, data }, oneshot::channel());
                scope.spawn(move |_| {
                    drop(done.send(self.unpack(&url, &block, tiles, take).map(|()| block)))
                });
                let stopped = |_| Err(Error::new(ErrorKind::Interrupted, "a thread stopped"));
                result.unwrap_or_else(stopped).map_ok(|block| blocks.lock().push(block))
            };
            source.read(file, &range, &self.header(tiles[0].0).key, unpack).await
        };
        match fetch(range, tiles).await {
            // Each store may have lost another of these tiles.
            Err(error) if error.kind() == ErrorKind::Damaged && source.has_fallbacks() => {
                for one in tiles.chunks(1) {
                    fetch(one[0].1.place.bytes(), one).await?;
                }
            }
            result => result?,
        }
        Ok(blocks.into_inner())
    }

    /// Checks the `tiles` in a block of the file at `url`, and runs `take` on each.
    pub(super) fn unpack(
        &self,
        url: &str,
        block: &Block,
        tiles: &[Needed],
        take: Take<'_>,
    ) -> Result<()> {
        thread_local! {
            static DECODED: RefCell<Vec<u8>> = RefCell::default();
        }
        DECODED.with_borrow_mut(|decoded| {
            tiles.iter().try_for_each(|needed @ (tensor, Tile { region, hash, place })| {
                let header = self.header(*tensor);
                let len = region.volume() as usize * usize::from(header.dtype.size);
                let stored = within(&block.data, block.offset, &place.bytes());
                let tile = place.codec.decode(stored, len, decoded);
                let Some(tile) = tile.filter(|tile| Hash::of(tile) == *hash) else {
                    let (key, at) = (&header.key, place.offset);
                    let what = format!("{key}{region}, at byte {at}, fails its checksum");
                    return Err(Error::damaged(url, what));
                };
                take(needed, tile)
            })
        })
    }
}

/// The reads that fetch `tiles`, each of at `most` so many bytes.
pub(super) fn pack_reads(tiles: &mut [Needed], most: u64) -> Vec<Read<'_, Needed>> {
    sort_by_place(tiles);
    merge(tiles, MAX_GAP, most, tile_place)
}

pub(super) fn sort_by_place(tiles: &mut [Needed]) {
    tiles.sort_unstable_by_key(|(_, tile)| (tile.place.pack, tile.place.offset));
}

pub(super) fn tile_place((_, tile): &Needed) -> (u32, Range<u64>) {
    (tile.place.pack, tile.place.bytes())
}

/// Joins neighbouring items of one file into reads of at `most` so many bytes.
pub(super) fn merge<T>(
    mut items: &[T],
    gap: u64,
    most: u64,
    place: impl Fn(&T) -> (u32, Range<u64>),
) -> Vec<Read<'_, T>> {
    let mut reads = Vec::new();
    while let Some(first) = items.first() {
        let (file, mut range) = place(first);
        let joins = |item: &&T| {
            let (other, next) = place(item);
            let near = (range.start..=range.end + gap).contains(&next.start);
            let joins = other == file && near && next.end - range.start <= most;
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

fn within<'a>(data: &'a [u8], offset: u64, item: &Range<u64>) -> &'a [u8] {
    &data[(item.start - offset) as usize..(item.end - offset) as usize]
}
