//! The problems of `skinnygemm verify`. Each is said by a few words, so that one command repeats it.

mod sweep;
mod words;

use skinnygemm::internal::planning::{self, Routes, Signature};
use skinnygemm::{Activation, Convert, DType, Device, Format, Plan, Result, Tensor};
pub use sweep::Sweep;
pub use words::{Data, Layout, Op, Options};

use crate::conformance::experts::{self, Choices, ExpertCase};
use crate::conformance::reductions::{self, Axis, Kind};
use crate::conformance::{self, Arrangement, Bias, Case, Exam, Fill, Multiplier, Norm, Verdict, conversions};
use crate::data::wide_type;
use crate::memory::Need;

/// One call.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields are the command's options")]
pub enum Problem {
    Linear {
        sizes: [usize; 3],
        types: [DType; 2],
        format: Format,
        options: Options,
        layout: Layout,
        data: Data,
    },
    /// Without a shape, it has one that holds every pattern.
    Cast {
        shape: Option<[usize; 2]>,
        types: [DType; 2],
        layout: Layout,
    },
    Reduce {
        kind: Kind,
        axis: Axis,
        shape: [usize; 2],
        types: [DType; 2],
        layout: Layout,
        data: Data,
    },
    /// A quantizer whose types, scales and strides all follow from the seed.
    Quantize,
}

/// Deviations of x and the weight at opposite ends of their ranges, so that the products stay within f32.
fn fill(data: Data, dtype: DType, format: Format) -> Fill {
    let weight_type = format.dense_type().or(planning::format_for(format, dtype).scale_type());
    let is_wide = weight_type.is_some_and(|it| [DType::F32, DType::BF16, DType::E8M0].contains(&it));
    let (is_half, is_byte) = (dtype == DType::F16, dtype.size() == 1);
    let (x, weight) = match data {
        Data::Integers => return Fill::Integers,
        Data::Nan if dtype.is_float() => return Fill::LastTokenNan,
        Data::Tiny => (
            if is_half { 1e-6 } else { 1e-39 },
            if !is_wide {
                100.0
            } else if is_half || is_byte {
                1e5
            } else {
                1e30
            },
        ),
        Data::Huge => (
            if is_half { 1e3 } else { 1e30 },
            if !is_wide {
                1e-6
            } else if is_half || is_byte {
                1e-9
            } else {
                1e-39
            },
        ),
        _ => (1.0, 0.02),
    };
    Fill::Random { x: if is_byte { 1.0 } else { x }, weight }
}

impl Problem {
    fn signature(&self) -> Option<Signature> {
        let Problem::Linear { sizes, types, format, options, .. } = *self else { return None };
        Some(Signature { traits: options.traits, ..Signature::new(sizes, types, format) })
    }

    fn case(signature: Signature, options: Options, layout: Layout, data: Data, seed: u64) -> Case {
        let Signature { sizes: [m, n, k], dtype, out_dtype, format, traits } = signature;
        let addend = |shape| Bias { dtype: wide_type(dtype), shape, arrangement: layout.1 };
        let rows = traits.row_scales.then_some(Multiplier::Rows(DType::F32));
        let multiplier = rows.or(traits.scales.then_some(Multiplier::Single(DType::F32)));
        // Rounded activations have no one right sum.
        let is_exact = matches!(data, Data::Integers | Data::Nan);
        let mut case = Case {
            out_dtype,
            borrowed: traits.borrowed.then_some(layout.1),
            borrowed_type: signature.borrowed_type(),
            bias: traits.bias.then(|| addend(vec![n])),
            x_scale: traits.x_group.map(|size| Multiplier::Groups(DType::F32, size)).or(multiplier),
            weight_scale: multiplier.filter(|_| traits.borrowed),
            out_scale: rows.map(|_| Multiplier::Number),
            rms_norm: traits.normed.then_some(Norm { dtype, arrangement: layout.1, eps: 1e-6 }),
            quantize_x: options.quantize_x,
            activation: options.activation(),
            batch_invariant: traits.invariant,
            x: layout.1,
            out: Arrangement { broadcast: 0, ..layout.1 },
            fill: fill(if is_exact && options.quantize_x.is_some() { Data::Normal } else { data }, dtype, format),
            every_code: data == Data::Codes,
            seed,
            ..Case::new([m, n, k], dtype, &format.to_string())
        };
        case.residual = traits.fused.then(|| addend(vec![m, case.outputs()]));
        case
    }

