//! `include/pinned.h` says what the Rust source says. `make header` rewrites it.

use pinned::ffi::*;
use std::fmt::Write;
use std::mem::offset_of;
use std::path::{Path, PathBuf};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn header_path() -> PathBuf {
    root().join("include/pinned.h")
}

fn generate() -> String {
    let mut config = cbindgen::Config::from_file(root().join("cbindgen.toml")).unwrap();
    let parts = ["MAJOR", "MINOR", "PATCH"].into_iter().zip(env!("CARGO_PKG_VERSION").split('.'));
    let version: String = parts.map(|(name, number)| format!("\n#define PINNED_VERSION_{name} {number}")).collect();
    config.after_includes = Some(format!("{version}\n{}", config.after_includes.unwrap()));
    let files = [
        "status",
        "constants",
        "callbacks",
        "options",
        "outputs",
        "stats",
        "memory",
        "pool",
        "streams",
        "sharing",
        "copier",
        "layout",
        "files",
        "device",
        "library",
        "dump",
    ];
    let sources = files.map(|file| root().join(format!("src/ffi/{file}.rs")));
    let builder =
        sources.iter().fold(cbindgen::Builder::new().with_config(config), |builder, file| builder.with_src(file));
    let mut text = Vec::new();
    builder.generate().unwrap().write(&mut text);
    String::from_utf8(text).unwrap()
}

#[test]
fn the_header_has_not_drifted() {
    let fresh = generate();
    if std::env::var_os("REWRITE_HEADER").is_some() {
        std::fs::write(header_path(), &fresh).unwrap();
    }
    assert!(std::fs::read_to_string(header_path()).unwrap() == fresh, "include/pinned.h is stale; run `make header`");
}

#[test]
fn every_function_says_whether_it_blocks() {
    let header = generate();
    let functions: Vec<_> =
        header.split("\n\n").filter(|item| item.starts_with("/*") && item.ends_with(");")).collect();
    assert!(functions.len() > 20);
    for function in functions.iter().filter(|item| !item.contains("typedef")) {
        let text = function.replace("\n *", "");
        assert!(
            ["Never blocks", "ever waits", "It blocks", "WAITS"].iter().any(|words| text.contains(words)),
            "{text}"
        );
    }
}

/// C assertions that a struct has Rust's size and offsets, and that its fields leave no padding.
macro_rules! layout {
    ($($name:ident { $($field:ident)* })*) => {{
        let mut checks = String::from("#include \"pinned.h\"\n");
        $(
            let name = stringify!($name);
            let mut field_sizes = String::from("0");
            $(
                let (field, offset) = (stringify!($field), offset_of!($name, $field));
                writeln!(checks, "_Static_assert(offsetof({name}, {field}) == {offset}, \"{name}.{field}\");").unwrap();
                write!(field_sizes, " + sizeof((({name} *)0)->{field})").unwrap();
            )*
            let size = size_of::<$name>();
            writeln!(checks, "_Static_assert(sizeof({name}) == {size} && {field_sizes} == {size}, \"{name}\");").unwrap();
        )*
        checks
    }};
}

#[test]
fn c_lays_the_structs_out_as_rust_does() {
    let checks = layout! {
        pinned_pool_config_t {
            struct_size initial_bytes max_bytes keep_bytes block_size initial_blocks max_blocks name flags backing
            gpu_kind gpu numa_kind numa_node huge_pages threads progress progress_data region_callback region_data
            spare_bytes
        }
        pinned_alloc_options_t {
            struct_size alignment block_size flags backing gpu_kind gpu numa_kind numa_node huge_pages threads progress
            progress_data
        }
        pinned_register_options_t {
            struct_size block_size flags gpu_kind gpu numa_kind numa_node threads progress progress_data
        }
        pinned_export_t { struct_size offset size block_size fd reserved }
        pinned_descriptor_t { address length device_id memory_type reserved }
        pinned_acquire_options_t { struct_size alignment timeout_us flags reserved }
        pinned_info_t {
            struct_size base size device_ptr region_base region_size flags backing numa_node huge_page_percent page_size
            kind reserved
        }
        pinned_copier_config_t { struct_size staging_bytes threads flags gpu_kind gpu }
        pinned_copy_t { dst src size }
        pinned_copier_stats_t {
            struct_size staging_bytes staging_in_use_bytes staging_quarantined_bytes peak_staging_bytes direct_bytes
            batched_bytes gathered_bytes staged_bytes pageable_bytes file_bytes waits threads flags gpu reserved
            out_of_range_ids written_file_bytes
        }
        pinned_plane_t { host host_stride device device_stride size }
        pinned_layout_config_t { struct_size planes plane_count host_blocks device_blocks }
        pinned_blocks_t { struct_size host_ids device_ids count id_size first_plane plane_count }
        pinned_file_copy_t { memory size offset fd reserved }
        pinned_file_options_t { struct_size progress progress_data flags reserved }
        pinned_device_buffer_t { struct_size ptr size gpu reserved }
        pinned_stats_t {
            struct_size held_bytes in_use_bytes cached_bytes pending_bytes quarantined_bytes peak_held_bytes
            peak_in_use_bytes limit_bytes requested_bytes registered_bytes pageable_bytes graph_bytes largest_free_bytes
            in_use_blocks free_blocks hits misses failures waits served_bytes driver_ns
        }
    };
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("layout.c");
    std::fs::write(&source, checks).unwrap();
    let mut build = cc::Build::new();
    build.target(env!("PINNED_BUILD_TARGET")).host(env!("PINNED_BUILD_TARGET")).opt_level(0).cargo_metadata(false);
    let mut compiler = build.include(root().join("include")).warnings_into_errors(true).get_compiler().to_command();
    let output = compiler.arg("-fsyntax-only").arg(source).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
