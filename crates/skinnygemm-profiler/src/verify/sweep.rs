//! From lists of values to problems. Lists that are given are crossed. Each of the others has defaults that take turns.

use fastrand::Rng;
use skinnygemm::internal::planning::Signature;
use skinnygemm::{DType, Error, ErrorKind, Format, Result};

use super::{Data, Layout, Op, Options, Problem};
use crate::conformance::matrix::{FORMATS, INPUTS, OUTPUTS};
use crate::conformance::reductions::{self, Axis};
use crate::data::wide_type;

const BATCHES: [usize; 7] = [1, 2, 3, 8, 16, 17, 70];
const ROWS: [usize; 4] = [16, 38, 96, 272];
/// Each is long enough for a row to hold every code of a byte.
const COLUMNS: [usize; 4] = [256, 389, 1024, 2064];
const OPTIONS: [&str; 18] = [
    "none",
    "borrowed",
    "bias+borrowed",
    "scales+borrowed",
    "row-scales+bias",
    "x-g128",
    "x-g32+borrowed",
    "fused",
    "relu+bias",
    "gelu+fused+borrowed",
    "swiglu",
    "normed",
    "geglu_tanh+bias+invariant",
    "quantize-x=int8-g128",
    "quantize-x=fp8+silu",
    "gated+interleaved+bias",
    "top2-of-5+swiglu",
    "top3-of-8-has-4-pairs-sum+bias+fused",
];
const QUANTIZERS: u64 = 64;

/// What `verify` was asked for. An empty list is one that was not given.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the fields are the command's options")]
pub struct Sweep {
    pub m: Vec<usize>,
    pub n: Vec<usize>,
    pub k: Vec<usize>,
    pub formats: Vec<Format>,
    pub dtypes: Vec<DType>,
    pub out_dtypes: Vec<DType>,
    pub options: Vec<Options>,
    pub layouts: Vec<Layout>,
    pub data: Vec<Data>,
    pub axes: Vec<Axis>,
    pub seed: Option<u64>,
    /// The most problems of one operation.
    pub limit: usize,
}

/// The place of one problem among all, which it spends on choosing its values.
struct Picker {
    rest: usize,
    /// The product of the lengths of the crossed lists so far.
    count: f64,
    rounds: usize,
    /// The values of the first list, and the place of this problem among them.
    turns: usize,
    turn: usize,
    /// The longest list of defaults that take turns.
    longest: usize,
    /// Sets the turns of one list apart from the next.
    salt: u64,
}

impl Picker {
    /// Every value meets every value of the other crossed lists.
    fn cross<T: Copy>(&mut self, given: &[T], defaults: &[T]) -> T {
        let values = if given.is_empty() { defaults } else { given };
        let place = self.rest % values.len();
        (self.rest, self.count) = (self.rest / values.len(), self.count * values.len() as f64);
        values[place]
    }

    /// The first list. It is gone through as often as it takes for every default of the others to have a turn.
    fn first<T: Copy>(&mut self, given: &[T], defaults: &[T]) -> T {
        let values = if given.is_empty() { defaults } else { given };
        self.turns = values.len() * self.rounds;
        (self.turn, self.rest, self.count) = (self.rest % self.turns, self.rest / self.turns, self.turns as f64);
        self.salt = self.rest as u64 * 16;
        values[self.turn % values.len()]
    }

    /// Defaults come in shuffled rounds, so that each is met, and with ever other companions.
    fn take<T: Copy>(&mut self, given: &[T], defaults: &[T]) -> T {
        if !given.is_empty() {
            return self.cross(given, &[]);
        }
        (self.longest, self.salt) = (self.longest.max(defaults.len()), self.salt + 1);
        let mut round = defaults.to_vec();
        Rng::with_seed(self.salt << 32 | (self.turn / defaults.len()) as u64).shuffle(&mut round);
        round[self.turn % defaults.len()]
    }
}

