//! The tuning table: which configuration a card should use for a range of M.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use super::append::append;
use super::cell::Line;
use super::migration::from_version_1;
use super::sheet::{in_file, read_sheet};
use crate::error::{Result, ensure, error, quote};
use crate::ops::Signature;
use crate::target::Target;

const VERSION: usize = 2;
/// The columns that count, and then those that are for people.
const COLUMNS: [&str; 17] = [
    "version",
    "target",
    "multiprocessors",
    "n",
    "k",
    "dtype",
    "out_dtype",
    "format",
    "options",
    "m_from",
    "m_to",
    "kernel",
    "config",
    "us",
    "rule_us",
    "device",
    "release",
];
const REQUIRED: &[&str] = COLUMNS.split_at(13).0;
/// The kernel of a row where nothing beat the rule.
const RULE: &str = "rule";
/// Of the rows that nearly fit a call, this many are explained.
const MOST_REASONS: usize = 3;

/// A row.
#[derive(Clone, Debug)]
pub struct Entry {
    /// By name, as a later release may know more of them.
    target: String,
    /// `None` for any number.
    multiprocessors: Option<usize>,
    /// With an M of 0.
    signature: Signature,
    batches: RangeInclusive<usize>,
    /// As the `kernel` option. `None` leaves the choice to the rule.
    pub kernel: Option<String>,
    /// The file and the line.
    pub(crate) place: String,
}

/// What a new row says for people.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "they are the columns")]
pub struct Timing {
    pub us: f64,
    pub rule_us: f64,
    pub device: String,
}

fn without_m(signature: &Signature) -> Signature {
    Signature { sizes: [0, signature.sizes[1], signature.sizes[2]], ..*signature }
}

fn multiprocessors_of(target: &Target) -> Option<usize> {
    target.is_gpu().then(|| target.multiprocessors() as usize)
}

impl Entry {
    /// A row for the calls like `signature` whose M is in `batches`.
    pub fn new(target: &Target, signature: &Signature, batches: RangeInclusive<usize>, kernel: Option<String>) -> Self {
        let (multiprocessors, signature) = (multiprocessors_of(target), without_m(signature));
        Self { target: target.to_string(), multiprocessors, signature, batches, kernel, place: String::new() }
    }

    fn parse(line: &Line<'_>, path: &Path) -> Result<Self> {
        let version = line.check_version(VERSION)?;
        let size = |column| line.required(column, Line::size);
        let (from, to) = (size("m_from")?, size("m_to")?);
        ensure!(from <= to, InvalidArgument, "m_from is {from}, which is more than m_to, {to}");
        let signature = Signature {
            sizes: [0, size("n")?, size("k")?],
            dtype: line.required("dtype", Line::parsed)?,
            out_dtype: line.required("out_dtype", Line::parsed)?,
            format: line.required("format", Line::parsed)?,
            traits: line.parsed("options")?.unwrap_or_default(),
        };
        let (target, name) =
            (line.required("target", Line::text)?, line.required("kernel", Line::text)?.to_lowercase());
        let target = target.parse().map_or_else(|_| quote(target), |target: Target| target.to_string());
        let config = line.text("config")?.unwrap_or_default().to_lowercase();
        // A cell may also hold the whole `kernel` option, with its colon and commas.
        let (name, inline) = name.split_once(':').unwrap_or((&name, ""));
        let pairs: Vec<_> = [inline, &config]
            .into_iter()
            .flat_map(|it| it.split(|c: char| c == ',' || c.is_whitespace()))
            .filter(|it| !it.is_empty())
            .collect();
        let config =
            if version == 1 { from_version_1(name, &pairs, &target, &signature).join(",") } else { pairs.join(",") };
        let kernel = if config.is_empty() { name.into() } else { format!("{name}:{config}") };
        Ok(Self {
            target,
            multiprocessors: line.size("multiprocessors")?,
            signature: signature.canonical()?,
            batches: from..=to,
            kernel: (kernel != RULE).then_some(kernel),
            place: format!("line {} of {path:?}", line.number),
        })
    }

    /// What sets the row apart from a call of the same N and K.
    fn differences(&self, call: &Signature, target: &Target) -> Vec<String> {
        let (own, m, count) = (&self.signature, call.sizes[0], multiprocessors_of(target));
        let pairs = [
            ("", self.target.clone(), target.to_string()),
            ("x in ", own.dtype.to_string(), call.dtype.to_string()),
            ("a result in ", own.out_dtype.to_string(), call.out_dtype.to_string()),
            ("a weight in ", own.format_name(), call.format_name()),
            ("the options ", own.traits.to_string(), call.traits.to_string()),
        ];
        let differing = pairs.into_iter().filter(|(_, own, other)| own != other);
        let mut found: Vec<_> = differing.map(|(what, own, other)| format!("{what}{own}, not {other}")).collect();
        let sizes = self.multiprocessors.zip(count).filter(|(own, count)| own != count);
        found.extend(sizes.map(|(own, count)| format!("a card with {own} multiprocessors, not {count}")));
        let (from, to) = (self.batches.start(), self.batches.end());
        found.extend((!self.batches.contains(&m)).then(|| format!("M from {from} to {to}, not {m}")));
        found
    }

