//! The linear calls that the arguments come to.

use std::collections::HashMap;
use std::env;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use skinnygemm::internal::planning::{self, Signature, Traits};
use skinnygemm::{DType, Device, View, Weight};
use skinnygemm_profiler::bench::{self, LAYER_SHAPES};
use skinnygemm_profiler::data::wide_type;

use crate::model::{self, Kind, Layers};
use crate::outcome::{Failure, Outcome, inert, note};
use crate::problems::Problems;
use crate::shapes::{Listed, read_shapes};
use crate::sizes::{flatten, listed};

/// Calls that differ only in M.
pub struct Group {
    /// The model's layers that make these calls.
    layers: Layers,
    /// What the layers of one model have in common with other groups, which are added up together.
    pub variant: String,
    pub calls: Vec<Signature>,
}

impl Group {
    pub fn name(&self) -> Option<&str> {
        self.layers.names.first().map(String::as_str)
    }

    pub fn count(&self) -> usize {
        self.layers.names.len().max(1)
    }

    /// For a terminal. Empty without a model.
    pub fn label(&self) -> String {
        let others = if self.count() > 1 { format!(" and {} more", self.count() - 1) } else { String::new() };
        self.name().map_or(String::new(), |name| inert(name) + &others)
    }

    /// The model's own values if there is a model, or else random ones.
    fn weight(&self) -> Outcome<Weight> {
        let Signature { sizes: [_, n, k], dtype, format, .. } = self.calls[0];
        let Some(layer) = &self.layers.first else { return Ok(bench::random_weight(n, k, format, dtype)?) };
        let quantized = match layer.floats()? {
            _ if format == layer.format()? => {
                layer.warning()?.iter().for_each(|warning| note(format_args!("warning: {warning}")));
                return Ok(layer.weight(Device::Cpu)?);
            }
            Some(floats) => Weight::quantize(floats, format),
            None => Weight::quantize(View::new(&layer.weight(Device::Cpu)?.dequantize()?, &layer.shape())?, format),
        };
        quantized.map_err(|cause| Failure::input(format!("{:?}: {cause}", layer.name())))
    }

    /// With its cold copies on `device`.
    pub fn layer(&self, device: Device) -> Outcome<bench::Layer> {
        if let Some(routes) = self.calls[0].traits.routes {
            return Ok(bench::Layer::of_experts(&self.calls[0], routes, device)?);
        }
        Ok(bench::Layer::new(&self.weight()?, self.calls[0].borrowed_type(), device)?)
    }
}

/// A shape, with what its source says of the rest.
struct Source {
    listed: Listed,
    layers: Layers,
    /// The type that a weight is quantized from, if not that of x.
    array_type: Option<DType>,
}

impl Source {
    fn bare([n, k]: [usize; 2]) -> Self {
        let (m, dtype, out_dtype, format, packed) = Default::default();
        Self::of(Listed { line: 0, m, n, k, dtype, out_dtype, format, traits: Traits::default(), packed })
    }

    fn of(listed: Listed) -> Self {
        Self { listed, layers: Layers::default(), array_type: None }
    }

    fn of_model((Kind { shape, format, traits }, layers): (Kind, Layers)) -> Self {
        let listed = Listed { format: Some(format), traits, ..Self::bare(shape).listed };
        Self { listed, layers, array_type: format.dense_type() }
    }

    /// A model's experts keep their routing, gate and bias, whichever options are asked for.
    fn traits(&self, asked: Traits) -> Traits {
        match self.listed.traits {
            Traits { routes: routes @ Some(_), gated, interleaved, bias, .. } if !self.layers.names.is_empty() => {
                Traits { routes, gated, interleaved, bias: bias || asked.bias, ..asked }
            }
            _ => asked,
        }
    }
}

/// A file of problems may stand where a model does.
fn is_list(path: &Path) -> bool {
    let mut start = [0; 10];
    let is_recorded =
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *b"version,m,";
    is_recorded
        || path.extension().is_some_and(|it| ["csv", "tsv", "txt"].iter().any(|known| it.eq_ignore_ascii_case(known)))
}

fn model_sources(model: &Path) -> Outcome<Vec<Source>> {
    let mut sources: Vec<_> = model::kinds(model)?.into_iter().map(Source::of_model).collect();
    if sources.iter().all(|source| source.array_type.is_some()) {
        sources.iter_mut().for_each(|source| source.listed.format = None);
    }
    Ok(sources)
}

/// What was given, or else the one default.
fn or<T: Copy>(given: &[T], default: T) -> Vec<T> {
    if given.is_empty() { vec![default] } else { given.into() }
}

impl Problems {
    fn list_path(&self) -> Option<&Path> {
        self.shapes.as_deref().or(self.model.as_deref().filter(|path| is_list(path)))
    }

