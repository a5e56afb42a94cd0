//! A tensor of a file, whatever the container.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::Arc;

use skinnygemm::{DType, View, source};

use crate::error::{Error, Result, quote, require};
use crate::limits::{MOST_BYTES_OF_NAMES, MOST_DIMENSIONS, MOST_NAME_BYTES, MOST_TENSORS};
use crate::mapped::Mapped;

/// What the bytes of a tensor stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Plain(DType),
    /// A type of the container's own, by its name.
    Other(&'static str),
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Kind::Plain(dtype) => dtype.name(),
            Kind::Other(name) => name,
        })
    }
}

/// The types of weights that have no scales.
pub(crate) const FLOATS: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::F64];

/// The types of scales that are plain floats.
pub(crate) const SCALE_FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// Bytes that stay valid and unchanged while this is held.
pub type SharedBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Its bytes lie within the file, and are as many as its kind and shape take.
#[derive(Clone)]
pub(crate) struct Tensor {
    pub name: Arc<str>,
    pub kind: Kind,
    pub shape: Vec<usize>,
    pub file: Arc<Mapped>,
    pub range: Range<usize>,
    /// The bytes, where there is no file or it holds them in another encoding. `range` then lies within these.
    pub decoded: Option<SharedBytes>,
}

/// The elements of a shape, unless they are too many to count.
pub(crate) fn count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))
}

/// The tensors of a model so far, and the bytes of their names.
#[derive(Default)]
pub(crate) struct Tally(usize, usize);

impl Tally {
    pub(crate) fn add(&mut self, tensor: &Tensor) -> Result<()> {
        *self = Self(self.0 + 1, self.1 + tensor.name.len());
        require!(tensor, self.0 <= MOST_TENSORS, "the model has more than the limit of {MOST_TENSORS} tensors");
        let fits = self.1 <= MOST_BYTES_OF_NAMES;
        require!(tensor, fits, "the model's names have more than the limit of {MOST_BYTES_OF_NAMES} bytes");
        Ok(())
    }
}

/// Refuses tensors of one file that share bytes.
pub(crate) fn check_disjoint<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Result<()> {
    let mut in_order: Vec<_> = tensors.filter(|tensor| !tensor.range.is_empty()).collect();
    in_order.sort_by_key(|tensor| tensor.range.start);
    for (before, tensor) in in_order.iter().zip(in_order.iter().skip(1)) {
        let (start, other) = (tensor.range.start, quote(&before.name));
        require!(tensor, before.range.end <= start, "the header puts it at byte {start}, where it overlaps {other}");
    }
    Ok(())
}

/// The tensors of a model, by name.
pub(crate) type Tensors = BTreeMap<Arc<str>, Tensor>;

impl Tensor {
    pub(crate) fn error(&self, cause: impl Display) -> Error {
        Error::in_tensor(&self.file.path, &self.name, cause)
    }

    /// An error of the library, met while reading this tensor's layer.
    pub(crate) fn blame(&self, cause: skinnygemm::Error) -> Error {
        self.error(&cause).caused_by(&cause)
    }

    /// Refuses a name or a rank that is past its limit.
    pub(crate) fn checked(self) -> Result<Self> {
        let (bytes, rank) = (self.name.len(), self.shape.len());
        require!(self, bytes <= MOST_NAME_BYTES, "its name has {bytes} bytes, and the limit is {MOST_NAME_BYTES}");
        require!(self, rank <= MOST_DIMENSIONS, "it has {rank} dimensions, and the limit is {MOST_DIMENSIONS}");
        Ok(self)
    }

