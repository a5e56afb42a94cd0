//! The text that a compiler is given.

use std::fmt::{Display, Write};

macro_rules! embed {
    ($($path:literal,)*) => { &[$(($path, include_str!(concat!("../../kernels/", $path))),)*] };
}

/// Every file under `kernels/`, by the name that includes it.
pub(crate) const HEADERS: &[(&str, &str)] = embed![
    "arch/amd.h",
    "arch/amd_matrices.h",
    "arch/amd_numbers.h",
    "arch/amd_tiles.h",
    "arch/arch.h",
    "arch/feeding.h",
    "arch/host.h",
    "arch/host_amd.h",
    "arch/host_feeding.h",
    "arch/host_fibers.h",
    "arch/host_numbers.h",
    "arch/host_nvidia.h",
    "arch/host_scheduler.h",
    "arch/host_tiles.h",
    "arch/nvidia.h",
    "arch/nvidia_feeding.h",
    "arch/nvidia_tiles.h",
    "arch/tiles.h",
    "common/casts.h",
    "common/epilogue.h",
    "common/numbers.h",
    "common/operands.h",
    "common/packed.h",
    "common/walk.h",
    "convert/convert.h",
    "convert/gather.h",
    "decode/codes.h",
    "decode/dense_ring.h",
    "decode/packed_ring.h",
    "decode/products.h",
    "decode/reduce.h",
    "decode/rows.h",
    "decode/skinny.h",
    "decode/tokens.h",
    "fed/fed.h",
    "fed/feeder.h",
    "fed/stages.h",
    "fed/weights.h",
    "fed/workers.h",
    "fed/writer.h",
    "linear/generic.h",
    "linear/panels.h",
    "linear/reader.h",
    "measure/read.h",
    "reduce/fold.h",
    "reduce/reduce.h",
    "tile/finish.h",
    "tile/floats.h",
    "tile/group_engine.h",
    "tile/group_products.h",
    "tile/jobs.h",
    "tile/step.h",
    "tile/tile.h",
    "tile/warp_engine.h",
];

/// One instance of a kernel template.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    header: &'static str,
    function: &'static str,
    args: &'static str,
    constants: String,
    warps: u32,
    resident_blocks: u32,
}

impl Source {
    /// `function<Config>(const args&)` from `header`, in blocks of `kWarps` warps.
    pub(crate) fn new(header: &'static str, function: &'static str, args: &'static str, warps: u32) -> Self {
        Self { header, function, args, constants: String::new(), warps, resident_blocks: 1 }.number("kWarps", warps)
    }

    /// Caps registers so that this many blocks fit a multiprocessor.
    pub(crate) fn resident_blocks(self, resident_blocks: u32) -> Self {
        Self { resident_blocks, ..self }
    }

    /// Adds warps to the block that `kWarps` does not count.
    pub(crate) fn helpers(self, warps: u32) -> Self {
        Self { warps: self.warps + warps, ..self }.number("kHelpers", warps)
    }

    fn constant(mut self, kind: &str, name: &str, value: impl Display) -> Self {
        writeln!(self.constants, "  static constexpr {kind} {name} = {value};").expect("a string grows");
        self
    }

    pub(crate) fn number(self, name: &str, value: u32) -> Self {
        self.constant("sg::u32", name, value)
    }

    pub(crate) fn flag(self, name: &str, value: bool) -> Self {
        self.constant("bool", name, value)
    }

    pub(crate) fn dtype(self, name: &str, value: crate::DType) -> Self {
        self.device_type(name, if value == crate::DType::Bool { "boolean" } else { value.name() })
    }

    /// By its name in `sg::Type`.
    pub(crate) fn device_type(self, name: &str, value: &str) -> Self {
        self.constant("sg::Type", name, format_args!("sg::Type::{value}"))
    }

    /// The header that defines its kernel.
    #[cfg(feature = "host-model")]
    pub(crate) fn header(&self) -> &'static str {
        self.header
    }

    /// The name of the struct that is its one argument.
    pub(crate) fn args(&self) -> &'static str {
        self.args
    }

    /// Of a block.
    pub fn threads(&self) -> u32 {
        self.warps * 32
    }

    /// The name of the entry point.
    pub fn entry(&self) -> String {
        format!("skinnygemm_{}", self.function)
    }

    /// The whole stub.
    pub fn text(&self) -> String {
        let Self { header, function, args, constants, resident_blocks, .. } = self;
        format!(
            "#include \"{header}\"\n#define SG_NAME {}\n\nstruct Config {{\n{constants}}};\n\n\
             SG_ENTRY(sg::{function}<Config>, sg::{args}, {}, {resident_blocks})\n",
            self.entry(),
            self.threads()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::HEADERS;

    /// No run has been seen to fail without it, so only the text can tell.
    #[test]
    fn stores_from_other_blocks_are_acquired_at_the_scope_of_the_cluster() {
        let (_, text) = HEADERS.iter().find(|(name, _)| *name == "arch/nvidia.h").unwrap();
        let body = |function: &str| text.split_once(function).unwrap().1.split_once("\n}\n").unwrap().0;
        assert!(body("void await_mailbox(").contains("has_arrived("));
        assert!(body("bool has_arrived(").contains("mbarrier.try_wait.parity.acquire.cluster"));
    }
}
