//! Small reads, through the page cache.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::threads::Threads;
use crate::runtime::PerProcess;

/// A longer copy would hold up the runtime's thread, and outweighs a hand-over anyway.
const AT_ONCE_BYTES: u64 = 256 << 10;
const REMEMBERED_FILES: usize = 4096;

/// Whether files are on this machine's own disks. Opening any other may wait for a server.
fn nearby() -> &'static Mutex<HashMap<PathBuf, bool>> {
    static NEARBY: PerProcess<Mutex<HashMap<PathBuf, bool>>> = PerProcess::new();
    NEARBY.get(Mutex::default)
}

/// Reads up to `len` bytes, and may block for ever.
pub(super) fn read(threads: &Threads, path: PathBuf, start: u64, len: u64) -> io::Result<Bytes> {
    let file = File::open(&path)?;
    // On a network mount, asking for the size costs as much as a small read does.
    let is_small = len <= AT_ONCE_BYTES && start <= i64::MAX as u64 / 2;
    let len = if is_small { len } else { len.min(file.metadata()?.len().saturating_sub(start)) };
    let len = len as usize;
    let mut data = Vec::<u8>::new();
    data.try_reserve_exact(len)?;
    threads.in_strides(len, false, |part| {
        let room = data.spare_capacity_mut().as_mut_ptr();
        let offset = (start + part.start as u64) as libc::off_t;
        // SAFETY: `room` has space for all that is still unread, and the descriptor is open.
        // `Read` would first zero that space, and then fill it in growing pieces.
        let read = unsafe { libc::pread(file.as_raw_fd(), room.cast(), part.len(), offset) };
        let read = usize::try_from(read).map_err(|_| io::Error::last_os_error())?;
        // SAFETY: the call has written that many bytes.
        unsafe { data.set_len(part.start + read) };
        Ok(read)
    })?;
    // This question goes to the server too, so it is asked once for each file.
    if !nearby().lock().contains_key(&path) {
        let is_nearby = system::is_on_a_disk(&file);
        let mut nearby = nearby().lock();
        if nearby.len() == REMEMBERED_FILES {
            nearby.clear();
        }
        nearby.insert(path, is_nearby);
    }
    Ok(data.into())
}

/// The same read, if the kernel has all of it in memory. This never waits, so it needs no other
/// thread, which would cost more than the read itself.
pub(super) fn read_at_once(path: &Path, start: u64, len: u64) -> Option<Bytes> {
    if !(1..=AT_ONCE_BYTES).contains(&len) || nearby().lock().get(path) != Some(&true) {
        return None;
    }
    system::read_from_memory(path, start.try_into().ok()?, len as usize).map(Bytes::from)
}

#[cfg(target_os = "linux")]
mod system {
    use std::{
        ffi::CString,
        os::{
            fd::{FromRawFd, OwnedFd},
            unix::ffi::OsStrExt,
        },
    };

    use super::*;

    pub fn is_on_a_disk(file: &File) -> bool {
        const DISKS: [u32; 3] = [0xEF53, 0x5846_5342, 0x9123_683E]; // ext4, XFS, Btrfs
        // SAFETY: zeros are a valid `statfs`, and the descriptor is open.
        unsafe {
            let mut info: libc::statfs = std::mem::zeroed();
            libc::fstatfs(file.as_raw_fd(), &mut info) == 0 && DISKS.contains(&(info.f_type as u32))
        }
    }

    pub fn read_from_memory(path: &Path, start: libc::off_t, len: usize) -> Option<Vec<u8>> {
        let path = CString::new(path.as_os_str().as_bytes()).ok()?;
        let how = [(libc::O_RDONLY | libc::O_CLOEXEC) as u64, 0, libc::RESOLVE_CACHED];
        // SAFETY: `how` has the layout of an `open_how`, and both outlive the call.
        let opened = unsafe {
            libc::syscall(libc::SYS_openat2, libc::AT_FDCWD, path.as_ptr(), &how, size_of_val(&how))
        };
        // SAFETY: the descriptor is new, so nothing else owns it.
        let file = (opened >= 0).then(|| unsafe { OwnedFd::from_raw_fd(opened as i32) })?;
        let mut data = Vec::<u8>::with_capacity(len);
        let room = libc::iovec { iov_base: data.as_mut_ptr().cast(), iov_len: len };
        // SAFETY: `room` is the vector's capacity, whose length is set only once all is written.
        unsafe {
            let read = libc::preadv2(file.as_raw_fd(), &room, 1, start, libc::RWF_NOWAIT);
            (read == len as isize).then(|| data.set_len(len))?;
        }
        Some(data)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::*;

    pub fn is_on_a_disk(_: &File) -> bool {
        false
    }

    pub fn read_from_memory(_: &Path, _: libc::off_t, _: usize) -> Option<Vec<u8>> {
        None
    }
}