    /// Gives it `len` bytes of its file from `start` on, where those are what the header says. `None` is too large.
    pub(crate) fn placed(self, start: Option<usize>, len: Option<usize>) -> Result<Self> {
        let (range, size) =
            (start.zip(len).and_then(|(start, len)| Some(start..start.checked_add(len)?)), self.file.bytes().len());
        let range = range.ok_or_else(|| self.error("the header gives it a size or an offset that no file has"))?;
        require!(
            self,
            range.end <= size,
            "it ends at byte {}, but the file has {size}; it may be cut short",
            range.end
        );
        Ok(Self { range, ..self })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.decoded.as_deref().map_or(self.file.bytes(), AsRef::as_ref)[self.range.clone()]
    }

    pub(crate) fn len(&self) -> usize {
        count(&self.shape).unwrap_or(0)
    }

    pub(crate) fn is_one_of(&self, types: &[DType]) -> bool {
        matches!(self.kind, Kind::Plain(dtype) if types.contains(&dtype))
    }

    /// Its type, which must be one of `types`.
    pub(crate) fn dtype(&self, types: &[DType]) -> Result<DType> {
        let names = || types.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(" or ");
        match self.kind {
            Kind::Plain(dtype) if types.contains(&dtype) => Ok(dtype),
            kind => Err(self.error(format_args!("it is {kind}, but this layout has {} here", names()))),
        }
    }

    /// Its sizes, of which it must have `RANK`.
    pub(crate) fn sizes<const RANK: usize>(&self) -> Result<[usize; RANK]> {
        let sizes = self.shape[..].try_into().ok().filter(|sizes: &[usize; RANK]| !sizes.contains(&0));
        sizes.ok_or_else(|| {
            self.error(format_args!(
                "its shape is {:?}, but this layout has {RANK} dimensions here, none empty",
                self.shape
            ))
        })
    }

    /// Dimensions of one are ignored. `whose` says where `wanted` comes from.
    pub(crate) fn require_shape(&self, wanted: &[usize], whose: impl Display) -> Result<()> {
        require!(self, self.has_shape(wanted), "its shape is {:?}, but {whose} needs {wanted:?}", self.shape);
        Ok(())
    }

    pub(crate) fn has_shape(&self, wanted: &[usize]) -> bool {
        self.shape.iter().filter(|&&size| size != 1).eq(wanted.iter().filter(|&&size| size != 1))
    }

    /// One entry of the first dimension.
    pub(crate) fn entry(&self, index: usize) -> Self {
        let len = self.range.len() / self.shape[0];
        let start = self.range.start + index * len;
        Self { shape: self.shape[1..].into(), range: start..start + len, ..self.clone() }
    }

    pub(crate) fn view(&self) -> Result<View<'_>> {
        let Kind::Plain(dtype) = self.kind else {
            return Err(self.error(format_args!("it is {}, which no array can hold", self.kind)));
        };
        self.check_file()?;
        View::from_bytes(self.bytes(), dtype, &self.shape).map_err(|cause| self.blame(cause))
    }

    /// The values of a tensor of floats.
    pub(crate) fn floats(&self) -> Result<Vec<f32>> {
        let (view, mut values) = (self.view()?, vec![0.0; self.len()]);
        source::read_floats(self.bytes(), view.dtype(), &mut values);
        Ok(values)
    }

    /// The values of a tensor of i32 or i64.
    pub(crate) fn integers(&self) -> Result<Vec<i64>> {
        self.check_file()?;
        Ok(match self.dtype(&[DType::I32, DType::I64])? {
            DType::I32 => self.bytes().as_chunks().0.iter().map(|&it| i32::from_le_bytes(it).into()).collect(),
            _ => self.bytes().as_chunks().0.iter().map(|&it| i64::from_le_bytes(it)).collect(),
        })
    }

    pub(crate) fn check_file(&self) -> Result<()> {
        let changed =
            |change| self.error(format_args!("the file has been {change} since it was opened; load it again"));
        self.file.change().map_or(Ok(()), |change| Err(changed(change)))
    }

    pub(crate) fn release(&self) {
        if self.decoded.is_none() {
            self.file.release(self.range.clone());
        }
    }
}
