//! The files of tiles on a memory disk, which stay mapped and serve one part after another.
//!
//! The first touch of a page costs several times as much as copying into it. So a released
//! segment's file is only renamed, and the next snapshot is copied straight into its mapping.
//! A dead job's files are taken over in the same way.
//! Calls on a memory disk never wait for a device, which is why they are made on any thread.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    io,
    mem::ManuallyDrop,
    ops::{Deref, DerefMut, Range},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::{Mutex, MutexGuard, RwLock};
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};
use shardmill_store::{Bytes, Error, ErrorKind, Result, cpu_pool, process_id, reserved_bytes};

use super::{PartId, Segment, part::SEGMENT_BYTES};
use crate::cgroup::check_memory;

/// What is left to others of a large disk.
pub(super) const MOST_RESERVED: u64 = 8 << 30;
/// Tiles are not split, so segments are not quite full.
const USUAL_SEGMENT: usize = SEGMENT_BYTES / 16 * 15;
/// So few pages are touched too soon to hold up a step.
const NEGLIGIBLE: u64 = 64 << 20;
/// While pages are being mapped, no other thread of the process can map memory or start a thread.
const MAPPED_AT_ONCE: usize = 1 << 20;

/// One checkpointer's files of tiles.
pub struct Recycler {
    /// The `local_dir`.
    disk: PathBuf,
    /// The folder of the files that belong to no part.
    spares: PathBuf,
    files: Mutex<Files>,
    /// It is held exclusively while a file is warmed, so that a save waits for that file and does
    /// not make another.
    warming: RwLock<()>,
}

#[derive(Default)]
struct Files {
    /// One is lent out for as long as anything else holds its mapping.
    spare: Vec<Mapped>,
    placed: BTreeMap<(PartId, Segment), Mapped>,
    made: u64,
    /// The bytes that all files are to have, while they are being warmed.
    wanted: u64,
    /// Whether the next save is the first since then, which leaves files for the second.
    is_first: bool,
}

impl Files {
    fn all(&self) -> impl Iterator<Item = &Mapped> {
        self.spare.iter().chain(self.placed.values())
    }

    fn bytes(&self) -> u64 {
        self.all().map(|file| file.len as u64).sum()
    }
}

struct Mapped {
    /// Where it lies while it is spare.
    path: PathBuf,
    mapping: Arc<Mapping>,
    len: usize,
    /// Whether it was spare when the last save began, and no part has needed it since.
    is_surplus: bool,
    /// Whether it was a dead job's, and its pages have yet to be mapped.
    is_cold: bool,
}

/// It spans the largest segment, so that its file can grow and shrink beneath it. It holds a lock
/// on that file, which keeps any other checkpointer from taking it over.
struct Mapping {
    map: ManuallyDrop<MmapRaw>,
    process: u32,
}

type Locker = fn(&File) -> Result<(), TryLockError>;

/// Bytes of a mapped file. Whoever can write them is their only user.
pub(crate) struct Pages {
    mapping: Arc<Mapping>,
    range: Range<usize>,
}

impl Recycler {
    /// For the checkpointer whose folder in `disk` is `own`.
    pub(super) fn new(disk: PathBuf, own: &str) -> Self {
        let spares = disk.join(own).join("spare");
        Self { spares, disk, files: Mutex::default(), warming: RwLock::default() }
    }

    /// Room for a segment of `len` bytes, holding whatever its last user left. Putting all of it
    /// into the tier copies nothing. It fails as `Refused` if the disk or the cgroup is full.
    pub(crate) fn take(&self, len: usize) -> Result<Pages> {
        let is_idle = |file: &Mapped| Arc::strong_count(&file.mapping) == 1;
        let mut files = self.files.lock();
        let _after_warming = (!files.spare.iter().any(is_idle))
            .then(|| MutexGuard::unlocked(&mut files, || self.warming.read()));
        let idle = files.spare.iter_mut().rev().filter(|it| is_idle(it));
        let Some(file) = idle.min_by_key(|it| it.len.abs_diff(len)) else {
            drop(files);
            return self.make(len);
        };
        file.is_surplus = false;
        let pages = Pages { mapping: Arc::clone(&file.mapping), range: 0..len };
        let (path, old_len) = (file.path.clone(), std::mem::replace(&mut file.len, len));
        let is_cold = std::mem::take(&mut file.is_cold);
        drop(files);
        if is_cold {
            pages.mapping.populate(0..len.min(old_len));
        }
        if old_len == len { Ok(pages) } else { self.resize(&path, pages, old_len) }
    }

