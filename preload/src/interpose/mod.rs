//! The three ways in which a program finds a driver call: the linker, `dlsym` and `cuGetProcAddress`.

mod dlsym;
mod hook;
mod hooks;
