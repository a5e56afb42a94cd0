//! The library's errors as the package's exceptions.

use pyo3::prelude::*;
use skinnygemm::{Error, ErrorKind};

pub fn raise(py: Python<'_>, kind: ErrorKind, message: String) -> PyErr {
    let class = match kind {
        ErrorKind::InvalidArgument | ErrorKind::Declined => "ArgumentError",
        ErrorKind::InvalidType => "ArgumentTypeError",
        ErrorKind::OutOfMemory => "OutOfMemoryError",
        _ => "DeviceError",
    };
    raise_class(py, class, message)
}

pub fn raise_class(py: Python<'_>, class: &str, message: String) -> PyErr {
    py.import("skinnygemm._errors")
        .and_then(|errors| errors.call_method1(class, (message,)))
        .map_or_else(|error| error, PyErr::from_value)
}

/// An argument of an operation, for messages.
#[derive(Clone, Copy)]
pub struct Argument(pub &'static str, pub &'static str);

impl Argument {
    pub fn error(self, py: Python<'_>, kind: ErrorKind, what: impl std::fmt::Display) -> PyErr {
        raise(py, kind, format!("{}: {} {what}", self.0, self.1))
    }

    pub fn wrong_type(self, value: &Bound<'_, PyAny>, expected: &str) -> PyErr {
        let name = value.get_type().name().map_or_else(|_| "?".into(), |name| name.to_string());
        self.error(value.py(), ErrorKind::InvalidType, format_args!("is of type {name}; it must be {expected}"))
    }

    pub fn text(self, value: &Bound<'_, PyAny>) -> PyResult<String> {
        value.extract().map_err(|_| self.wrong_type(value, "a string"))
    }

    pub fn integer(self, value: &Bound<'_, PyAny>) -> PyResult<isize> {
        value.extract().map_err(|_| self.wrong_type(value, "an integer of at most 64 bits"))
    }

    pub fn number(self, value: &Bound<'_, PyAny>) -> PyResult<f32> {
        value.extract().map_err(|_| self.wrong_type(value, "a number"))
    }

    pub fn size(self, value: &Bound<'_, PyAny>) -> PyResult<usize> {
        let size = self.integer(value)?;
        size.try_into().map_err(|_| {
            self.error(value.py(), ErrorKind::InvalidArgument, format_args!("is {size}, which is negative"))
        })
    }

    pub fn parse<T: std::str::FromStr<Err = Error>>(self, py: Python<'_>, text: &str) -> PyResult<T> {
        text.parse().map_err(|cause: Error| raise(py, cause.kind(), format!("{}: {}: {cause}", self.0, self.1)))
    }
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| raise(py, error.kind(), error.to_string()))
    }
}

/// The value of an argument that may be left out.
pub type Optional<'a, 'py> = Option<&'a Bound<'py, PyAny>>;