    /// Announces a call of [`warm`](Self::warm) for at most so many `bytes`.
    pub(crate) fn want(&self, bytes: u64) {
        let mut files = self.files.lock();
        (files.wanted, files.is_first) = (bytes, true);
    }

    /// Whether a copy would now have to wait for its pages.
    pub(crate) fn is_warming(&self) -> bool {
        let files = self.files.lock();
        let ready: u64 = files.all().filter(|it| !it.is_cold).map(|it| it.len as u64).sum();
        files.wanted > ready + NEGLIGIBLE
    }

    /// Gets files of so many `bytes` in all ready, and gives back those beyond what was wanted.
    pub(crate) fn warm(&self, bytes: u64) {
        loop {
            let _warming = self.warming.write();
            let mut files = self.files.lock();
            let (held, wanted) = (files.bytes(), files.wanted);
            if let Some(at) = files.spare.iter().position(|file| file.is_cold) {
                if held >= wanted + files.spare[at].len as u64 {
                    let surplus = files.spare.remove(at);
                    drop(files);
                    drop(fs::remove_file(&surplus.path));
                    continue;
                }
                let file = &mut files.spare[at];
                file.is_cold = false;
                let (mapping, len) = (Arc::clone(&file.mapping), file.len);
                drop(files);
                mapping.populate(0..len);
                continue;
            }
            drop(files);
            let missing = bytes.min(wanted).saturating_sub(held) as usize;
            if missing == 0 || self.make(missing.min(USUAL_SEGMENT)).is_err() {
                self.files.lock().wanted = 0;
                return;
            }
        }
    }

    /// Makes a file of tiles that was about to be deleted a spare one, unless it is still mapped.
    pub(super) fn adopt(&self, path: &str) -> io::Result<()> {
        let old = self.disk.join(path);
        let Pages { mapping, range: Range { end: len, .. } } = Pages::left(&old, File::try_lock)?;
        let mut files = self.files.lock();
        let path = self.next_path(&mut files);
        fs::rename(old, &path)?;
        files.spare.push(Mapped { path, mapping, len, is_surplus: false, is_cold: true });
        Ok(())
    }

    fn next_path(&self, files: &mut Files) -> PathBuf {
        files.made += 1;
        drop(fs::create_dir(&self.spares));
        self.spares.join(files.made.to_string())
    }

    fn make(&self, len: usize) -> Result<Pages> {
        let mut files = self.files.lock();
        let path = self.next_path(&mut files);
        let file = File::options().read(true).write(true).create_new(true).open(&path);
        let mapping = file.and_then(|file| Mapping::of(&file, File::try_lock));
        let mapping = Arc::new(mapping.map_err(|error| Error::io("map", path.display(), &error))?);
        let pages = Pages { mapping: Arc::clone(&mapping), range: 0..len };
        let (is_surplus, is_cold) = (false, false);
        files.spare.push(Mapped { path: path.clone(), mapping, len, is_surplus, is_cold });
        drop(files);
        self.resize(&path, pages, 0)
    }

