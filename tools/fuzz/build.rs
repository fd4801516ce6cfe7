//! Copies the library's readers of `/proc` and `/sys` without their opening comments, which `include!` cannot take.

use std::path::Path;
use std::{env, fs};

fn main() {
    for name in ["cgroup.rs", "headroom.rs", "huge.rs", "inspect.rs", "maps.rs", "numa.rs", "procfs.rs"] {
        let source = Path::new("../../src/os").join(name);
        println!("cargo::rerun-if-changed={}", source.display());
        let text = fs::read_to_string(source).expect("the library has this file").replace("//!", "//");
        fs::write(Path::new(&env::var("OUT_DIR").expect("cargo sets it")).join(name), text).expect("it is writable");
    }
}
