//! Any bytes as the files of `/proc`, `/sys` and the cgroups.

#![no_main]

use pinned::internal::parsers::{self, CgroupVersion, MAX_ID};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    // An `@` parts the files of a parser that reads two.
    let (first, second) = text.split_once('@').unwrap_or((&text, ""));

    check_numbers(first);
    check_nodes(first);
    check_mappings(bytes);
    check_cgroups(first, second);
});

fn check_numbers(text: &str) {
    if let Some(number) = parsers::number(text) {
        assert_eq!(parsers::number(&format!("{number}\n")), Some(number));
    }
    assert!(parsers::huge_page_size(text).is_none_or(usize::is_power_of_two));
    let _ = (parsers::meminfo(text), parsers::kernel_version(text), parsers::transparent_huge_pages_allowed(text));
}

fn check_nodes(text: &str) {
    for ids in [parsers::id_list(text), parsers::allowed_nodes(text)] {
        assert!(ids.len() <= MAX_ID as usize + 1 && ids.iter().all(|id| (0..=MAX_ID).contains(id)));
    }
    assert!(parsers::node_meminfo(text, 0).is_none_or(|memory| memory.page_cache <= memory.free));
}

fn check_mappings(bytes: &[u8]) {
    let wanted = 0x2000..0x5000;
    for mapping in parsers::maps(bytes, &wanted).unwrap_or_default() {
        assert!(mapping.range.start < wanted.end && wanted.start < mapping.range.end);
    }
    let _ = parsers::nodes_of_mapping(bytes, wanted.start);
}

fn check_cgroups(first: &str, second: &str) {
    let _ = parsers::memory_cgroups(first, second);
    for version in [CgroupVersion::V1, CgroupVersion::V2] {
        assert!(parsers::cgroup_usage(version, first, second).used <= parsers::number(first).unwrap_or(0));
    }
}
