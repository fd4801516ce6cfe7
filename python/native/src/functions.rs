//! Tables of C functions that are found at run time.

/// Declares a struct of function pointers, and its `open`. The library is never closed.
macro_rules! functions {
    (struct $table:ident { $($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)* }) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument: $type),*) -> $result,)*
        }

        impl $table {
            /// # Safety
            /// The library at `path` has to declare the functions as the table does.
            unsafe fn open(path: &std::path::Path) -> Result<Self, libloading::Error> {
                // SAFETY: passed on to the caller. The pointers stay valid, since the library stays open.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(libloading::Library::new(path)?);
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* })
                }
            }
        }
    };
}

pub(crate) use functions;
