//! No file of `src/` imports from a higher layer, and no files import each other in a circle.

#[path = "layers/imports.rs"]
mod imports;

use imports::{Import, read_imports};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

/// From the bottom up. Each is a folder or a file of `src/`.
const LAYERS: [&str; 17] = [
    "base", "heap", "os", "driver", "region", "fence", "block", "cache", "pool", "process", "device", "copy", "dump",
    "api", "ffi", "internal", "lib",
];

fn layer_of(file: &str) -> usize {
    let name = file.split(['/', '.']).next().unwrap();
    LAYERS.iter().position(|&layer| layer == name).unwrap_or_else(|| panic!("{file} is in none of the layers"))
}

fn upward_imports(imports: &BTreeSet<Import>) -> Vec<String> {
    let mut found = Vec::new();
    for import in imports {
        if layer_of(&import.to) > layer_of(&import.from) {
            found.push(format!("{} imports {} from {}", import.from, import.name, import.to));
        }
    }
    found
}

/// For each file, the files that it imports from, with one of the imported names.
type Graph<'a> = BTreeMap<&'a str, BTreeMap<&'a str, &'a str>>;

/// Returns the files of a shortest circle through `start`, which comes first.
fn shortest_circle<'a>(graph: &Graph<'a>, start: &'a str) -> Option<Vec<&'a str>> {
    let mut seen = BTreeSet::new();
    let mut paths = VecDeque::from([vec![start]]);
    while let Some(path) = paths.pop_front() {
        let Some(edges) = graph.get(path[path.len() - 1]) else { continue };
        for &next in edges.keys() {
            if next == start {
                return Some(path);
            }
            if seen.insert(next) {
                paths.push_back([&path[..], &[next]].concat());
            }
        }
    }
    None
}

/// Describes enough circles to name every file that is in one.
fn circles(imports: &BTreeSet<Import>) -> Vec<String> {
    let mut graph = Graph::new();
    for import in imports {
        // A circle through several layers has an upward import, which is reported as that.
        if !import.is_module && layer_of(&import.from) == layer_of(&import.to) {
            graph.entry(&import.from).or_default().entry(&import.to).or_insert(&import.name);
        }
    }

    let mut found = Vec::new();
    let mut reported = BTreeSet::new();
    for &start in graph.keys() {
        if reported.contains(start) {
            continue;
        }
        let Some(circle) = shortest_circle(&graph, start) else { continue };
        let mut text = start.to_string();
        for (index, from) in circle.iter().enumerate() {
            let to = circle[(index + 1) % circle.len()];
            text += &format!(" -> {to} ({})", graph[from][to]);
        }
        found.push(text);
        reported.extend(circle);
    }
    found
}

fn library_imports() -> BTreeSet<Import> {
    let imports = read_imports(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!(imports.iter().any(|import| import.from.starts_with("ffi/") && import.to.starts_with("base/")));
    imports
}

#[test]
fn no_import_goes_up_a_layer() {
    let found = upward_imports(&library_imports());
    assert!(found.is_empty(), "these imports go up a layer:\n{}", found.join("\n"));
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let found = circles(&library_imports());
    assert!(found.is_empty(), "these files import each other:\n{}", found.join("\n"));
}

/// Checks a small crate that has no fault until `code` is added to `os/file.rs`.
fn faults_with(code: &str) -> Vec<String> {
    let file = format!("pub struct File; {code}");
    let tree = [
        ("lib.rs", "mod base; mod os; mod pool; pub use pool::*; pub use base::Error;"),
        ("base.rs", "pub struct Error;"),
        ("os/mod.rs", "mod file; mod lock; mod map; mod page; pub use {file::File, lock::lock, map::*, page::Page};"),
        ("os/file.rs", &file),
        ("os/lock.rs", "use super::Map; pub fn lock(map: Map) {}"),
        ("os/map.rs", "pub struct Map(super::File);"),
        ("os/page.rs", "pub struct Page;"),
        ("pool/mod.rs", "mod arena; pub use arena::Arena; pub use crate::os::Page;"),
        ("pool/arena.rs", "pub struct Arena(crate::os::File);"),
    ];
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in tree {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let imports = read_imports(folder.path());
    [upward_imports(&imports), circles(&imports)].concat()
}

#[test]
fn the_check_allows_imports_from_below_and_through_a_reexport() {
    for code in [
        "use crate::{base::Error, os::Page};",
        "use crate::Error;",
        "use crate::os; fn f(page: os::Page, pool: u8) -> u8 { pool }",
        "use std::os::fd::*; use other::pool::Arena;",
    ] {
        assert_eq!(faults_with(code), [""; 0], "{code}");
    }
}

#[test]
fn the_check_finds_an_upward_import_however_it_is_written() {
    for code in [
        "use crate::pool::Arena;",
        "use crate::{base::Error, pool::{Arena as Other}};",
        "use crate::Arena;",
        "use super::super::pool::Arena;",
        "use crate::pool::{self as above}; type A = above::Arena;",
        "use crate::pool::*; type A = Vec<Arena>;",
        "fn f() { crate::pool::Arena::new(); }",
        "fn f() { use crate::pool::Arena; }",
        "fn f() { assert!(g(crate::pool::Arena::new())); }",
        "macro_rules! m { () => { $crate::pool::Arena } }",
        "mod inner { use super::super::super::Arena; }",
        "#[cfg(not(test))] use crate::Arena;",
        "#[cfg(any(test, loom))] use crate::Arena;",
    ] {
        let faults = faults_with(code);
        assert!(faults.contains(&"os/file.rs imports Arena from pool/arena.rs".to_string()), "{code}: {faults:?}");
    }
}

#[test]
fn the_check_finds_a_path_that_only_passes_through_a_higher_layer() {
    assert_eq!(faults_with("use crate::pool::Page;"), ["os/file.rs imports pool from pool/mod.rs"]);
}

#[test]
fn the_check_finds_a_circle_behind_reexports() {
    assert_eq!(faults_with("use super::Map;"), ["os/file.rs -> os/map.rs (Map) -> os/file.rs (File)"]);
    assert_eq!(
        faults_with("fn f() { crate::os::lock(todo!()) }"),
        ["os/file.rs -> os/lock.rs (lock) -> os/map.rs (Map) -> os/file.rs (File)"]
    );
}

#[test]
fn the_check_ignores_test_code() {
    for code in [
        "#[cfg(test)] use crate::Arena;",
        "#[cfg(test)] mod tests { use crate::{Arena, os::Map}; }",
        "#[cfg(all(test, not(loom)))] mod in_a_file_that_is_not_read;",
        "impl File { #[cfg(test)] fn f(arena: crate::Arena) {} }",
        "struct S { #[cfg(test)] arena: crate::Arena }",
        "fn f() { #[cfg(test)] crate::Arena::new(); }",
    ] {
        assert_eq!(faults_with(code), [""; 0], "{code}");
    }
}

#[test]
#[should_panic(expected = "extra/mod.rs is in none of the layers")]
fn the_check_refuses_a_folder_that_is_no_layer() {
    layer_of("extra/mod.rs");
}
