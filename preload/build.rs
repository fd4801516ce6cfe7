//! Gives the preload library the link options that rustc does not set.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libpinned_preload.so");
    // Loading the system's libgcc_s.so.1 into every process would displace the newer one that a conda environment needs.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
}
