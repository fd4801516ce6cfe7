//! Parses and checks the header of a safetensors file. In Python that takes longer than reading small tensors does.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use serde::Deserialize;
use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::collections::{HashMap, HashSet};
use std::fmt;

#[derive(Deserialize)]
#[serde(expecting = "a dtype, a shape and data_offsets")]
struct Fields {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

struct Tensor {
    name: String,
    fields: Fields,
}

/// Unlike a map, it keeps both of two tensors with one name, and says which tensor is wrong.
struct Tensors;

impl<'de> Visitor<'de> for Tensors {
    type Value = Vec<Tensor>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<Self::Value, Map::Error> {
        let mut tensors = Vec::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            let fields = map.next_value().map_err(|error| Error::custom(format_args!("tensor {name:?}: {error}")))?;
            tensors.push(Tensor { name, fields });
        }
        Ok(tensors)
    }
}

impl Tensor {
    fn check_size(&self, bits: &HashMap<String, u64>) -> Result<(), String> {
        let (name, Fields { dtype, shape, data_offsets: (begin, end) }) = (&self.name, &self.fields);
        let Some(&bits) = bits.get(dtype) else {
            return Err(format!("tensor {name:?} has the unknown dtype {dtype:?}"));
        };
        // The other sizes of an empty tensor make its strides, so they must not overflow either.
        let all_bits = shape.iter().try_fold(bits, |product, &size| product.checked_mul(size.max(1)));
        let Some(all_bits) = all_bits.filter(|&bits| bits <= i64::MAX as u64) else {
            return Err(format!("tensor {name:?} has the shape {shape:?}, which is too large"));
        };
        let needed = if shape.contains(&0) { 0 } else { all_bits };
        let size = i128::from(*end) - i128::from(*begin);
        if 8 * size != i128::from(needed) {
            return Err(format!(
                "tensor {name:?} has {size} bytes, but {dtype} of shape {shape:?} needs {needed} bits"
            ));
        }
        Ok(())
    }
}

/// Returns the tensors in the order of their data. The format gives each of its bytes to exactly one of them.
fn parse(text: &[u8], data_size: u64, bits: &HashMap<String, u64>) -> Result<Vec<Tensor>, String> {
    let mut json = serde_json::Deserializer::from_slice(text);
    let parsed = json.deserialize_map(Tensors).and_then(|tensors| json.end().map(|()| tensors));
    let mut tensors = parsed.map_err(|error| format!("its header is malformed: {error}"))?;
    tensors.sort_by_key(|tensor| tensor.fields.data_offsets);

    let (mut names, mut covered) = (HashSet::with_capacity(tensors.len()), 0);
    for tensor in &tensors {
        let (name, (begin, end)) = (&tensor.name, tensor.fields.data_offsets);
        tensor.check_size(bits)?;
        if !names.insert(name) {
            return Err(format!("its header names tensor {name:?} twice"));
        }
        if begin != covered {
            return Err(format!(
                "tensor {name:?} {}",
                if begin < covered { "overlaps another" } else { "follows a gap" }
            ));
        }
        if end > data_size {
            return Err(format!("it is truncated: tensor {name:?} ends at byte {end} of {data_size} bytes of data"));
        }
        covered = end;
    }
    if covered != data_size {
        return Err(format!("its last {} bytes belong to no tensor", data_size - covered));
    }
    Ok(tensors)
}

/// A name, an offset in the file, a size, and a dtype with a shape. Tensors that are alike share that last tuple.
type Entry<'py> = (Bound<'py, PyString>, u64, u64, Bound<'py, PyTuple>);

/// `text` is the JSON, which the file has after 8 bytes. `bits` has the width of each dtype.
#[pyfunction]
pub fn parse_safetensors<'py>(
    py: Python<'py>,
    text: &[u8],
    file_size: u64,
    bits: HashMap<String, u64>,
) -> PyResult<Vec<Entry<'py>>> {
    let data_start = 8 + text.len() as u64;
    let parsed = py.detach(|| parse(text, file_size.saturating_sub(data_start), &bits));
    let tensors = parsed.map_err(PyValueError::new_err)?;
    let (mut entries, mut forms) = (Vec::with_capacity(tensors.len()), HashMap::new());
    for Tensor { name, fields: Fields { dtype, shape, data_offsets: (begin, end) } } in &tensors {
        let form = match forms.entry((dtype, shape)) {
            Occupied(known) => known.into_mut(),
            Vacant(new) => new.insert((dtype, PyTuple::new(py, shape)?).into_pyobject(py)?),
        };
        entries.push((PyString::new(py, name), data_start + begin, end - begin, form.clone()));
    }
    Ok(entries)
}
