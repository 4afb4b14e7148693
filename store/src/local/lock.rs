//! What processes that share a local disk need to know: who is alive, and how much room is left.

use std::{
    ffi::CString,
    fs::{self, File, TryLockError},
    io,
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    path::Path,
};

use super::{Local, unless_missing};
use crate::Result;

/// A lock on a file. The system lets go of it when this is dropped or its process dies.
pub struct Lock {
    _file: File,
}

impl Local {
    /// Makes an empty file under a name that no other process uses, and locks it.
    #[doc(hidden)]
    pub async fn lock(&self, path: &str) -> Result<Lock> {
        self.call("lock", path, |full| {
            full.parent().map_or(Ok(()), fs::create_dir_all)?;
            let file = File::create(full)?;
            file.lock().map(|()| Lock { _file: file })
        })
        .await
    }

    /// Whether anyone holds the [`Lock`] on a file.
    #[doc(hidden)]
    pub async fn is_locked(&self, path: &str) -> Result<bool> {
        self.call("lock", path, |full| {
            // A shared lock, so that two who ask at once do not take each other for the holder.
            match unless_missing(File::open(full))?.map(|file| file.try_lock_shared()) {
                Some(Err(TryLockError::WouldBlock)) => Ok(true),
                Some(Err(TryLockError::Error(error))) => Err(error),
                _ => Ok(false),
            }
        })
        .await
    }

    /// The free bytes and all bytes of the filesystem that holds a file.
    #[doc(hidden)]
    pub async fn room(&self, path: &str) -> Result<(u64, u64)> {
        self.call("measure the disk of", path, |full| room(&full)).await
    }
}

#[allow(clippy::useless_conversion, reason = "the fields' types differ between systems")]
fn room(path: &Path) -> io::Result<(u64, u64)> {
    let (path, mut info) = (CString::new(path.as_os_str().as_bytes())?, MaybeUninit::uninit());
    // SAFETY: the path ends in a zero, and `info` is read only once the call has filled it.
    let info = unsafe {
        if libc::statvfs(path.as_ptr(), info.as_mut_ptr()) != 0 {
            return Err(io::Error::last_os_error());
        }
        info.assume_init()
    };
    let bytes = |blocks| u64::from(blocks).saturating_mul(u64::from(info.f_frsize));
    Ok((bytes(info.f_bavail), bytes(info.f_blocks)))
}
