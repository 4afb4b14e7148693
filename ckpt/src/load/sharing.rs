//! Shared reads: of the ranks that want the same bytes of a remote store, one reads them and passes
//! them on.
//!
//! Nothing relies on it. A rank checks all that it is sent, and afterwards reads what it still lacks.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet, HashSet},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use futures::{StreamExt, future::try_join_all, stream};
use parking_lot::Mutex;
use rayon::Scope;
use serde::{Serialize, de::DeserializeOwned};
use shardmill_store::{
    Backing, Error, ErrorKind, FileRef, Location, RequestOptions, Result, Store, block_on,
    cpu_pool, read_exact,
};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};

use super::{
    handover::Handover,
    read::{Block, Boxes, CatalogBlocks, Head, Needed, READS_IN_FLIGHT, Read, Reader, Take},
    relay::relay,
    shelf::Shelf,
    teams::{Team, announce, teams},
};
use crate::{format::Place, group::Group, stores::Copies};

/// A rank reads this many of its pieces ahead of their rounds.
const PIECES_AHEAD: usize = 12;
/// These filesystems are a machine's own, and reading them is quicker than asking another rank.
const LOCAL_FILESYSTEMS: [&str; 13] = [
    "bcachefs", "btrfs", "erofs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs",
    "unknown", "xfs", "zfs",
];

/// Whether a store is a bucket or a network mount, or may be one, and the user has not said that
/// it is quicker than the ranks' network.
pub(super) async fn is_worth_sharing(store: &dyn Store) -> bool {
    if std::env::var_os("SHARDMILL_SHARE_READS").is_some_and(|value| value == "0") {
        return false;
    }
    // Asking a bucket what it is would write to it.
    if !Location::parse(store.location()).is_local() {
        return true;
    }
    match store.backing(RequestOptions::default()).await {
        Ok(Backing::Filesystem(mount)) => !LOCAL_FILESYSTEMS.contains(&&*mount.kind),
        other => other.is_ok(),
    }
}

/// One rank's side of the reads of one checkpoint.
///
/// All of its votes have one topic. So a rank that fails at any point goes straight to
/// [`finish`](Self::finish), and the others hear of that in whichever vote they come to next.
pub(super) struct Sharing<'g> {
    group: &'g dyn Group,
    is_on: bool,
    /// Whether a collective has failed, so that the ranks must not start another.
    is_over: Cell<bool>,
    /// The tiles that other ranks have read for this one, by their packs and their offsets.
    received: Mutex<HashSet<(u32, u64)>>,
    /// For a save that only the tiers have, what takes the place of its store.
    pub handover: Option<Handover<'g>>,
}

impl<'g> Sharing<'g> {
    /// It shares nothing, unless [`open`](Self::open) finds the store remote.
    pub fn new(group: &'g dyn Group) -> Self {
        Self {
            group,
            is_on: false,
            is_over: Cell::new(false),
            received: Mutex::default(),
            handover: None,
        }
    }

    /// It shares reads wherever the store is, if the group can.
    pub fn always(group: &'g dyn Group) -> Self {
        Self { is_on: group.size() > 1 && group.can_send(), ..Self::new(group) }
    }

    /// Opens a checkpoint on all ranks. From a remote store, only rank 0 reads for that. The inner
    /// error is this rank's own, and the others must be told of it.
    pub fn open(&mut self, copies: Result<Copies>, root: &FileRef) -> Result<Result<Reader>> {
        let mut head = Ok(None);
        if Self::always(self.group).is_on {
            let read = async {
                let copies = copies.as_ref().map_err(Error::clone)?;
                match is_worth_sharing(&**copies.first()).await {
                    true => Head::read(copies, root).await.map(Some),
                    false => Ok(None),
                }
            };
            head = self.group.broadcast("load: open", || Ok(block_on(read)))?;
        }
        self.is_on = matches!(head, Ok(Some(_)));
        let open = |(head, copies)| match head {
            Some(head) => Reader::of(copies, root, head).map(|it| it.among(self.group.size())),
            None => block_on(Reader::open(copies, root)),
        };
        Ok(head.and_then(|head| Ok((head, copies?))).and_then(open))
    }

    /// This rank's result of the load, if no rank has failed.
    pub fn finish<T>(&self, own: Result<T>) -> Result<T> {
        if !self.is_over.get() {
            self.vote(own.as_ref().map(drop).map_err(Error::clone))?;
        }
        own
    }

