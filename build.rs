//! Gives the shared library the link options that rustc does not set.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Every release serves the programs of all earlier ones, so the SONAME never changes. It is no
    // `rustc-cdylib-link-arg`, which cargo would also give to the shared libraries of crates that depend on this one.
    println!("cargo::rustc-link-arg=-Wl,-soname,libpinned.so.0");
    // Threads run our destructors when they end, which may be after a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // For the test that compiles C against the header.
    println!("cargo::rustc-env=PINNED_BUILD_TARGET={}", std::env::var("TARGET").expect("cargo sets TARGET"));
}
