//! `pinnedctl doctor`: what this machine can do, and what to change.

mod advice;
mod machine;
mod variables;
mod words;

use crate::{kinds, text};
use anyhow::{Result, bail};
use machine::Machine;
use serde::Serialize;

#[derive(Serialize)]
struct Diagnosis {
    /// Whether a program with this environment gets memory from `pinned_alloc`.
    usable: bool,
    #[serde(flatten)]
    machine: Machine,
    advice: Vec<advice::Advice>,
}

/// # Safety
/// The process has one thread.
pub unsafe fn run(gpu: Option<usize>, json: bool) -> Result<()> {
    // SAFETY: passed on to the caller.
    let variables = unsafe { variables::take() };
    kinds::check_gpu(gpu)?;
    let machine = Machine::examine(variables, gpu);
    let invalid_setting = machine.variables.iter().find_map(|variable| variable.error.clone());
    let obstacle = invalid_setting.or_else(|| machine.default.error.clone());
    let diagnosis = Diagnosis { usable: obstacle.is_none(), advice: advice::on(&machine), machine };
    text::print_as(json, &diagnosis, |diagnosis| words::describe(&diagnosis.machine, &diagnosis.advice))?;
    if let Some(cause) = obstacle {
        bail!("pinned cannot allocate here: {cause}");
    }
    Ok(())
}
