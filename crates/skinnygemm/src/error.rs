//! The one error type.

/// What went wrong, for callers that react to the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A shape, stride, value, name or setting is not acceptable.
    InvalidArgument,
    /// An operand has a type that the operation does not take.
    InvalidType,
    /// The call is valid, but no permitted kernel serves it.
    Declined,
    /// A device, driver or compiler is missing.
    Unavailable,
    /// Host or device memory ran out.
    OutOfMemory,
    /// The driver or the compiler failed.
    Driver,
}

/// An error whose message names the operation, the operand, the values and what would work.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Makes an error, as an [`Allocator`](crate::Allocator) must when it fails.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The kind of cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Puts the name of the operation in front.
    pub(crate) fn during(self, operation: &str) -> Self {
        Self::new(self.kind, format!("{operation}: {}", self.message))
    }
}

macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)*))
    };
}

macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)*) => {
        match $condition {
            true => {}
            false => return Err($crate::error::error!($kind, $($message)*)),
        }
    };
}

pub(crate) use {ensure, error};

/// Joins names for a message.
pub(crate) fn list(names: impl IntoIterator<Item = impl ToString>) -> String {
    names.into_iter().map(|name| name.to_string()).collect::<Vec<_>>().join(", ")
}

/// Quotes a caller's text for a message, cut to a readable length.
pub(crate) fn quote(text: &str) -> String {
    const LONGEST: usize = 80;
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
