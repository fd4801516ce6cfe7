//! `pinnedctl bench`: how fast this machine pins, serves and copies memory.

mod copies;
mod host;
mod results;

use crate::kinds::{self, BACKINGS};
use crate::text;
use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pinned::internal::{self, MIB};
use results::{Measurement, Results};

pub const DEFAULT_SIZE: usize = 512 * MIB;
pub const MIN_SIZE: usize = 2 * MIB;
const MAX_THREADS: usize = 8;

pub fn run(gpu: Option<usize>, size: Option<usize>, json: bool) -> Result<()> {
    let checking = internal::settings()?.check;
    kinds::check_gpu(gpu)?;
    let name = match (internal::driver(), gpu) {
        (Ok(driver), _) => Ok(driver.name(gpu.unwrap_or(0) as i32)),
        (Err(error), Some(_)) => return Err(error.into()),
        (Err(error), None) => Err(error.to_string()),
    };
    let size = size.unwrap_or_else(|| (internal::room() / 4).clamp(MIN_SIZE, DEFAULT_SIZE)) / MIN_SIZE * MIN_SIZE;
    let (memory, threads) = (kinds::near(gpu), internal::cpus().min(MAX_THREADS));

    let mut plan: Vec<Measurement> = BACKINGS.map(|backing| host::pinning(memory, backing, size)).into();
    plan.extend([host::warm_pairs(memory, None), host::warm_pairs(memory, Some(threads))]);
    plan.extend(copies::ROUTES.map(|route| copies::round_trip(route, gpu.unwrap_or(0), size)));

    // It draws on standard error, and only if that is a terminal.
    let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len} {wide_msg}")?.progress_chars("=> ");
    let bar = ProgressBar::new(plan.len() as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    let mut results = Results::new(name, size, checking);
    for measurement in plan {
        bar.set_message(measurement.work.clone());
        results.measure(measurement)?;
        bar.inc(1);
    }
    drop(bar);
    text::print_as(json, &results, Results::to_text)?;
    ensure!(results.has_results(), "nothing could be measured; pinnedctl doctor tells more");
    Ok(())
}