impl Sweep {
    fn expand(&self, make: impl Fn(&mut Picker) -> Problem) -> Result<Vec<(Problem, u64)>> {
        let picker = |rest, rounds| Picker { rest, count: 1.0, rounds, turns: 1, turn: 0, longest: 1, salt: 0 };
        let mut probe = picker(0, 1);
        make(&mut probe);
        let rounds = probe.longest.div_ceil(probe.turns);
        let count = probe.count * rounds as f64;
        if count > self.limit as f64 {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                format!("that makes {count} problems, and the limit is {}", self.limit),
            ));
        }
        Ok((0..count as usize).map(|i| (make(&mut picker(i, rounds)), self.seed.unwrap_or(0))).collect())
    }

    fn linear(&self) -> Result<Vec<(Problem, u64)>> {
        let formats: Vec<Format> = FORMATS.into_iter().chain(["f32"]).map(str::parse).collect::<Result<_>>()?;
        let defaults: Vec<Options> = OPTIONS.into_iter().map(str::parse).collect::<Result<_>>()?;
        self.expand(|pick| {
            let format = pick.first(&self.formats, &formats);
            let data = pick.cross(&self.data, &Data::ALL);
            let sizes = [pick.take(&self.m, &BATCHES), pick.take(&self.n, &ROWS), pick.take(&self.k, &COLUMNS)];
            // A narrow result would hide an extreme value, by overflow or underflow.
            let outs = if [Data::Tiny, Data::Huge].contains(&data) { [DType::F32; 7] } else { OUTPUTS };
            let types = [
                pick.take(&self.dtypes, &INPUTS),
                pick.take(&self.out_dtypes, &[&outs[..], &[DType::F32; 5]].concat()),
            ];
            let (mut options, layout) = (pick.take(&self.options, &defaults), pick.take(&self.layouts, &Layout::ALL));
            // A default gives way where it does not apply.
            if self.options.is_empty() {
                let signature = Signature { traits: options.traits, ..Signature::new(sizes, types, format) };
                options.traits.borrowed = signature.borrowed_type().is_some();
                options.traits.routes.take_if(|_| types[1].size() == 1);
                if sizes[1] % 2 == 1 {
                    (options.traits.gated, options.traits.interleaved) = (false, false);
                }
                options.traits.normed &= types[0].size() > 1;
                options.quantize_x.take_if(|_| types[0].size() == 1);
                options =
                    if sizes[1] % 2 == 1 && options.activation().is_some() { options.traits.into() } else { options };
            }
            Problem::Linear { sizes, types, format, options, layout, data }
        })
    }

    /// Each problem of an operation, with its seed.
    pub fn problems(&self, op: Op) -> Result<Vec<(Problem, u64)>> {
        let (all, has_shape): (Vec<_>, _) = (DType::all().collect(), !self.m.is_empty() || !self.k.is_empty());
        match op {
            Op::Linear => self.linear(),
            Op::Quantize => Ok(self
                .seed
                .map_or(0..=QUANTIZERS - 1, |seed| seed..=seed)
                .map(|seed| (Problem::Quantize, seed))
                .collect()),
            Op::Cast => self.expand(|pick| {
                let types = [pick.first(&self.dtypes, &all), pick.cross(&self.out_dtypes, &all)];
                let shape = has_shape.then(|| [pick.take(&self.m, &BATCHES), pick.take(&self.k, &COLUMNS)]);
                Problem::Cast { shape, types, layout: pick.take(&self.layouts, &Layout::ALL) }
            }),
            Op::Reduce(_) => self.expand(|pick| {
                let dtype = pick.first(&self.dtypes, &reductions::INPUTS);
                let (kind, data) = (pick.cross(&op.kinds(), &[]), pick.cross(&self.data, &Data::ALL));
                let types = [dtype, pick.take(&self.out_dtypes, &[wide_type(dtype), DType::F32])];
                let shape = [pick.take(&self.m, &[1, 17, 300]), pick.take(&self.k, &COLUMNS)];
                let (axis, layout) = (pick.take(&self.axes, &Axis::ALL), pick.take(&self.layouts, &Layout::ALL));
                Problem::Reduce { kind, axis, shape, types, layout, data }
            }),
        }
    }

    /// Calls that a model or a list of shapes has settled, with the strides and data that are given or else plain ones.
    pub fn of_signatures(&self, signatures: &[Signature]) -> Result<Vec<(Problem, u64)>> {
        self.expand(|pick| {
            let Signature { sizes, dtype, out_dtype, format, traits } = pick.first(signatures, &[]);
            let (layout, data) =
                (pick.cross(&self.layouts, &Layout::ALL[..1]), pick.cross(&self.data, &[Data::Normal]));
            Problem::Linear { sizes, types: [dtype, out_dtype], format, options: traits.into(), layout, data }
        })
    }
}
