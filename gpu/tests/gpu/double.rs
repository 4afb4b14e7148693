//! Building and loading the double, and giving each test a device of its own.

use std::{
    ffi::{CString, c_char},
    path::Path,
    process::Command,
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use libloading::Library;
use shardmill_gpu::{Device, Stream};

fn library() -> &'static Library {
    static LOADED: OnceLock<[Library; 2]> = OnceLock::new();
    let load = || {
        let build = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/cuda/build");
        let built = Command::new(build).output().unwrap();
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
        let folder = Path::new(std::str::from_utf8(&built.stdout).unwrap().trim_end());
        // Every test waits here before it does anything else.
        unsafe { std::env::set_var("SHARDMILL_GPU_PATH", "direct") };
        ["libcuda.so", "libcufile.so.0"]
            .map(|file| unsafe { Library::new(folder.join(file)).unwrap() })
    };
    &LOADED.get_or_init(load)[0]
}

fn function<F: Copy>(name: &str) -> F {
    *unsafe { library().get::<F>(name) }.unwrap()
}

/// A device that no other test uses. Its drop checks that no rule of the driver was broken.
pub struct Gpu(pub u32);

impl Gpu {
    /// One whose files go through the host.
    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        library();
        Self(NEXT.fetch_add(1, Relaxed))
    }

    /// One that has GPUDirect Storage.
    pub fn direct() -> Self {
        let gpu = Self::new();
        gpu.set("direct", 1);
        gpu
    }

    pub fn device(&self) -> Device {
        Device::get(self.0).unwrap()
    }

    /// Where PyTorch computes, unless it is told otherwise.
    pub fn default_stream(&self) -> Stream {
        unsafe { Stream::borrowed(self.device(), 0) }
    }

    pub fn set(&self, name: &str, value: i64) {
        let name = CString::new(name).unwrap();
        function::<extern "C" fn(u32, *const c_char, i64)>("double_set")(
            self.0,
            name.as_ptr(),
            value,
        );
    }

    pub fn get(&self, name: &str) -> i64 {
        let name = CString::new(name).unwrap();
        function::<extern "C" fn(u32, *const c_char) -> i64>("double_get")(self.0, name.as_ptr())
    }

    /// Makes a function fail from its `nth` call from now on.
    pub fn fail(&self, function: &str, nth: i64) {
        self.set(&format!("fail {function}"), self.get(&format!("calls {function}")) + nth);
    }

    /// Queues a write, as a user's kernel would make it.
    pub fn write(&self, stream: &Stream, address: u64, data: &[u8]) {
        let write = function::<extern "C" fn(u32, usize, u64, *const u8, usize)>("double_write");
        write(self.0, stream.handle(), address, data.as_ptr(), data.len());
    }

    /// What is there now, whatever is queued.
    pub fn peek(&self, address: u64, len: usize) -> Vec<u8> {
        let mut data = vec![0; len];
        function::<extern "C" fn(u32, *mut u8, u64, usize)>("double_peek")(
            self.0,
            data.as_mut_ptr(),
            address,
            len,
        );
        data
    }

    /// Runs all that is queued on a stream, whichever waits are being dropped.
    pub fn finish(&self, stream: &Stream) {
        function::<extern "C" fn(u32, usize)>("double_finish")(self.0, stream.handle());
    }

    /// Waits until all but `kept` bytes of a kind have been dropped, and frees them.
    pub fn until_freed(&self, name: &str, kept: i64) {
        self.until(name, |bytes| {
            self.device().free_idle_memory();
            bytes == kept
        });
    }

    /// The calls so far that have allocated, pinned or freed memory.
    pub fn memory_calls(&self) -> i64 {
        let calls =
            ["cuMemAlloc_v2", "cuMemFree_v2", "cuMemHostRegister_v2", "cuMemHostUnregister"];
        calls.iter().map(|name| self.get(&format!("calls {name}"))).sum()
    }

    /// Waits until a count has a value.
    pub fn until(&self, name: &str, reached: impl Fn(i64) -> bool) {
        for _ in 0..12_000 {
            if reached(self.get(name)) {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        unreachable!("{name} stays at {}", self.get(name));
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.get("faults"), 0);
            assert!(function::<extern "C" fn() -> bool>("double_thread_is_clean")());
        }
    }
}

#[test]
fn a_device_that_cannot_be_used_says_why() {
    let gpu = Gpu::new();
    let missing = Device::get(999).unwrap_err().to_string();
    assert!(
        missing.contains("cuda:999") && missing.contains("CUDA_ERROR_INVALID_DEVICE"),
        "{missing}"
    );
    gpu.fail("cuModuleLoadData", 1);
    assert!(Device::get(gpu.0).unwrap_err().to_string().contains("cuModuleLoadData failed"));
    gpu.set("fail cuModuleLoadData", 0);
    assert_eq!(gpu.device().name(), format!("Double {}", gpu.0));
}
