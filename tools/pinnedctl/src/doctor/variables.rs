//! The environment variables that are, or look like, settings.

use pinned::internal;
use serde::Serialize;

#[derive(Serialize)]
pub struct Variable {
    pub name: String,
    pub value: String,
    /// Whether the library reads it.
    pub known: bool,
    pub error: Option<String>,
}

/// Lists the variables, and unsets the invalid ones, which would make every trial fail.
///
/// # Safety
/// The process has one thread.
pub unsafe fn take() -> Vec<Variable> {
    let mut variables = Vec::new();
    for (name, value) in std::env::vars_os() {
        let (name, value) = (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned());
        if name.to_ascii_uppercase().starts_with("PINNED_") {
            let verdict = internal::validate_setting(&name, &value);
            let (known, error) = (verdict.is_some(), verdict.and_then(Result::err).map(|error| error.to_string()));
            if error.is_some() {
                // SAFETY: no other thread can be reading the environment.
                unsafe { std::env::remove_var(&name) };
            }
            variables.push(Variable { name, value, known, error });
        }
    }
    variables.sort_by(|left, right| left.name.cmp(&right.name));
    variables
}
