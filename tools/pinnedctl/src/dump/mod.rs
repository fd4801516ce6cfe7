//! A dump, as `docs/dump.md` defines it. Only what the report uses is here, and other fields are ignored.

mod check;
mod read;

pub use read::{LARGEST, read};

use serde::Deserialize;
use serde::de::{Deserializer, Error, Unexpected};
use std::borrow::Cow;
use std::fmt;

#[derive(Deserialize)]
#[serde(expecting = "a dump")]
pub struct Dump {
    pub library: String,
    pub pid: u64,
    pub unix_time_ms: u64,
    pub leftover_bytes: u64,
    pub stats: Stats,
    pub pools: Vec<Pool>,
    pub registrations: Vec<Region>,
    pub devices: Vec<Device>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object of statistics")]
pub struct Stats {
    pub held_bytes: u64,
    pub in_use_bytes: u64,
    pub cached_bytes: u64,
    pub pending_bytes: u64,
    pub quarantined_bytes: u64,
    pub peak_held_bytes: u64,
    pub limit_bytes: u64,
    pub requested_bytes: u64,
    pub registered_bytes: u64,
    pub pageable_bytes: u64,
    pub graph_bytes: u64,
    pub largest_free_bytes: u64,
    pub in_use_blocks: u64,
    pub free_blocks: u64,
    pub hits: u64,
    pub misses: u64,
    pub failures: u64,
    pub waits: u64,
}

#[derive(Deserialize)]
#[serde(expecting = "a pool")]
pub struct Pool {
    pub id: Address,
    pub name: Option<String>,
    pub kind: String,
    pub status: String,
    pub block_size: Option<u64>,
    pub leaving_bytes: u64,
    pub stats: Stats,
    pub regions: Vec<Region>,
    pub blocks: Vec<Block>,
}

#[derive(Deserialize)]
#[serde(expecting = "a region or a registration")]
pub struct Region {
    pub address: Address,
    pub size: u64,
    pub backing: String,
    pub numa_node: Option<u64>,
    pub huge_bytes: Option<u64>,
    /// A registration has none.
    pub role: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "a block")]
pub struct Block {
    pub address: Address,
    pub size: u64,
    pub state: State,
    #[serde(default)]
    pub requested: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case", variant_identifier, expecting = "the name of a state")]
pub enum State {
    InUse,
    Pending,
    Graph,
    Quarantined,
    Free,
    Withheld,
}

#[derive(Deserialize)]
#[serde(expecting = "a device")]
pub struct Device {
    pub gpu: u64,
    pub stats: Stats,
}

#[derive(Clone, Copy)]
pub struct Address(pub u64);

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = Cow::<str>::deserialize(input)?;
        let digits = text.strip_prefix("0x").filter(|digits| !digits.starts_with('+'));
        let address = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()).map(Self);
        address.ok_or_else(|| D::Error::invalid_value(Unexpected::Str(&text), &"0x and up to 16 hexadecimal digits"))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl Pool {
    /// What to call it. It is safe in a terminal, but is not HTML.
    pub fn label(&self) -> String {
        match self.name.as_deref().filter(|name| !name.trim().is_empty()) {
            Some(name) => crate::text::visible(name, 100),
            None => format!("unnamed {}", self.id),
        }
    }

    pub fn blocks_in(&self, state: State) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(move |block| block.state == state)
    }
}
