//! What this project's own bindings and tools need, by job. It is no part of the stable interface.

pub mod bindings;
pub mod code;
pub mod costs;
pub mod decoder;
pub mod memory;
pub mod planning;
pub mod timing;
pub mod unpacked;

/// What the tools need to read and write tuning tables, and to read their other CSV files in the same way.
pub mod tables {
    pub use crate::tuning::{Entry, LIST_VERSION, Line, Table, Timing, decode_text, read_sheet};
}
