fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
    // As in the real driver, a preloaded library does not replace the functions that `cuGetProcAddress` returns.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