    /// Whether another rank has read the tile at `place` for this one.
    pub fn has_received(&self, place: &Place) -> bool {
        self.received.lock().contains(&(place.pack, place.bytes().start))
    }

    fn vote<T: Serialize + DeserializeOwned>(&self, own: Result<T>) -> Result<Vec<T>> {
        Ok(self.group.vote("load: result", own).inspect_err(|_| self.is_over.set(true))?)
    }

    /// The parts of the catalog that this rank and another need for their boxes, unchecked.
    pub fn catalog(&self, reader: &Reader, boxes: &Boxes<'_>) -> Result<CatalogBlocks> {
        let blocks = Mutex::new(BTreeMap::new());
        if self.is_on {
            let wanted = reader.catalog_blocks(boxes);
            let (shelf, path) = (Shelf::of_catalog(&wanted), &reader.description.catalog.path);
            let take = |block: &Block, range: &Range<u64>| {
                blocks.lock().insert(range.start, block.slice(range));
                Ok(true)
            };
            let read = async |_: &Scope<'_>, (range, items): Read<'_, Range<u64>>| {
                let (offset, len) = (range.start, range.end - range.start);
                let read = |store: Arc<dyn Store>| async move {
                    read_exact(&*store, path, offset, len).await
                };
                let block = Block { file: 0, offset, data: reader.copies.read(path, read).await? };
                items.iter().try_for_each(|range| take(&block, range).map(drop))?;
                Ok(vec![block])
            };
            self.share(&shelf, read, take)??;
        }
        Ok(CatalogBlocks(blocks.into_inner()))
    }

