//! Registered memory: our own huge pages, touched in parallel and then shown to the driver.

use super::budget::Charge;
use super::{Backing, Facts, Memory, Pinned};
use crate::cuda::Context;
use crate::cuda::host::Pin;
use crate::error::Result;
use crate::os::{mapping::Mapping, parallel};

struct Registered {
    pin: Pin,
    _mapping: Mapping,
}

pub(super) fn pin(context: Context, len: usize, alignment: usize, charge: &mut Charge) -> Result<Pinned> {
    let mapping = Mapping::dense(len, alignment)?;
    mapping.hide_from_children();
    // The driver would fault the pages in on one thread, and block every launch meanwhile.
    // SAFETY: the mapping is new, and `Registered` keeps it until it is unpinned.
    let pin = unsafe {
        parallel::touch(mapping.range());
        charge.arrive(len);
        Pin::register(context, &mapping.range(), false)?
    };
    Ok(Pinned::new(Facts::of_pin(&pin, mapping.range(), Backing::Registered), Registered { pin, _mapping: mapping }))
}

impl Memory for Registered {
    unsafe fn unpin(&self) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.pin.unpin() }
    }

    fn mark_unpinned(&mut self) {
        self.pin.stale = true;
    }
}