    /// Gives a file all the pages that it needs, since a full disk would otherwise mean a SIGBUS.
    fn resize(&self, path: &Path, pages: Pages, old_len: usize) -> Result<Pages> {
        let len = pages.range.end;
        let resize = || {
            let file = File::options().write(true).open(path)?;
            if len <= old_len {
                return file.set_len(len as u64);
            }
            let disk = fstatvfs(&file)?;
            let [free, all] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks * disk.f_frsize);
            let needed = (len - old_len) as u64 + reserved_bytes(all, MOST_RESERVED);
            if len > SEGMENT_BYTES || all > 0 && free < needed {
                return Err(io::ErrorKind::StorageFull.into());
            }
            fallocate(&file, FallocateFlags::empty(), 0, len as u64)?;
            pages.mapping.populate(old_len..len);
            Ok(())
        };
        let fits = if len > old_len { check_memory((len - old_len) as u64) } else { Ok(()) };
        let failed = |error| Error::io("write", path.display(), &error);
        let Err(error) = fits.and_then(|()| resize().map_err(failed)) else { return Ok(pages) };
        self.delete_spares(|file| file.path == path);
        Err(error.with_kind(ErrorKind::Refused))
    }

    /// Makes `blocks` a segment of a part if they are all of one spare file, and says if they were.
    pub(super) fn place(&self, part: &PartId, segment: Segment, blocks: &[Bytes]) -> Result<bool> {
        let spans = Vec::from_iter(blocks.iter().map(|block| block.as_ptr_range()));
        let is_one_span = spans.is_sorted_by(|first, next| first.end == next.start);
        let len: usize = blocks.iter().map(Bytes::len).sum();
        let is_theirs = |file: &Mapped| {
            spans.first().is_some_and(|span| span.start == file.mapping.map.as_ptr())
                && file.len == len
        };
        let mut files = self.files.lock();
        let Some(at) = files.spare.iter().position(is_theirs).filter(|_| is_one_span) else {
            return Ok(false);
        };
        let (file, path) = (files.spare.remove(at), self.path_of(part, segment));
        drop(fs::create_dir(self.disk.join(&part.0)));
        fs::rename(&file.path, &path).map_err(|e| Error::io("write", path.display(), &e))?;
        files.placed.insert((part.clone(), segment), file);
        Ok(true)
    }

    /// What a segment has of `range`, with no copy, if this checkpointer has placed it.
    pub(super) fn read(
        &self,
        part: &PartId,
        segment: Segment,
        range: &Range<u64>,
    ) -> Option<Bytes> {
        let files = self.files.lock();
        let file = files.placed.get(&(part.clone(), segment))?;
        // A mapping would give a SIGBUS for a file that something else has cut short.
        fs::metadata(self.path_of(part, segment)).ok().filter(|it| it.len() == file.len as u64)?;
        Some(Pages { mapping: Arc::clone(&file.mapping), range: 0..file.len }.share(range))
    }

    /// Deletes a part and keeps its files of tiles, and says whether nothing is left of it.
    pub(super) fn release(&self, part: &PartId) -> bool {
        let mut files = self.files.lock();
        let Files { spare, placed, .. } = &mut *files;
        if !placed.keys().any(|(of, _)| of == part) {
            return false;
        }
        for segment in [Segment::Record, Segment::Committed] {
            drop(fs::remove_file(self.path_of(part, segment)));
        }
        for ((_, segment), file) in placed.extract_if(.., |(of, _), _| of == part) {
            if fs::rename(self.path_of(part, segment), &file.path).is_ok() {
                spare.push(Mapped { is_surplus: false, ..file });
            }
        }
        fs::remove_dir(self.disk.join(&part.0)).is_ok()
    }

    /// The bytes of the disk that the next part need not ask for.
    pub(super) fn spare_bytes(&self) -> u64 {
        self.files.lock().spare.iter().map(|file| file.len as u64).sum()
    }

    /// At the start of a save, gives back the files that the save before it had no use for.
    pub(crate) fn trim(&self) {
        let mut files = self.files.lock();
        if std::mem::take(&mut files.is_first) {
            return;
        }
        let surplus = Vec::from_iter(files.spare.extract_if(.., |file| file.is_surplus));
        files.spare.iter_mut().for_each(|it| it.is_surplus = Arc::strong_count(&it.mapping) == 1);
        if !surplus.is_empty() {
            // Freeing pages is as slow as copying into them.
            cpu_pool().spawn(move || surplus.iter().for_each(|it| drop(fs::remove_file(&it.path))));
        }
    }

    /// Deletes the spare files, and leaves those of parts as they are.
    pub(crate) fn clear(&self) {
        self.files.lock().wanted = 0;
        self.delete_spares(|_| true);
        self.files.lock().placed.clear();
        drop(fs::remove_dir(&self.spares));
    }

    fn delete_spares(&self, is_due: impl Fn(&Mapped) -> bool) {
        let due = Vec::from_iter(self.files.lock().spare.extract_if(.., |file| is_due(file)));
        due.iter().for_each(|file| drop(fs::remove_file(&file.path)));
    }

    fn path_of(&self, part: &PartId, segment: Segment) -> PathBuf {
        self.disk.join(format!("{}/{segment}", part.0))
    }
}

