//! The pools behind `pinned_alloc`: one for each kind of memory that has been asked for, so that kinds never mix.

use super::pools;
use crate::error::Result;
use crate::pool::{Config, Keep, Pool, Request};
use crate::region::{Recipe, Source};
use crate::units::MIB;
use std::sync::{Arc, OnceLock};

/// From this size a block gets a region of its own, which is five times faster to pin than growing a pool.
const DEDICATED: usize = 256 * MIB;
/// Keeping this much idle, or as much as is in use, a pool neither hoards nor thrashes.
const KEEP: usize = 256 * MIB;

/// A list that only grows, so that it is read without a lock.
struct Entry {
    key: (Recipe, bool),
    pool: Arc<Pool>,
    next: OnceLock<Box<Entry>>,
}

static ORDINARY: OnceLock<Arc<Pool>> = OnceLock::new();
static OTHERS: OnceLock<Box<Entry>> = OnceLock::new();

/// The pool for plain requests, once there has been one.
#[inline(always)]
pub fn ordinary() -> Option<&'static Pool> {
    ORDINARY.get().map(|pool| &**pool)
}

pub fn allocate(request: Request, recipe: Recipe) -> Result<usize> {
    request.check()?;
    recipe.check()?;
    if request.size == 0 {
        return Ok(0);
    }
    if recipe.require_cuda {
        recipe.driver()?;
    }
    pool(Recipe { require_cuda: false, ..recipe }, request.size >= DEDICATED)?.acquire(request)
}

fn pool(recipe: Recipe, dedicated: bool) -> Result<&'static Pool> {
    let make = |source| {
        let (name, keep) = if dedicated { ("dedicated", Keep::Bytes(0)) } else { ("default", Keep::InUseOr(KEEP)) };
        pools::add(Config { name: Some(name.into()), recipe, keep, dedicated, ..Config::default() }, source)
    };
    if recipe == Recipe::default() && !dedicated {
        return match ORDINARY.get() {
            Some(pool) => Ok(pool),
            None => Source::new(recipe).map(|source| &**ORDINARY.get_or_init(|| make(source))),
        };
    }
    let (key, mut link) = ((recipe, dedicated), &OTHERS);
    loop {
        if link.get().is_none() {
            let source = Source::new(recipe)?;
            link.get_or_init(|| Box::new(Entry { key, pool: make(source), next: OnceLock::new() }));
        }
        match link.wait() {
            entry if entry.key == key => return Ok(&entry.pool),
            entry => link = &entry.next,
        }
    }
}
