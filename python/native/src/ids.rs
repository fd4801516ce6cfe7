//! The block numbers of a layout's copy, brought to the one size that the library takes for both ends.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyList};

pub enum Ids {
    Wide(Vec<i64>),
    Narrow(Vec<i32>),
    OnGpu { address: usize, count: usize, id_size: usize },
}

impl Ids {
    /// Takes a list, or an array as its address, count, stride, size of an id, whether it is on a GPU, and its owner.
    pub fn read(name: &str, ids: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(list) = ids.cast::<PyList>() {
            let mut values = Vec::with_capacity(list.len());
            for id in list {
                // A list of bools is a mask.
                let (Ok(value), false) = (id.extract(), id.is_exact_instance_of::<PyBool>()) else {
                    let message = format!("{name}[{}] must be an integer of 64 bits, not {id:?}", values.len());
                    return Err(PyTypeError::new_err(message));
                };
                values.push(value);
            }
            return Ok(Self::Wide(values));
        }
        let (address, count, stride, id_size, on_gpu, _owner): (usize, usize, isize, usize, bool, Bound<PyAny>) =
            ids.extract()?;
        if on_gpu {
            return Ok(Self::OnGpu { address, count, id_size });
        }
        let addresses = (0..count).map(|index| address.wrapping_add_signed(index as isize * stride));
        // SAFETY: the package has described a live array of int32 or int64.
        let read = |at: usize| unsafe {
            if id_size == 4 { (at as *const i32).read_unaligned().into() } else { (at as *const i64).read_unaligned() }
        };
        Ok(Self::Wide(addresses.map(read).collect()))
    }

    fn address(&self) -> usize {
        match self {
            Self::Wide(values) => values.as_ptr() as usize,
            Self::Narrow(values) => values.as_ptr() as usize,
            Self::OnGpu { address, .. } => *address,
        }
    }

    fn count(&self) -> usize {
        match self {
            Self::Wide(values) => values.len(),
            Self::Narrow(values) => values.len(),
            Self::OnGpu { count, .. } => *count,
        }
    }

    fn id_size(&self) -> usize {
        match self {
            Self::Wide(_) => 8,
            Self::Narrow(_) => 4,
            Self::OnGpu { id_size, .. } => *id_size,
        }
    }

    fn narrow(&mut self) -> PyResult<()> {
        let Self::Wide(values) = self else {
            return Err(PyTypeError::new_err(
                "host_ids and device_ids are both on the GPU, so they need the same dtype",
            ));
        };
        // Every negative id means the same.
        let narrow = |&id: &i64| {
            i32::try_from(id.max(-1)).map_err(|_| PyValueError::new_err(format!("the block id {id} is out of range")))
        };
        *self = Self::Narrow(values.iter().map(narrow).collect::<PyResult<_>>()?);
        Ok(())
    }
}

/// Two lists of the same length and size of an id.
pub struct IdPairs {
    host: Ids,
    device: Ids,
}

impl IdPairs {
    pub fn new(mut host: Ids, mut device: Ids) -> PyResult<Self> {
        if host.count() != device.count() {
            let message = format!("host_ids has {} ids, but device_ids has {}", host.count(), device.count());
            return Err(PyValueError::new_err(message));
        }
        if host.id_size() > device.id_size() {
            host.narrow()?;
        } else if device.id_size() > host.id_size() {
            device.narrow()?;
        }
        Ok(Self { host, device })
    }

    pub fn host_ids(&self) -> usize {
        self.host.address()
    }

    pub fn device_ids(&self) -> usize {
        self.device.address()
    }

    pub fn count(&self) -> usize {
        self.host.count()
    }

    pub fn id_size(&self) -> usize {
        self.host.id_size()
    }
}
