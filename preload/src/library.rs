//! The part of `pinned.h` that a takeover uses. The library is loaded at the first one, so a process that never uses
//! CUDA never has it. A program that has loaded it already shares its copy, and so its budget.

use crate::driver::Stream;
use crate::loader::{self, Module, functions};
use crate::reason::{Attempt, Reason};
use crate::settings;
use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Mutex, Once, OnceLock};

const SONAME: &CStr = c"libpinned.so.0";

const READ_ONLY: u32 = 8;
const INHERIT: u32 = 512;
const NO_KERNEL: u32 = 2048;
const CURRENT_CONTEXT: u32 = 65536;
const ERR_OUT_OF_MEMORY: i32 = 2;

/// `pinned_copier_config_t`.
#[repr(C)]
#[derive(Default)]
struct CopierConfig {
    struct_size: usize,
    staging_bytes: usize,
    threads: u32,
    flags: u32,
    gpu_kind: u32,
    gpu: i32,
}

/// `pinned_copier_stats_t`.
#[repr(C)]
#[derive(Default)]
struct CopierStats {
    struct_size: usize,
    staging: [u64; 4],
    direct_bytes: u64,
    batched_bytes: u64,
    rest: [u64; 7],
}

/// `pinned_copy_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Entry {
    pub to: usize,
    pub from: usize,
    pub len: usize,
}

/// The arguments of `pinned_copy_2d`. `first` is the first row.
#[derive(Clone, Copy)]
pub struct Rows {
    pub first: Entry,
    pub to_pitch: usize,
    pub from_pitch: usize,
    pub height: usize,
}

functions! {
    struct Functions {
        pinned_last_error() -> *const c_char;
        pinned_alloc(size: usize, flags: u32, out: &mut usize) -> i32;
        pinned_free(block: usize) -> i32;
        pinned_memset(start: usize, value: i32, size: usize) -> i32;
        pinned_register(start: usize, size: usize, flags: u32) -> i32;
        pinned_unregister(start: usize) -> i32;
        pinned_copier_create(config: &CopierConfig, out: &mut usize) -> i32;
        pinned_copier_destroy(copier: usize) -> i32;
        pinned_copier_stats(copier: usize, out: &mut CopierStats) -> i32;
        pinned_copy_2d(
            copier: usize, to: usize, to_pitch: usize, from: usize, from_pitch: usize, width: usize, height: usize,
            stream: Stream
        ) -> i32;
        pinned_copy_batch(copier: usize, entries: *const Entry, count: usize, stream: Stream) -> i32;
    }
}

pub struct Library(Functions);

static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
static LAST_ERROR: Mutex<Option<String>> = Mutex::new(None);

pub fn get() -> Attempt<&'static Library> {
    let load = || {
        // SAFETY: pinned.h declares these functions so, and every release keeps them.
        let functions = open().and_then(|module| unsafe { Functions::resolve(module) });
        functions.map(Library).inspect_err(|cause| settings::warn(&format!("nothing is taken over: {cause}")))
    };
    loader::load_once(&LIBRARY, load).as_ref().map_err(|_| Reason::Library)
}

/// Opens the program's own copy, or else the one beside this library's file. A run path would not do: the loader
/// ignores it if another preloaded library wraps `dlopen`.
fn open() -> Result<Module, String> {
    Module::open(SONAME, libc::RTLD_NOLOAD).or_else(|_| {
        let ours = loader::file_at(SONAME.as_ptr() as usize).ok_or("/proc/self/maps cannot be read")?;
        let path = ours.with_file_name(OsStr::from_bytes(SONAME.to_bytes()));
        Module::open(&CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?, 0)
    })
}

/// Returns whether a file of this name is the library: by its SONAME, or by the link without a version.
pub fn is_file_name(name: &[u8]) -> bool {
    name.starts_with(b"libpinned.so")
}

/// Returns the message of the library's latest failure in a takeover.
pub fn last_error() -> Option<String> {
    LAST_ERROR.try_lock().ok()?.clone()
}

