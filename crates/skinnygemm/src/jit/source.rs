//! The text that a compiler is given.

use std::fmt::{Display, Write};

macro_rules! embed {
    ($($path:literal,)*) => { &[$(($path, include_str!(concat!("../../kernels/", $path))),)*] };
}

/// Every file under `kernels/`, by the name that includes it.
pub(crate) const HEADERS: &[(&str, &str)] = embed![
    "arch/amd/core.h",
    "arch/amd/mma.h",
    "arch/amd/numbers.h",
    "arch/amd/hopper.h",
    "arch/arch.h",
    "arch/feeding.h",
    "arch/host/core.h",
    "arch/host/amd.h",
    "arch/host_feeding.h",
    "arch/host/fibers.h",
    "arch/host/numbers.h",
    "arch/host/nvidia.h",
    "arch/host/scheduler.h",
    "arch/host/hopper.h",
    "arch/nvidia/core.h",
    "arch/nvidia_feeding.h",
    "arch/nvidia/hopper.h",
    "arch/hopper.h",
    "common/casts.h",
    "epilogue/epilogue.h",
    "common/numbers.h",
    "common/operands.h",
    "format/packed.h",
    "common/walk.h",
    "convert/convert.h",
    "convert/gather.h",
    "format/dequantizer.h",
    "pipeline/dense_loader.h",
    "pipeline/packed_loader.h",
    "pipeline/mma_skinny.h",
    "epilogue/split_k.h",
    "pipeline/rows.h",
    "gemm/skinny.h",
    "pipeline/x_loader.h",
    "gemm/warp_specialized.h",
    "pipeline/producer.h",
    "pipeline/stages.h",
    "fed/weights.h",
    "pipeline/consumers.h",
    "epilogue/tma_store.h",
    "gemm/generic.h",
    "gemm/panels.h",
    "format/reader.h",
    "measure/read.h",
    "reduce/fold.h",
    "reduce/reduce.h",
    "epilogue/staged.h",
    "gemm/simt.h",
    "tile/group_engine.h",
    "pipeline/wgmma.h",
    "pipeline/scheduler.h",
    "pipeline/step.h",
    "gemm/multistage.h",
    "pipeline/mma_sync.h",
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
        Self { warps: self.warps + warps, ..self }.number("kProducerWarps", warps)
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
        let (_, text) = HEADERS.iter().find(|(name, _)| *name == "arch/nvidia/core.h").unwrap();
        let body = |function: &str| text.split_once(function).unwrap().1.split_once("\n}\n").unwrap().0;
        assert!(body("void mbarrier_wait_cluster(").contains("mbarrier_try_wait_cluster("));
        assert!(body("bool mbarrier_try_wait_cluster(").contains("mbarrier.try_wait.parity.acquire.cluster"));
    }
}
