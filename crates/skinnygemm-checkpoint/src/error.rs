//! The one error type.

use std::path::Path;

use skinnygemm::ErrorKind;

/// Why a model cannot be used: the file or id, the tensor if it is one's fault, and the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Quotes text from a file for a message, cut to a readable length.
pub(crate) fn quote(text: &str) -> String {
    const LONGEST: usize = 200;
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

impl Error {
    pub(crate) fn new(file: impl AsRef<Path>, cause: impl std::fmt::Display) -> Self {
        Self { kind: ErrorKind::InvalidArgument, message: format!("{:?}: {cause}", file.as_ref()) }
    }

    pub(crate) fn in_tensor(file: impl AsRef<Path>, tensor: &str, cause: impl std::fmt::Display) -> Self {
        Self::new(file, format_args!("{}: {cause}", quote(tensor)))
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Takes the kind of an error of the library. A wrong type is here the fault of the model.
    pub(crate) fn caused_by(self, cause: &skinnygemm::Error) -> Self {
        self.with_kind(if cause.kind() == ErrorKind::InvalidType { ErrorKind::InvalidArgument } else { cause.kind() })
    }

    /// `InvalidArgument` if the model is at fault. Other kinds come from the device or from memory.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Returns an error of a [`Tensor`](crate::tensor::Tensor) unless a condition holds.
macro_rules! require {
    ($tensor:expr, $condition:expr, $($cause:tt)*) => {
        match $condition {
            true => {}
            false => return Err($tensor.error(format_args!($($cause)*))),
        }
    };
}

pub(crate) use require;