    /// The same call on a stack, with random values. A sum gets a small first projection, which makes its x.
    fn on_experts(plain: Case, routes: Routes, layout: Layout) -> Result<ExpertCase> {
        const FIRST_K: usize = 128;
        let groups = plain.x_group().map_or(String::new(), |size| format!("-g{size}"));
        let codes = if plain.dtype == DType::I8 { "int8" } else { plain.dtype.name() };
        let quantize_x =
            (plain.dtype.size() == 1).then(|| format!("{codes}{groups}").parse()).transpose()?.or(plain.quantize_x);
        let (down, fill) = (routes.summed.then_some(plain.n), Fill::Random { x: 1.0, weight: 0.02 });
        let mut first = Case { dtype: wide_type(plain.dtype), quantize_x, fill, every_code: false, ..plain };
        if routes.summed {
            (first.n, first.k, first.activation) = (first.k, FIRST_K, Some(Activation::Gelu));
        }
        Ok(ExpertCase {
            first,
            experts: routes.experts as usize,
            top_k: routes.top_k as usize,
            down,
            x_per_pair: routes.x_per_pair && !routes.summed,
            choices: Choices::Wild,
            ids: (DType::I64, layout.1),
            weights: (DType::F32, layout.1),
            mapped: (routes.choices > routes.experts).then_some(routes.choices as usize),
            on_input: false,
        })
    }

    /// A verdict on each kernel that `exam` is about.
    pub fn examine(&self, exam: Exam, seed: u64) -> Vec<Verdict> {
        let work = |exam: &mut Exam| match *self {
            Problem::Linear { options, layout, data, .. } => {
                let signature = self.signature().expect("it is linear");
                signature.canonical()?;
                let case = Self::case(signature, options, layout, data, seed);
                match signature.traits.routes {
                    Some(routes) => experts::examine(&Self::on_experts(case, routes, layout)?, exam),
                    None => conformance::examine(&case, exam),
                }
            }
            Problem::Cast { shape, types, layout } => conversions::cast(types, shape, layout.1, seed, exam),
            Problem::Reduce { kind, axis, shape, types, layout, data } => {
                reductions::of_matrix((kind, axis), shape, types, layout.1, seed, exam, |rng, i| {
                    data.value(types[0], rng, i)
                })
            }
            Problem::Quantize if seed.is_multiple_of(4) => conversions::random_dynamic(seed, exam),
            Problem::Quantize => conversions::random(seed, exam),
        };
        exam.take(work).0
    }

    /// The plan of some call of this operation, which names its kernels.
    pub fn any_plan(&self, device: Device) -> Result<Plan> {
        let (types, one_value) = ([DType::F32; 2], || Tensor::zeros(DType::F32, &[1, 1], device));
        match self {
            Problem::Linear { .. } => {
                planning::Planner::new(device.target()?).explain(&Signature::new([1; 3], types, "f32".parse()?))
            }
            Problem::Reduce { .. } => Kind::Sum.of(one_value()?.view()).explain(None),
            Problem::Cast { .. } | Problem::Quantize => Convert::cast(&one_value()?, DType::F32).explain(None),
        }
    }

    /// Its memory.
    pub fn need(&self) -> Need {
        match *self {
            Problem::Linear { .. } => Need::linear(&self.signature().expect("it is linear")),
            Problem::Cast { shape: Some(shape), .. } | Problem::Reduce { shape, .. } => Need::elements(shape),
            _ => Need::elements([1, 1 << 20]),
        }
    }

    /// The options of `skinnygemm verify` that say it, without their dashes.
    pub fn words(&self) -> Vec<(&'static str, String)> {
        let sized = |names: &[&'static str], sizes: &[usize]| -> Vec<_> {
            names.iter().zip(sizes).map(|(&name, size)| (name, size.to_string())).collect()
        };
        let typed = |[x, out]: [DType; 2], layout: Layout| {
            vec![("dtype", x.to_string()), ("out-dtype", out.to_string()), ("strides", layout.to_string())]
        };
        match *self {
            Problem::Linear { sizes, types, format, options, layout, data } => {
                let rest =
                    vec![("format", format.to_string()), ("options", options.to_string()), ("data", data.to_string())];
                [vec![("op", "linear".into())], sized(&["m", "n", "k"], &sizes), typed(types, layout), rest].concat()
            }
            Problem::Cast { shape, types, layout } => [
                vec![("op", "cast".into())],
                sized(&["m", "k"], shape.as_ref().map_or(&[], |it| it)),
                typed(types, layout),
            ]
            .concat(),
            Problem::Reduce { kind, axis, shape, types, layout, data } => {
                let rest = vec![("axis", axis.to_string()), ("data", data.to_string())];
                [vec![("op", kind.to_string())], sized(&["m", "k"], &shape), typed(types, layout), rest].concat()
            }
            Problem::Quantize => vec![("op", "quantize".into())],
        }
    }
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.words().iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" "))
    }
}
