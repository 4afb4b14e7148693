//! A store's folder, and the syncs that make a name in it durable.

use std::{
    fs::{self, File},
    io,
    ops::Deref,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

pub(super) struct Root {
    path: PathBuf,
    /// Whether the folders above it have been synced.
    anchored: AtomicBool,
}

impl Root {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, anchored: false.into() }
    }

    pub(super) fn create_folders(&self, folder: &Path) -> io::Result<()> {
        self.anchored.fetch_and(self.path.exists(), SeqCst);
        fs::create_dir_all(folder)
    }

    /// Syncs every folder from the file's to the store's, and once those above. Another process
    /// may have made any of them, and died before it could sync it.
    pub(super) fn sync_folders(&self, file: &Path) -> io::Result<()> {
        let mut inside = file.ancestors().skip(1).take_while(|folder| folder.starts_with(&**self));
        inside.try_for_each(sync_folder)?;
        if self.anchored.load(SeqCst) {
            return Ok(());
        }
        let device = fs::metadata(&self.path)?.dev();
        for folder in self.path.ancestors().skip(1) {
            if fs::metadata(folder)?.dev() != device {
                break;
            }
            match sync_folder(folder) {
                // Then it is nobody's new folder.
                Err(e)
                    if matches!(
                        e.raw_os_error(),
                        Some(libc::EACCES | libc::EPERM | libc::EROFS)
                    ) =>
                {
                    break;
                }
                result => result?,
            }
        }
        self.anchored.store(true, SeqCst);
        Ok(())
    }
}

impl Deref for Root {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        // Some network filesystems have nothing to sync in a folder, and say so.
        Err(e) if matches!(e.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP)) => Ok(()),
        result => result,
    }
}