impl Library {
    fn check(&self, status: i32) -> Attempt {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a C string that is valid until this thread's next failure.
        let message = unsafe { CStr::from_ptr((self.0.pinned_last_error)()) }.to_string_lossy().into_owned();
        // An invalid variable fails every call, and without a summary nobody would know.
        if message.ends_with("or unset it") {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| settings::warn(&format!("nothing is taken over: {message}")));
        }
        if let Ok(mut last) = LAST_ERROR.lock() {
            *last = Some(message);
        }
        Err(if status == ERR_OUT_OF_MEMORY { Reason::Memory } else { Reason::Library })
    }

    /// Returns new, zeroed memory of the current context, which forked children share.
    pub fn allocate(&self, size: usize) -> Attempt<usize> {
        let mut block = 0;
        // SAFETY: it takes any size.
        self.check(unsafe { (self.0.pinned_alloc)(size, CURRENT_CONTEXT | INHERIT, &mut block) }).map(|()| block)
    }

    /// # Safety
    /// The bytes lie in a block from [`Self::allocate`], and nobody else uses them.
    pub unsafe fn zero(&self, start: usize, size: usize) -> Attempt {
        // SAFETY: passed on to the caller.
        self.check(unsafe { (self.0.pinned_memset)(start, 0, size) })
    }

    /// Waits for running kernels, if the block is still registered.
    ///
    /// # Safety
    /// The block is from [`Self::allocate`], and is not used again.
    pub unsafe fn free(&self, block: usize) -> Attempt {
        // SAFETY: passed on to the caller.
        self.check(unsafe { (self.0.pinned_free)(block) })
    }

    /// # Safety
    /// The range stays mapped while it is registered.
    pub unsafe fn register(&self, start: usize, size: usize, read_only: bool) -> Attempt {
        let flags = CURRENT_CONTEXT | if read_only { READ_ONLY } else { 0 };
        // SAFETY: passed on to the caller.
        self.check(unsafe { (self.0.pinned_register)(start, size, flags) })
    }

    /// Waits for running kernels, unless the registration's context has ended.
    pub fn unregister(&self, start: usize) -> Attempt {
        // SAFETY: it only looks the address up.
        self.check(unsafe { (self.0.pinned_unregister)(start) })
    }
}

/// A copier of one context. Dropping it waits for every GPU, unless that context has ended.
pub struct Copier {
    library: &'static Library,
    handle: usize,
}

impl Copier {
    /// Creates a copier in the current context. It has no kernel, since loading one waits for running kernels.
    pub fn new() -> Attempt<Self> {
        let (library, mut handle) = (get()?, 0);
        let (struct_size, flags) = (size_of::<CopierConfig>(), CURRENT_CONTEXT | NO_KERNEL);
        let config = CopierConfig { struct_size, flags, ..CopierConfig::default() };
        // SAFETY: the struct states its size.
        library.check(unsafe { (library.0.pinned_copier_create)(&config, &mut handle) })?;
        Ok(Self { library, handle })
    }

    /// Returns the bytes so far that it has found to be pinned, and so has only queued.
    pub fn pinned_bytes(&self) -> Attempt<u64> {
        let mut stats = CopierStats { struct_size: size_of::<CopierStats>(), ..CopierStats::default() };
        // SAFETY: the copier is live, and the struct states its size.
        self.library.check(unsafe { (self.library.0.pinned_copier_stats)(self.handle, &mut stats) })?;
        Ok(stats.direct_bytes + stats.batched_bytes)
    }

    /// # Safety
    /// As for `pinned_copy_2d`.
    pub unsafe fn copy_rows(&self, rows: Rows, stream: Stream) -> Attempt {
        let Rows { first: Entry { to, from, len }, to_pitch, from_pitch, height } = rows;
        let copy = self.library.0.pinned_copy_2d;
        // SAFETY: passed on to the caller.
        self.library.check(unsafe { copy(self.handle, to, to_pitch, from, from_pitch, len, height, stream) })
    }

    /// # Safety
    /// As for `pinned_copy_batch`.
    pub unsafe fn copy_batch(&self, entries: &[Entry], stream: Stream) -> Attempt {
        let copy = self.library.0.pinned_copy_batch;
        // SAFETY: passed on to the caller.
        self.library.check(unsafe { copy(self.handle, entries.as_ptr(), entries.len(), stream) })
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        // SAFETY: the copier is live, and no other thread has it.
        unsafe { (self.library.0.pinned_copier_destroy)(self.handle) };
    }
}
