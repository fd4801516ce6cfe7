//! `libpinned_preload.so`: takes over some CUDA driver calls of an unchanged program, and makes them through the C
//! functions of `libpinned.so.0`. `docs/unchanged-programs.md` describes it.
//!
//! A takeover either does all that the driver would have done, or returns a [`reason::Reason`]. The driver then gets
//! the call, with its original arguments, and so it alone reports errors.
//!
//! Each module uses only those below it:
//!
//! | Module | Its job |
//! |---|---|
//! | [`interpose`] | The exported driver calls, `dlsym` and `cuGetProcAddress` |
//! | [`memory`], [`copies`] | What is taken over |
//! | [`takeover`] | What every takeover does first and last |
//! | [`context`], [`spares`] | The program's CUDA contexts, and the copier of each; the pages of freed allocations |
//! | [`summary`] | Counting, and the report at exit |
//! | [`driver`], [`library`] | Our own calls to the driver and to `libpinned.so.0` |
//! | [`loader`], [`reason`], [`settings`] | Finding symbols; why a call is left to the driver; the variables |

mod context;
mod copies;
mod driver;
mod interpose;
mod library;
mod loader;
mod memory;
mod reason;
mod settings;
mod spares;
mod summary;
mod takeover;
