//! Large transfers that bypass the page cache.

use std::{
    fs::{File, OpenOptions},
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};

use super::{Engine, threads::blocking};
use crate::Buffer;

/// An operation owns its bytes, so abandoning it can never touch memory that is in other use.
pub(super) enum Transfer {
    Read(Buffer),
    Write(Bytes),
}

/// A file opened with `O_DIRECT`.
pub(super) struct Direct {
    file: Arc<File>,
    #[cfg(target_os = "linux")]
    ring: Option<&'static super::uring::Ring>,
}

impl Direct {
    /// `None` where the filesystem refuses `O_DIRECT`. This call may block.
    #[cfg(target_os = "linux")]
    pub(super) fn open(path: &Path, write: bool, engine: Engine) -> Option<Self> {
        use std::os::unix::fs::OpenOptionsExt;
        if engine == Engine::Buffered {
            return None;
        }
        let mut options = OpenOptions::new();
        let file =
            options.read(!write).write(write).custom_flags(libc::O_DIRECT).open(path).ok()?;
        // FUSE serves a ring's requests one at a time, while threads overlap.
        let ring = (engine == Engine::Auto && !is_fuse(&file)).then(super::uring::Ring::get);
        Some(Self { file: Arc::new(file), ring: ring.flatten() })
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn open(_: &Path, _: bool, _: Engine) -> Option<Self> {
        None
    }

    /// Starts one transfer, which may come back short.
    pub(super) fn start(
        &self,
        offset: u64,
        mut transfer: Transfer,
    ) -> BoxFuture<'static, io::Result<(Transfer, usize)>> {
        let file = Arc::clone(&self.file);
        #[cfg(target_os = "linux")]
        if let Some(ring) = self.ring {
            return ring.submit(file, offset, transfer).boxed();
        }
        blocking(move || {
            let moved = match &mut transfer {
                Transfer::Read(buffer) => file.read_at(buffer, offset),
                Transfer::Write(data) => file.write_at(data, offset),
            };
            Ok((transfer, moved?))
        })
        .boxed()
    }

    /// Reserves the file's blocks: writes that extend a file run one at a time. Only a hint.
    pub(super) fn reserve(&self, size: u64) {
        #[cfg(target_os = "linux")]
        if let Ok(size) = size.try_into() {
            use std::os::fd::AsRawFd;
            // SAFETY: `fallocate` takes no pointers, and the descriptor is open.
            unsafe { libc::fallocate(self.file.as_raw_fd(), 0, 0, size) };
        }
    }
}

/// Whether a filesystem that opened the file directly has refused the transfer itself.
pub(super) fn refused(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP | libc::EINTR))
}

#[cfg(target_os = "linux")]
fn is_fuse(file: &File) -> bool {
    use std::os::fd::AsRawFd;
    // SAFETY: all zeros is a valid `statfs`, and the call writes only into it.
    unsafe {
        let mut info: libc::statfs = std::mem::zeroed();
        libc::fstatfs(file.as_raw_fd(), &raw mut info) == 0 && info.f_type == 0x6573_5546
    }
}