    /// Runs `take` on the tiles that other ranks want too, and leaves the rest in `tiles`. Gives the
    /// packs for which a mirror has stood in, on any rank.
    pub fn tiles(
        &self,
        reader: &Reader,
        tiles: &mut Vec<Needed>,
        take: Take<'_>,
    ) -> Result<BTreeSet<usize>> {
        if let Some(handover) = &self.handover {
            let wishes = self.vote(Ok(Handover::wishes(tiles)))?;
            let own = handover.run(self.group, &wishes, tiles, take);
            own.inspect_err(|_| self.is_over.set(true))??;
        }
        if !self.is_on {
            return Ok(BTreeSet::new());
        }
        let (shelf, wrong) = (Shelf::of_tiles(reader, tiles), Mutex::new(None));
        let received = &self.received;
        let receive = |block: &Block, needed: &Needed| {
            let pack = &reader.description.packs[block.file as usize].path;
            match reader.unpack(pack, block, std::slice::from_ref(needed), take) {
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    *wrong.lock() = Some(error);
                    Ok(false)
                }
                result => result.map(|()| {
                    received.lock().insert((needed.1.place.pack, needed.1.place.bytes().start));
                    true
                }),
            }
        };
        let shared = self.share(
            &shelf,
            async |scope, read| reader.read_tiles(scope, reader.stores(), read, take, None).await,
            receive,
        )?;
        let packs = reader.description.packs.iter().enumerate();
        let lost =
            packs.filter(|(_, pack)| reader.copies.is_replaced(&pack.path)).map(|(at, _)| at);
        let lost = shared.as_ref().map(|_| Vec::from_iter(lost)).map_err(Error::clone);
        let lost = self.vote(lost)?.into_iter().flatten().collect();
        if let Some(error) = wrong.into_inner() {
            log::warn!("reading from the store what another rank has passed on wrongly: {error}");
        }
        let mut is_done = shared?.into_iter();
        tiles.retain(|_| is_done.next() != Some(true));
        Ok(lost)
    }

    /// Plans with the other ranks, and goes through this one's rounds. `read` deals with the items
    /// that it reads, and `take` with each that arrives. Gives for each item whether that is done.
    ///
    /// The inner error is this rank's own. Once another rank has failed, items are left undone
    /// whatever the result says, so that counts only after a vote.
    fn share<'s, T: Sync>(
        &self,
        shelf: &Shelf<'s, T>,
        read: impl AsyncFn(&Scope<'s>, Read<'s, T>) -> Result<Vec<Block>> + Sync,
        take: impl Fn(&Block, &T) -> Result<bool> + Sync,
    ) -> Result<Result<Vec<bool>>> {
        let announcements = self.vote(Ok(announce(shelf.places(), self.group.size())))?;
        let teams = teams(self.group.rank(), &announcements);
        drop(announcements);
        if teams.is_empty() {
            return Ok(Ok(Vec::new()));
        }
        let is_done = Vec::from_iter(shelf.items.iter().map(|_| AtomicBool::new(false)));
        let pieces = teams.iter().flat_map(|team| &team.rounds).filter(|piece| !piece.is_empty());
        for at in pieces.clone().flatten().flat_map(|range| shelf.starting_in(range)) {
            is_done[at].store(true, Relaxed);
        }
        let receive = |block: &Block| {
            let mut undone = shelf.within(block).filter(|&at| !is_done[at].load(Relaxed));
            undone.try_for_each(|at| {
                take(block, &shelf.items[at]).map(|taken| is_done[at].store(taken, Relaxed))
            })
        };

        let (room, failure) = (Semaphore::new(PIECES_AHEAD), Mutex::new(None));
        let (sender, own) = mpsc::unbounded_channel();
        let pieces = pieces.map(|piece| shelf.reads(piece)).collect();
        let (room, read) = (&room, &read);
        thread::scope(|threads| {
            // The reads go on while this thread is inside the group's calls.
            let builder = thread::Builder::new().name("shardmill-share".into());
            drop(builder.spawn_scoped(threads, move || read_ahead(pieces, room, read, &sender)));
            self.go_round(&teams, own, &receive, &failure)
        })
        .inspect_err(|_| self.is_over.set(true))?;
        let is_done = is_done.into_iter().map(AtomicBool::into_inner);
        Ok(failure.into_inner().map_or_else(|| Ok(is_done.collect()), Err))
    }

    /// Takes part in every round, whatever fails, so that no rank is left waiting. A failure of this
    /// rank goes into `failure`, and one of the group is returned.
    fn go_round(
        &self,
        teams: &[Team],
        mut own: mpsc::UnboundedReceiver<ReadPiece<'_>>,
        receive: &(impl Fn(&Block) -> Result<()> + Sync),
        failure: &Mutex<Option<Error>>,
    ) -> Result<()> {
        let fail = |error| _ = failure.lock().get_or_insert(error);
        let (mut arrived, mut has_failed) = (Vec::new(), false);
        let rounds = teams.iter().flat_map(|team| team.rounds.iter().map(move |it| (team, it)));
        // Each round's blocks are checked and placed during the next, so an empty one comes last.
        for round in rounds.map(Some).chain([None]) {
            arrived = cpu_pool().in_place_scope(|scope| {
                for block in arrived {
                    scope.spawn(move |_| receive(&block).unwrap_or_else(fail));
                }
                let Some((team, piece)) = round else { return Ok(Vec::new()) };
                let mut blocks = Vec::new();
                if !piece.is_empty() && !has_failed {
                    let stopped = || Error::new(ErrorKind::Interrupted, "a thread stopped");
                    match block_on(async { own.recv().await.ok_or_else(stopped)? }) {
                        Ok((read, _room)) => blocks = read,
                        Err(error) => fail(error),
                    }
                }
                has_failed |= failure.lock().is_some();
                if has_failed {
                    own.close();
                }
                relay(self.group, team, blocks, &mut has_failed)
            })?;
        }
        Ok(())
    }
}

/// A piece's blocks, and its place among those that may be read ahead.
type ReadPiece<'r> = Result<(Vec<Block>, SemaphorePermit<'r>)>;

/// Reads a rank's pieces, and sends them in order, until nobody listens.
fn read_ahead<'s, 'r, T>(
    pieces: Vec<Vec<Read<'s, T>>>,
    room: &'r Semaphore,
    read: &impl AsyncFn(&Scope<'s>, Read<'s, T>) -> Result<Vec<Block>>,
    sender: &mpsc::UnboundedSender<ReadPiece<'r>>,
) {
    let in_flight = Semaphore::new(READS_IN_FLIGHT);
    cpu_pool().in_place_scope(|scope| {
        let read = async |one| {
            let _turn = in_flight.acquire().await;
            read(scope, one).await
        };
        let read_piece = async |(reads, room): (Vec<_>, _)| {
            Ok((try_join_all(reads.into_iter().map(&read)).await?.concat(), room))
        };
        let with_room = async |reads| Some((reads, room.acquire().await.ok()?));
        let all = stream::iter(pieces).filter_map(with_room).map(read_piece).buffered(PIECES_AHEAD);
        drop(block_on(async {
            tokio::select! {
                () = all.for_each(async |piece| drop(sender.send(piece))) => Ok(()),
                () = sender.closed() => Ok(()),
            }
        }));
    });
}
