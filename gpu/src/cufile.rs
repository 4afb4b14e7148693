//! NVIDIA's cuFile, with its compatibility mode off.
//!
//! In that mode it quietly reads through the host, which is slower than our pinned path. cudarc
//! does not look for the library under the name that NVIDIA's wheels ship, so it is loaded here.

use std::{
    ffi::{c_int, c_void},
    fs::File,
    io,
    os::fd::AsRawFd,
    sync::OnceLock,
};

use libloading::Library;
use shardmill_store::{Error, ErrorKind, Result};

use crate::{Device, driver::leave_before_exit};

/// Of `CUFileBoolConfigParameter_t`.
const ALLOW_COMPAT: c_int = 1;
const FORCE_COMPAT: c_int = 2;
/// In `dcontrolflags`.
const ALLOW_COMPAT_FLAG: u32 = 1 << 1;
const OPAQUE_FD: c_int = 1;
#[cfg(target_os = "linux")]
const O_DIRECT: c_int = libc::O_DIRECT;
#[cfg(not(target_os = "linux"))]
const O_DIRECT: c_int = 0;

/// `CUfileError_t`, as integers, since newer libraries have codes that no enum here would.
#[repr(C)]
struct Status {
    code: c_int,
    cuda: c_int,
}

/// `CUfileDescr_t`.
#[repr(C)]
struct Description {
    kind: c_int,
    handle: Descriptor,
    operations: usize,
}

#[repr(C)]
union Descriptor {
    fd: c_int,
    _pointer: usize,
}

/// `CUfileDrvProps_t`, with room for the fields that follow, and for more.
#[derive(Default)]
#[repr(C)]
struct Properties {
    _version: [u32; 2],
    _sizes: [usize; 2],
    _status_flags: u32,
    control_flags: u32,
    _rest: [u64; 32],
}

pub(crate) struct CuFile {
    properties: unsafe extern "C" fn(*mut Properties) -> Status,
    /// Since CUDA 12.9.
    get_bool: Option<unsafe extern "C" fn(c_int, *mut bool) -> Status>,
    register_file: unsafe extern "C" fn(*mut usize, *mut Description) -> Status,
    deregister_file: unsafe extern "C" fn(usize),
    register_buffer: unsafe extern "C" fn(*const c_void, usize, c_int) -> Status,
    deregister_buffer: unsafe extern "C" fn(*const c_void) -> Status,
    read: unsafe extern "C" fn(usize, *mut c_void, usize, i64, i64) -> isize,
}

fn refused(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Refused, message)
}

fn checked(function: &str, Status { code, cuda }: Status) -> Result<()> {
    let what = match code {
        0 => return Ok(()),
        5001 => "the nvidia-fs driver is not loaded",
        5007 => "this platform has no GPUDirect Storage",
        5008 | 5034 => "this filesystem has no GPUDirect Storage",
        5009 => "this GPU has no GPUDirect Storage",
        5011 => &format!("CUDA error {cuda}"),
        _ => "see cufile.log",
    };
    Err(refused(format!("{function} failed with {code}: {what}")))
}