impl Mapping {
    fn of(file: &File, lock: Locker) -> io::Result<Self> {
        lock(file)?;
        let map = MmapOptions::new().len(SEGMENT_BYTES).map_raw(file)?;
        // A DataLoader's worker would keep the memory of deleted files in use.
        #[cfg(target_os = "linux")]
        map.advise(memmap2::Advice::DontFork)?;
        Ok(Self { map: ManuallyDrop::new(map), process: process_id() })
    }

    /// This is only faster than one fault for each page, and older kernels lack it.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    fn populate(&self, range: Range<usize>) {
        #[cfg(target_os = "linux")]
        for start in range.clone().step_by(MAPPED_AT_ONCE) {
            let len = MAPPED_AT_ONCE.min(range.end - start);
            drop(self.map.advise_range(memmap2::Advice::PopulateWrite, start, len));
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A forked child may have something else at this address.
        if self.process == process_id() {
            // SAFETY: nothing uses the field after this.
            unsafe { ManuallyDrop::drop(&mut self.map) };
        }
    }
}

/// What a file of tiles on a memory disk has of `range`, with no copy, if its job is dead.
pub(super) fn read_left(path: &Path, range: &Range<u64>) -> Option<Bytes> {
    Pages::left(path, File::try_lock_shared).ok().map(|pages| pages.share(range))
}

impl Pages {
    /// All of a file that another checkpointer has left, and no longer maps.
    fn left(path: &Path, lock: Locker) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let (mapping, found) = (Arc::new(Mapping::of(&file, lock)?), file.metadata()?);
        let len = found.len() as usize;
        // A hole could mean a SIGBUS, and another name for the file is somebody's copy of it.
        if len > SEGMENT_BYTES || found.blocks() * 512 < found.len() || found.nlink() != 1 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self { mapping, range: 0..len })
    }

    /// What the pages of a whole file have of `range`.
    fn share(self, range: &Range<u64>) -> Bytes {
        let end = self.range.end.min(range.end as usize);
        Bytes::from_owner(Self { range: end.min(range.start as usize)..end, ..self })
    }

    /// Takes the first `len` bytes away, or all if there are fewer.
    pub fn split_to(&mut self, len: usize) -> Self {
        let range = self.range.start..self.range.end.min(self.range.start + len);
        self.range.start = range.end;
        Self { mapping: Arc::clone(&self.mapping), range }
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let start = self.mapping.map.as_ptr().wrapping_add(self.range.start);
        // SAFETY: the range lies in the file, which is resized or lent for writing only while
        // nothing else holds its mapping.
        unsafe { std::slice::from_raw_parts(start, self.range.len()) }
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = self.mapping.map.as_mut_ptr().wrapping_add(self.range.start);
        // SAFETY: as above. Only `take` and `split_to` hand out pages, and their ranges are disjoint.
        unsafe { std::slice::from_raw_parts_mut(start, self.range.len()) }
    }
}

impl AsRef<[u8]> for Pages {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
