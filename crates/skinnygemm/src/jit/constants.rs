//! The compile-time constants of a kernel. Each is declared once, as a field of a Rust struct that has its name in C++.

use std::fmt::{Display, Write};

use crate::dtype::DType;

/// A value that a stub can have as a member of its `Config`.
pub(crate) trait Constant {
    fn declare(&self, name: &str, to: &mut String);
}

fn declare(kind: impl Display, name: &str, value: impl Display, to: &mut String) {
    writeln!(to, "  static constexpr {kind} {name} = {value};").expect("a string grows");
}

impl Constant for u32 {
    fn declare(&self, name: &str, to: &mut String) {
        declare("sg::u32", name, self, to);
    }
}

impl Constant for bool {
    fn declare(&self, name: &str, to: &mut String) {
        declare("bool", name, self, to);
    }
}

/// The name of one of the kernels' enums, and of one of its values.
#[derive(Clone, Copy)]
pub(crate) struct Enumerator(pub &'static str, pub &'static str);

impl Constant for Enumerator {
    fn declare(&self, name: &str, to: &mut String) {
        declare(format_args!("sg::{}", self.0), name, format_args!("sg::{}::{}", self.0, self.1), to);
    }
}

impl Constant for DType {
    fn declare(&self, name: &str, to: &mut String) {
        Enumerator("Type", if *self == DType::Bool { "boolean" } else { self.name() }).declare(name, to);
    }
}

/// An array in shared memory, with up to three indices. It becomes an `sg::Region`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Region {
    pub start: u32,
    /// The bytes from one value of each index to the next.
    pub pitches: [u32; 3],
    /// Kernels are not told this, so it may depend on M.
    pub end: u32,
}

impl Region {
    /// A row-major array whose elements have `bytes`.
    pub(crate) fn new<const RANK: usize>(start: u32, counts: [u32; RANK], mut bytes: u32) -> Self {
        let mut pitches = [0; 3];
        for (pitch, count) in pitches.iter_mut().zip(counts).rev() {
            (*pitch, bytes) = (bytes, bytes * count);
        }
        Self { start, pitches, end: start + bytes }
    }

    /// The same memory, with two of its indices exchanged.
    pub(crate) fn swapping(mut self, a: usize, b: usize) -> Self {
        self.pitches.swap(a, b);
        self
    }
}

impl Constant for Region {
    fn declare(&self, name: &str, to: &mut String) {
        let Self { start, pitches: [a, b, c], .. } = self;
        writeln!(to, "  using {name} = sg::Region<{start}, {a}, {b}, {c}>;").expect("a string grows");
    }
}

/// Declares structs of constants. A field that is such a struct itself adds its own fields.
macro_rules! constants {
    ($($(#[$about:meta])* $visibility:vis struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$about])*
        #[allow(non_snake_case, reason = "one search finds a constant both here and in the kernels")]
        $visibility struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl $crate::jit::Constant for $name {
            fn declare(&self, _: &str, to: &mut String) {
                $($crate::jit::Constant::declare(&self.$field, stringify!($field), to);)*
            }
        }
    )*};
}
pub(crate) use constants;
