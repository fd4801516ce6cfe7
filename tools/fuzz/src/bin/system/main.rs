//! The readers of `/proc`, `/sys` and the cgroups' files. Their source is compiled again here, against a `std` whose
//! files come from the input.

#![no_main]
#![allow(dead_code)]

#[path = "../../../../../src/base/error.rs"]
mod error;
mod made_up;
#[path = "../../../../../src/base/units.rs"]
mod units;

mod base {
    pub(crate) use crate::{error, units};
}

macro_rules! readers {
    ($($name:ident { $($more:item)* })*) => {$(
        mod $name {
            use crate::made_up as std;
            include!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".rs"));
            $($more)*
        }
    )*};
}

readers! {
    cgroup {}
    headroom {}
    huge {}
    inspect {}
    maps {}
    numa {
        pub fn nodes_under(start: usize) -> Option<Vec<i32>> {
            nodes_of_mapping(start)
        }
    }
    procfs {}
}

/// The real one would open the folders that the input names.
mod claims {
    #[derive(Clone, Copy, Debug)]
    pub struct Claims;

    pub fn of_others(_: &std::path::Path) -> Claims {
        Claims
    }
}

// What they take from `src/os/mod.rs`.
const HUGE_PAGE: usize = 2 << 20;

fn page_size() -> usize {
    4096
}

fn pages_of(range: &std::ops::Range<usize>) -> std::ops::Range<usize> {
    range.clone()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| made_up::with_files(bytes, read_everything));

fn read_everything() {
    let room = headroom::tightest();
    let total = headroom::total().expect("a missing file is no failure");
    assert!(!matches!(room.scope, headroom::Scope::Cgroup(_)) || room.free <= total, "{room:?}");

    assert!(huge::transparent_size().is_power_of_two());
    let _ = (huge::transparent_allowed(), huge::reserved_free());

    let _ = inspect::obstacle(&(0x2000..0x5000));

    assert!(!numa::nodes().is_empty() && numa::nodes().iter().all(|&node| node >= 0));
    let site = numa::Site { node: 0, strict: true };
    let _ = (numa::memory_of(0), site.first_touch());
    let _ = (numa::node_of_pci_device("0000:A0:00.0"), numa::nodes_under(0x2000));
}