    fn fits(&self, call: &Signature, target: &Target) -> bool {
        self.signature == without_m(call)
            && self.batches.contains(&call.sizes[0])
            && self.differences(call, target).is_empty()
    }

    /// Adds the row to a table, which is made if need be. It is on the disk when this returns.
    pub fn append_to(&self, path: &Path, timing: &Timing) -> Result<()> {
        let Signature { sizes: [_, n, k], dtype, out_dtype, traits, .. } = self.signature;
        let kernel = self.kernel.as_deref().unwrap_or(RULE);
        let (name, config) = kernel.split_once(':').unwrap_or((kernel, ""));
        let values = [
            VERSION.to_string(),
            self.target.clone(),
            self.multiprocessors.map_or(String::new(), |count| count.to_string()),
            n.to_string(),
            k.to_string(),
            dtype.to_string(),
            out_dtype.to_string(),
            self.signature.format_name(),
            traits.to_string(),
            self.batches.start().to_string(),
            self.batches.end().to_string(),
            name.into(),
            config.replace(',', " "),
            format!("{:.2}", timing.us),
            format!("{:.2}", timing.rule_us),
            timing.device.clone(),
            format!("v{}", env!("CARGO_PKG_VERSION")),
        ];
        let file = append(path, REQUIRED, &COLUMNS.into_iter().zip(values).collect::<Vec<_>>(), true)?;
        file.sync_data().map_err(|cause| in_file(path)(error!(InvalidArgument, "cannot add a row: {cause}")))
    }
}

/// The rows of some files.
#[derive(Debug, Default)]
pub struct Table {
    paths: Vec<PathBuf>,
    /// By N and K, in the order of the files.
    entries: FxHashMap<[usize; 2], Vec<Entry>>,
}

impl Table {
    /// Reads each file.
    pub fn read(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut table = Self { paths: paths.into_iter().map(|path| path.as_ref().into()).collect(), ..Self::default() };
        for path in &table.paths {
            for entry in read_sheet(path, REQUIRED, |line| Entry::parse(line, path))? {
                let [_, n, k] = entry.signature.sizes;
                table.entries.entry([n, k]).or_default().push(entry);
            }
        }
        Ok(table)
    }

    /// Reads a file that rows are to be added to. It is made if need be.
    pub fn open(path: &Path) -> Result<Self> {
        append(path, REQUIRED, &COLUMNS.map(|name| (name, String::new())), false).and_then(|_| Self::read([path]))
    }

    pub(super) fn len(&self) -> usize {
        self.entries.values().map(Vec::len).sum()
    }

    fn of_shape(&self, call: &Signature) -> &[Entry] {
        self.entries.get(&call.sizes[1..]).map_or(&[], Vec::as_slice)
    }

    /// Of the rows that fit, the one with the narrowest range of M, and then the last.
    pub fn find(&self, call: &Signature, target: &Target) -> Option<&Entry> {
        let fitting = self.of_shape(call).iter().rev().filter(|entry| entry.fits(call, target));
        fitting.min_by_key(|entry| entry.batches.end() - entry.batches.start())
    }

    /// Why no row fits. Empty where no table was asked for.
    pub(crate) fn reasons(&self, call: &Signature, target: &Target) -> Vec<String> {
        let rows = self.of_shape(call).iter().map(|entry| (entry.differences(call, target), entry));
        let (mut rows, [m, n, k]) = (rows.collect::<Vec<_>>(), call.sizes);
        if rows.is_empty() {
            return self.paths.iter().map(|path| format!("{path:?} has no row for N = {n}, K = {k}")).collect();
        }
        let distance = |entry: &Entry| m.abs_diff(m.clamp(*entry.batches.start(), *entry.batches.end()));
        rows.sort_by_key(|(differences, entry)| (distance(entry) > 0, differences.len(), distance(entry)));
        let reason =
            |(differences, entry): &(Vec<_>, &Entry)| format!("{} is for {}", entry.place, differences.join("; "));
        let nearest = rows.iter().take_while(|row| distance(row.1) == distance(rows[0].1));
        nearest.take(MOST_REASONS).map(reason).collect()
    }
}