impl CuFile {
    /// The library, if it cannot fall back to reading through the host.
    pub fn get(device: Device) -> Result<&'static Self> {
        static OPENED: OnceLock<Result<CuFile>> = OnceLock::new();
        let _current = device.enter()?;
        let library = OPENED.get_or_init(Self::open).as_ref().map_err(Error::clone)?;
        let mut properties = Properties::default();
        let mut forced = std::env::var("CUFILE_FORCE_COMPAT_MODE")
            .is_ok_and(|value| value.eq_ignore_ascii_case("true"));
        // SAFETY: each call only writes what it is given.
        unsafe {
            checked("cuFileDriverGetProperties", (library.properties)(&mut properties))?;
            if let Some(get) = library.get_bool.filter(|_| !forced) {
                checked("cuFileGetParameterBool", get(FORCE_COMPAT, &mut forced))?;
            }
        }
        if forced || properties.control_flags & ALLOW_COMPAT_FLAG != 0 {
            return Err(refused(
                "cuFile is in compatibility mode, where it may read through the host; set \
                 allow_compat_mode and force_compat_mode to false in cufile.json",
            ));
        }
        Ok(library)
    }

    fn open() -> Result<Self> {
        // SAFETY: the signatures are those of cufile.h, and the library is never unloaded.
        unsafe {
            let library = Library::new("libcufile.so.0");
            let library = library.map_err(|_| refused("libcufile.so.0 is not installed"))?;
            let library: &Library = Box::leak(Box::new(library));
            let cufile = Self {
                properties: find(library, "cuFileDriverGetProperties")?,
                get_bool: find(library, "cuFileGetParameterBool").ok(),
                register_file: find(library, "cuFileHandleRegister")?,
                deregister_file: find(library, "cuFileHandleDeregister")?,
                register_buffer: find(library, "cuFileBufRegister")?,
                deregister_buffer: find(library, "cuFileBufDeregister")?,
                read: find(library, "cuFileRead")?,
            };
            let open: unsafe extern "C" fn() -> Status = find(library, "cuFileDriverOpen")?;
            let set: Option<unsafe extern "C" fn(c_int, bool) -> Status> =
                find(library, "cuFileSetParameterBool").ok();
            // This is refused if another user has opened cuFile. `get` then sees their settings.
            let set = set.filter(|set| set(ALLOW_COMPAT, false).code == 0);
            let opened = checked("cuFileDriverOpen", open());
            if let (Err(error), Some(set)) = (&opened, set) {
                // Others in this process may still want that mode, which is the default.
                let restored = checked("cuFileSetParameterBool", set(ALLOW_COMPAT, true));
                restored.map_err(|second| second.context(error))?;
            }
            leave_before_exit();
            opened.map(|()| cufile)
        }
    }

    /// # Safety
    ///
    /// The memory is the current device's, and is deregistered before it is freed.
    pub unsafe fn register(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: by the contract.
        checked("cuFileBufRegister", unsafe { (self.register_buffer)(address as _, len, 0) })
    }

    /// # Safety
    ///
    /// The address was registered, and no read into its memory is under way.
    pub unsafe fn deregister(&self, address: u64) -> Result<()> {
        // SAFETY: by the contract.
        checked("cuFileBufDeregister", unsafe { (self.deregister_buffer)(address as _) })
    }
}

/// # Safety
///
/// `F` is the function's type.
unsafe fn find<F: Copy>(library: &'static Library, name: &str) -> Result<F> {
    // SAFETY: by the contract.
    let symbol = unsafe { library.get::<F>(name) };
    symbol.map(|function| *function).map_err(|_| refused(format!("libcufile.so.0 lacks {name}")))
}

/// A file that cuFile has agreed to read directly.
pub(crate) struct DirectFile {
    cufile: &'static CuFile,
    device: Device,
    handle: usize,
    _file: File,
}

impl DirectFile {
    pub fn open(cufile: &'static CuFile, device: Device, path: &str) -> Result<Self> {
        use std::os::unix::fs::OpenOptionsExt;
        let file = File::options().read(true).custom_flags(O_DIRECT).open(path);
        let file = file.map_err(|error| Error::io("open with O_DIRECT", path, &error))?;
        let mut description =
            Description { kind: OPAQUE_FD, handle: Descriptor { _pointer: 0 }, operations: 0 };
        description.handle.fd = file.as_raw_fd();
        let (_current, mut handle) = (device.enter()?, 0);
        // SAFETY: the file stays open until the handle is deregistered.
        let status = unsafe { (cufile.register_file)(&mut handle, &mut description) };
        checked("cuFileHandleRegister", status)?;
        Ok(Self { cufile, device, handle, _file: file })
    }

    /// Reads up to `len` bytes from `offset` to `at` bytes after `base`, and says how many came.
    /// They are on the device when it returns, whatever any stream is doing.
    ///
    /// # Safety
    ///
    /// `base` is registered, and nothing else uses those bytes of it.
    pub unsafe fn read(&self, offset: u64, len: u64, base: u64, at: u64) -> Result<u64> {
        let _current = self.device.enter()?;
        // SAFETY: by the contract.
        let count = unsafe {
            (self.cufile.read)(self.handle, base as _, len as usize, offset as i64, at as i64)
        };
        if count == -1 {
            return Err(refused(format!("cuFileRead failed: {}", io::Error::last_os_error())));
        }
        checked("cuFileRead", Status { code: -count.min(0) as c_int, cuda: 0 })?;
        Ok(count as u64)
    }
}

impl Drop for DirectFile {
    fn drop(&mut self) {
        self.device.release(|| {
            // SAFETY: `open` registered it, the file is still open, and each read borrows `self`.
            unsafe { (self.cufile.deregister_file)(self.handle) };
            Ok(())
        });
    }
}
