//! Measurements, and their results.

use crate::kinds;
use crate::text::{counted, section};
use anyhow::Result;
use pinned::internal::{self, Bytes};
use serde::Serialize;
use std::fmt;

pub struct Measurement {
    /// The identifier in `--json`.
    pub name: String,
    /// The description in the text output.
    pub work: String,
    pub unit: &'static str,
    /// Returns its figures, each with its direction if it has one. Only [`WrongBytes`] stops the other measurements.
    pub run: Box<dyn FnOnce() -> Result<Figures>>,
}

pub type Figures = Vec<(Option<&'static str>, f64)>;

#[derive(Debug)]
pub struct WrongBytes {
    pub offset: usize,
}

impl fmt::Display for WrongBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "other bytes came back from the GPU than went up, from offset {}", self.offset)
    }
}

#[derive(Serialize)]
pub struct Results {
    library: &'static str,
    cpus: usize,
    gpu: Option<String>,
    driver_error: Option<String>,
    size_bytes: usize,
    checking_mode: bool,
    results: Vec<Figure>,
    left_out: Vec<Omission>,
}

#[derive(Serialize)]
struct Figure {
    name: String,
    work: String,
    value: f64,
    unit: &'static str,
}

#[derive(Serialize)]
struct Omission {
    name: String,
    work: String,
    why: String,
}

/// Returns the median of `count` rounds.
pub fn median(count: usize, mut round: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut figures = (0..count).map(|_| round()).collect::<Result<Vec<_>>>()?;
    figures.sort_by(f64::total_cmp);
    Ok(figures[count / 2])
}

impl Results {
    /// `gpu` is the GPU's name, or the reason why there is none.
    pub fn new(gpu: Result<String, String>, size_bytes: usize, checking_mode: bool) -> Self {
        let (library, cpus, driver_error) = (internal::VERSION, internal::cpus(), gpu.clone().err());
        let (results, left_out) = Default::default();
        Self { library, cpus, gpu: gpu.ok(), driver_error, size_bytes, checking_mode, results, left_out }
    }

    pub fn measure(&mut self, Measurement { name, work, unit, run }: Measurement) -> Result<()> {
        match run() {
            Ok(figures) => {
                for (direction, value) in figures {
                    let (name, work) = match direction {
                        Some(direction) => (format!("{name}.{direction}"), format!("{work}, {direction}")),
                        None => (name.clone(), work.clone()),
                    };
                    self.results.push(Figure { name, work, value, unit });
                }
            }
            Err(error) if error.is::<WrongBytes>() => return Err(error.context(work)),
            Err(error) => {
                let why = error.downcast_ref().map_or_else(|| format!("{error:#}"), kinds::cause);
                self.left_out.push(Omission { name, work, why });
            }
        }
        Ok(())
    }

    pub fn has_results(&self) -> bool {
        !self.results.is_empty()
    }

    pub fn to_text(&self) -> String {
        let (cpus, size) = (counted(self.cpus as u64, "CPU"), Bytes(self.size_bytes));
        let gpu = self.gpu.iter().chain(&self.driver_error).map(|words| ("GPU".into(), words.clone()));
        let mode = self
            .checking_mode
            .then(|| ("PINNED_CHECK".into(), "is set, so the pools are far slower than usual".into()));
        let figure = |it: &Figure| {
            (it.work.clone(), format!("{:8.*} {}", if it.value < 10.0 { 2 } else { 1 }, it.value, it.unit))
        };
        let copied = self.results.iter().any(|figure| figure.name.starts_with("copy."));
        [
            format!("pinned {}, with {cpus}\n", self.library),
            section("Setup", gpu.chain([("size".into(), format!("{size} for each pinning and copy"))]).chain(mode)),
            section(
                if copied { "Medians; the bytes of the copies were checked" } else { "Medians" },
                self.results.iter().map(figure),
            ),
            section("Left out", self.left_out.iter().map(|it| (it.work.clone(), it.why.clone()))),
        ]
        .concat()
    }
}