    /// Every file that the problems and their plans come from.
    pub fn inputs(&self) -> Outcome<Vec<PathBuf>> {
        let mut files = match (self.list_path(), &self.model) {
            (None, Some(model)) => skinnygemm_checkpoint::load(model)?.files(),
            (list, _) => list.map(PathBuf::from).into_iter().collect(),
        };
        files.extend(env::split_paths(&env::var_os("SKINNYGEMM_TUNED").unwrap_or_default()));
        Ok(files)
    }

    fn sources(&self, check_count: impl Fn(usize) -> Outcome) -> Outcome<Vec<Source>> {
        let (ns, ks) = (flatten(&self.n), flatten(&self.k));
        check_count(ns.len().saturating_mul(ks.len()))?;
        Ok(match (self.list_path(), &self.model) {
            (Some(path), _) => read_shapes(path)?.into_iter().map(Source::of).collect(),
            (_, Some(model)) => model_sources(model)?,
            _ if ks.is_empty() => LAYER_SHAPES.map(Source::bare).into(),
            _ if ns.is_empty() => return Err(Failure::input("a linear layer needs --n beside --k")),
            _ => ns.iter().flat_map(|&n| ks.iter().map(move |&k| Source::bare([n, k]))).collect(),
        })
    }

    /// The calls of a source at M = 0, each with its variant. An option replaces what a file says.
    fn variants(&self, source: &Source, given_traits: &[Traits]) -> Outcome<Vec<(Signature, String)>> {
        let (Source { listed, layers, array_type }, mut found) = (source, Vec::new());
        for dtype in or(&self.dtype, listed.dtype.unwrap_or(DType::BF16)) {
            // AITER's lists have no format: the weight has the type of x.
            let is_like_x = listed.format.is_none() && (listed.dtype.is_some() || listed.packed.is_some());
            let like_x = if dtype == DType::I8 { "int8" } else { dtype.name() }.parse().ok().filter(|_| is_like_x);
            let own = listed.format.or(like_x).map_or_else(|| "int4".parse(), Ok)?;
            for format in or(&self.format, own) {
                let is_plain = if is_like_x { listed.packed != Some(true) } else { listed.traits.borrowed };
                let of_list = Traits { borrowed: is_plain && format == own, ..listed.traits };
                for traits in or(given_traits, if layers.names.is_empty() { of_list } else { Traits::default() }) {
                    for out_dtype in or(&self.out_dtype, listed.out_dtype.unwrap_or(wide_type(dtype))) {
                        let name = if self.format.is_empty() && listed.format.is_some() {
                            "as stored".into()
                        } else {
                            format.to_string()
                        };
                        let options = if traits == Traits::default() { String::new() } else { format!(", {traits}") };
                        let format = planning::format_for(format, array_type.unwrap_or(wide_type(dtype)));
                        let (sizes, traits) = ([0, listed.n, listed.k], source.traits(traits));
                        let signature = Signature { sizes, dtype, out_dtype, format, traits };
                        found.push((signature, format!("{dtype} × {name} → {out_dtype}{options}")));
                    }
                }
            }
        }
        Ok(found)
    }

    /// Each distinct call once. `limit` is the most of them.
    pub fn groups(&self, default_batches: &str, limit: usize) -> Outcome<Vec<Group>> {
        let check = |count: usize| match count {
            _ if count <= limit => Ok(()),
            _ => Err(Failure::input(format!("that makes {count} rows, and the limit is {limit}"))),
        };
        let traits: Vec<_> = self.options.iter().map(|options| options.only_traits()).collect::<Result<_, _>>()?;
        let lists = [self.format.len(), self.dtype.len(), self.out_dtype.len(), traits.len()];
        let variants = lists.into_iter().fold(1, |count: usize, len| count.saturating_mul(len.max(1)));
        let batches = if self.m.is_empty() { listed(default_batches) } else { flatten(&self.m) };
        let sources = self.sources(|shapes| check(shapes.saturating_mul(variants).saturating_mul(batches.len())))?;
        let batches_of =
            |source: &Source| source.listed.m.filter(|_| self.m.is_empty()).map_or(batches.clone(), |m| vec![m]);

        let (mut groups, mut places, mut seen) = (Vec::new(), HashMap::new(), std::collections::HashSet::new());
        for source in &sources {
            let batches = batches_of(source);
            check(variants.saturating_mul(batches.len()))?;
            for (signature, variant) in self.variants(source, &traits)? {
                let place = |cause| match self.list_path() {
                    Some(path) => Failure::input(format!("{path:?}: line {}: {cause}", source.listed.line)),
                    None => Failure::from(cause),
                };
                signature.canonical().map_err(place)?;
                let place = *places.entry((signature, source.layers.names.first())).or_insert(groups.len());
                if place == groups.len() {
                    groups.push(Group { layers: source.layers.clone(), variant, calls: Vec::new() });
                }
                let call = |&m: &usize| Signature { sizes: [m, source.listed.n, source.listed.k], ..signature };
                groups[place].calls.extend(batches.iter().filter(|&&m| seen.insert((place, m))).map(call));
                check(seen.len())?;
            }
        }
        Ok(groups)
    }
}
