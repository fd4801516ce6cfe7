//! Version 1 of the dump. The library serializes these types, and `pinnedctl` deserializes them.
//!
//! `docs/troubleshooting.md` defines each field. Stored dumps must stay readable, so no field or word may be
//! renamed, and a new field must be an `Option` or have `#[serde(default)]`. Unknown fields are ignored.

use crate::base::backing::Backing;
use crate::base::stats::{self, with_stats_fields};
use serde::de::{Error, Unexpected};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::borrow::Cow;
use std::fmt;

/// The value of [`Dump::format`].
pub const FORMAT: &str = "pinned-dump";
/// The version that the library writes, and the newest that `pinnedctl` reads.
pub const VERSION: u64 = 1;

/// A string from a set that later releases may extend, so a reader has to accept any value.
pub type Word = Cow<'static, str>;

/// The values of [`Pool::kind`].
pub mod kind {
    pub const MIXED: &str = "mixed";
    pub const SLOTS: &str = "slots";
    pub const DEDICATED: &str = "dedicated";
}

/// The values of [`Pool::status`].
pub mod status {
    pub const OPEN: &str = "open";
    pub const CLOSED: &str = "closed";
    pub const DESTROYED: &str = "destroyed";
}

/// The values of [`Region::role`].
pub mod role {
    pub const MAIN: &str = "main";
    pub const OVERSIZE: &str = "oversize";
    pub const RETIRED: &str = "retired";
}

/// Returns the value of [`Region::backing`] for a backing.
pub fn backing_word(backing: Backing) -> &'static str {
    match backing {
        Backing::Mapped => "mapped",
        Backing::Registered => "registered",
        Backing::HostAlloc => "host_alloc",
        Backing::OsLocked => "os_locked",
        Backing::Pageable => "pageable",
    }
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a dump")]
pub struct Dump {
    pub format: Word,
    pub version: u64,
    pub library: Word,
    pub pid: u64,
    pub unix_time_ms: u64,
    /// Memory that belongs to no pool, and that the driver refused to free.
    pub leftover_bytes: u64,
    pub stats: Stats,
    pub pools: Vec<Pool>,
    pub registrations: Vec<Region>,
    pub devices: Vec<Device>,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a pool")]
pub struct Pool {
    pub id: Address,
    pub name: Option<String>,
    pub kind: Word,
    pub status: Word,
    pub block_size: Option<u64>,
    pub max_blocks: Option<u64>,
    /// Memory that another thread is freeing. It counts as held and cached, but is in no region.
    pub leaving_bytes: u64,
    pub stats: Stats,
    pub regions: Vec<Region>,
    pub blocks: Vec<Block>,
}

impl Pool {
    pub fn blocks_in(&self, state: State) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(move |block| block.state == state)
    }
}

/// A pool's region, or a registration.
#[derive(Serialize, Deserialize)]
#[serde(expecting = "a region or a registration")]
pub struct Region {
    pub address: Address,
    pub size: u64,
    pub backing: Word,
    pub chunk_size: Option<u64>,
    pub numa_node: Option<u64>,
    pub huge_bytes: Option<u64>,
    /// Only in a pool's region.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_combined: Option<bool>,
    /// Only in a pool's region.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<Word>,
    /// Only in a registration.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a block")]
pub struct Block {
    pub address: Address,
    pub size: u64,
    pub state: State,
    /// Only in a block that is in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested: Option<u64>,
}

/// A reader has to know every state to check the sums, so a new one needs a new [`VERSION`].
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    InUse,
    Pending,
    Graph,
    Quarantined,
    Free,
    Withheld,
}

#[derive(Serialize, Deserialize)]
#[serde(expecting = "a device")]
pub struct Device {
    pub gpu: u64,
    pub stats: Stats,
}

macro_rules! declare_stats {
    ($($field:ident: $type:ty, $merge:ident $(, $default:ident)?;)*) => {
        /// The library's [`Stats`](stats::Stats), in a type of its own so that serde stays out of the public API.
        #[derive(Serialize, Deserialize)]
        #[serde(expecting = "an object of statistics")]
        pub struct Stats {
            $($(#[serde($default)])? pub $field: u64,)*
        }

        impl From<stats::Stats> for Stats {
            fn from(stats: stats::Stats) -> Self {
                Self { $($field: stats.$field as u64,)* }
            }
        }
    };
}
with_stats_fields!(declare_stats);

/// An address. It is stored as a hexadecimal string, because a JSON number may lose its low bits.
#[derive(Clone, Copy)]
pub struct Address(pub u64);

impl From<usize> for Address {
    fn from(address: usize) -> Self {
        Self(address as u64)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = String::deserialize(input)?;
        // `from_str_radix` would accept a plus sign.
        if let Some(digits) = text.strip_prefix("0x")
            && !digits.starts_with('+')
            && let Ok(address) = u64::from_str_radix(digits, 16)
        {
            return Ok(Self(address));
        }
        Err(D::Error::invalid_value(Unexpected::Str(&text), &"0x and up to 16 hexadecimal digits"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::Value;

    const SAMPLE: &str = include_str!("../../c_tests/fixtures/dump-v1.json");

    /// Asserts that `new` has all that `old` has. It may have more fields.
    fn assert_contains(new: &Value, old: &Value) {
        match old {
            Value::Object(fields) => {
                for (name, value) in fields {
                    assert_contains(new.get(name).unwrap_or_else(|| panic!("{name} is lost")), value);
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    assert_contains(&new[index], item);
                }
            }
            _ => assert_eq!(new, old),
        }
    }

    #[test]
    fn the_first_sample_is_read_and_written_again_without_loss() {
        let dump: Dump = serde_json::from_str(SAMPLE).unwrap();
        assert_contains(&serde_json::to_value(dump).unwrap(), &serde_json::from_str(SAMPLE).unwrap());
    }

    #[test]
    fn only_a_statistic_with_a_default_may_be_missing() {
        let without = |name: &str| serde_json::from_str::<Dump>(&SAMPLE.replace(name, "unknown"));
        assert_eq!(without("driver_ns").unwrap().stats.driver_ns, 0);
        assert!(without("hits").err().unwrap().to_string().contains("missing field `hits`"));
    }

    #[test]
    fn an_address_is_0x_and_hexadecimal_digits() {
        let parse = |text: &str| serde_json::from_value::<Address>(text.into()).ok().map(|address| address.0);
        assert_eq!(parse("0xffffffffffffffff"), Some(u64::MAX));
        for text in ["", "0x", "10", "0x+1", "0x-1", "0xg", "0x10000000000000000"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
