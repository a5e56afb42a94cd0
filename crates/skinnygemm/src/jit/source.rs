//! The text that a compiler is given.

use super::constants::Constant;

macro_rules! embed {
    ($($path:literal,)*) => { &[$(($path, include_str!(concat!("../../kernels/", $path))),)*] };
}

/// Every file under `kernels/`, by the name that includes it.
pub(crate) const HEADERS: &[(&str, &str)] = embed![
    "arch/amd/core.h",
    "arch/amd/numbers.h",
    "arch/arch.h",
    "arch/hopper.h",
    "arch/host/amd.h",
    "arch/host/amd_waves.h",
    "arch/host/cluster.h",
    "arch/host/core.h",
    "arch/host/fibers.h",
    "arch/host/hopper.h",
    "arch/host/numbers.h",
    "arch/host/nvidia.h",
    "arch/host/scheduler.h",
    "arch/nvidia/cluster.h",
    "arch/nvidia/core.h",
    "arch/nvidia/hopper.h",
    "common/casts.h",
    "common/matrix.h",
    "common/norm.h",
    "common/numbers.h",
    "common/operands.h",
    "common/quantizer.h",
    "common/region.h",
    "common/routing.h",
    "common/walk.h",
    "convert/convert.h",
    "convert/gather.h",
    "convert/normalize.h",
    "convert/pack.h",
    "convert/search.h",
    "decoder/rotary.h",
    "decoder/top_k.h",
    "epilogue/amd/split_k.h",
    "epilogue/epilogue.h",
    "epilogue/expert_sum.h",
    "epilogue/split_k.h",
    "epilogue/staged.h",
    "epilogue/tma_store.h",
    "epilogue/usual.h",
    "experts/combine.h",
    "experts/permute.h",
    "experts/sort.h",
    "format/amd/dequantizer.h",
    "format/amd/packed.h",
    "format/codebook.h",
    "format/dequantizer.h",
    "format/packed.h",
    "format/reader.h",
    "gemm/amd/double_buffered.h",
    "gemm/amd/skinny.h",
    "gemm/config.h",
    "gemm/multistage.h",
    "gemm/panels.h",
    "gemm/simt.h",
    "gemm/skinny.h",
    "gemm/skinny_sum.h",
    "gemm/warp_specialized.h",
    "measure/read.h",
    "pipeline/amd/columns.h",
    "pipeline/amd/mainloop.h",
    "pipeline/amd/mma.h",
    "pipeline/amd/operands.h",
    "pipeline/amd/resident_x.h",
    "pipeline/amd/rows.h",
    "pipeline/amd/simt_loader.h",
    "pipeline/amd/weight_loader.h",
    "pipeline/amd/x_loader.h",
    "pipeline/mma_skinny.h",
    "pipeline/mma_sync.h",
    "pipeline/mma_wgmma.h",
    "pipeline/nf4_products.h",
    "pipeline/pairs.h",
    "pipeline/producer.h",
    "pipeline/prologue.h",
    "pipeline/resident_x.h",
    "pipeline/rows.h",
    "pipeline/scheduler.h",
    "pipeline/simt_loader.h",
    "pipeline/simt_step.h",
    "pipeline/weight_loader.h",
    "pipeline/weight_operands.h",
    "pipeline/x_loader.h",
    "pipeline/x_row.h",
    "reduce/fold.h",
    "reduce/reduce.h",
];

/// One instance of a kernel template.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    header: &'static str,
    function: &'static str,
    args: &'static str,
    constants: String,
    warps: u32,
    blocks_per_sm: u32,
}

impl Source {
    /// `function<Config>(const args&)` from `header`, in blocks of `warps` warps. `Config` is empty so far.
    pub(crate) fn new(header: &'static str, function: &'static str, args: &'static str, warps: u32) -> Self {
        Self { header, function, args, constants: String::new(), warps, blocks_per_sm: 1 }
    }

    /// Caps registers so that this many blocks fit a multiprocessor.
    pub(crate) fn blocks_per_sm(self, blocks_per_sm: u32) -> Self {
        Self { blocks_per_sm, ..self }
    }

    /// Adds the fields of a struct of constants to `Config`.
    pub(crate) fn with(mut self, constants: impl Constant) -> Self {
        constants.declare("", &mut self.constants);
        self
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

    /// The threads of a block.
    pub fn threads(&self) -> u32 {
        self.warps * 32
    }

    /// The name of the entry point.
    pub fn entry(&self) -> String {
        format!("skinnygemm_{}", self.function.trim_start_matches("amd::"))
    }

    /// The whole stub.
    pub fn text(&self) -> String {
        let Self { header, function, args, constants, blocks_per_sm, .. } = self;
        format!(
            "#include \"{header}\"\n#define SG_NAME {}\n\nstruct Config {{\n{constants}}};\n\n\
             SG_ENTRY(sg::{function}<Config>, sg::{args}, {}, {blocks_per_sm})\n",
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
        let (_, text) = HEADERS.iter().find(|(name, _)| *name == "arch/nvidia/cluster.h").unwrap();
        let body = |function: &str| text.split_once(function).unwrap().1.split_once("\n}\n").unwrap().0;
        assert!(body("void mbarrier_wait_cluster(").contains("mbarrier_try_wait_cluster("));
        assert!(body("bool mbarrier_try_wait_cluster(").contains("mbarrier.try_wait.parity.acquire.cluster"));
    }
}
