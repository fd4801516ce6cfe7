//! Errors: a kind for programs, and one sentence for people.

#![forbid(unsafe_code)]

/// What went wrong. Each kind is one `PINNED_ERR_*` status, and is documented there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    InvalidArgument,
    OutOfMemory,
    Exhausted,
    Timeout,
    TooLarge,
    UnknownPointer,
    InnerPointer,
    DoubleFree,
    WrongPool,
    AlreadyPinned,
    Overlap,
    NoDriver,
    Unsupported,
    Cuda,
    Forked,
    Io,
    Cancelled,
    Internal,
}

/// A failure. It displays as one sentence with the cause, the numbers and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message)]
// It is boxed so that a `Result` on the warm path fits in registers.
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: Kind,
    cuda_code: i32,
    message: String,
}

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    #[cold]
    pub(crate) fn new(kind: Kind, message: String) -> Self {
        Self(Box::new(Details { kind, cuda_code: 0, message }))
    }

    /// Returns the kind of failure, for a program to act on.
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// Returns the `CUresult` of the driver call that failed, or 0 if none did.
    #[doc(alias = "cuda_error")]
    pub fn cuda_code(&self) -> i32 {
        self.0.cuda_code
    }

    /// Returns whether a call to the driver failed, as opposed to a check of ours.
    pub(crate) fn is_from_driver(&self) -> bool {
        self.0.cuda_code != 0
    }

    pub(crate) fn with_cuda_code(mut self, code: i32) -> Self {
        self.0.cuda_code = code;
        self
    }

    /// Marks this as the explanation of the driver's failure `cause`, whose code it takes over.
    pub(crate) fn caused_by(self, cause: &Self) -> Self {
        self.with_cuda_code(cause.0.cuda_code)
    }

    pub(crate) fn with_kind(mut self, kind: Kind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Prefixes the message with what was being done.
    pub(crate) fn during(mut self, work: impl std::fmt::Display) -> Self {
        self.0.message = format!("{work}: {}", self.0.message);
        self
    }

    /// Appends a remedy to the message.
    pub(crate) fn advise(mut self, remedy: impl std::fmt::Display) -> Self {
        self.0.message = format!("{}; {remedy}", self.0.message);
        self
    }
}

/// Makes an [`Error`] from a [`Kind`]'s name and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::base::error::Error::new($crate::base::error::Kind::$kind, format!($($message)+))
    };
}

/// Returns the error that [`error!`] makes unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            return Err($crate::base::error::error!($($error)+));
        }
    };
}

pub(crate) use {ensure, error};
