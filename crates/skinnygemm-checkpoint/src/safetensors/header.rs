//! The header of a safetensors file. It is checked here, tensor by tensor, so that an error can name the one at fault.

use std::fmt;
use std::sync::Arc;

use safetensors::Dtype;
use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use skinnygemm::DType;

use crate::error::{Error, Result, quote, require};
use crate::limits::{MOST_DIMENSIONS, MOST_HEADER_BYTES, MOST_TENSORS};
use crate::mapped::Mapped;
use crate::tensor::{Kind, Tensor, check_disjoint, count};

#[derive(Deserialize)]
struct Entry {
    dtype: Dtype,
    #[serde(deserialize_with = "sizes")]
    shape: Vec<usize>,
    data_offsets: [usize; 2],
}

/// Stops at the limit, as a long list takes four times the memory of its text.
fn sizes<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<usize>, D::Error> {
    struct Sizes;

    impl<'de> Visitor<'de> for Sizes {
        type Value = Vec<usize>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of sizes")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
            let read = std::iter::from_fn(|| list.next_element().transpose()).take(MOST_DIMENSIONS + 1);
            let sizes: Vec<usize> = read.collect::<Result<_, _>>()?;
            if sizes.len() > MOST_DIMENSIONS {
                return Err(de::Error::custom(format_args!(
                    "it has too many dimensions, and the limit is {MOST_DIMENSIONS}"
                )));
            }
            Ok(sizes[..].into())
        }
    }
    from.deserialize_seq(Sizes)
}

/// Reads the entries in order, twins too, and remembers which one it is in.
struct Entries<'a>(&'a mut Option<String>);

impl<'de> Visitor<'de> for Entries<'_> {
    type Value = Vec<(String, Entry)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else if entries.len() == MOST_TENSORS {
                return Err(de::Error::custom(format_args!("it has more than the limit of {MOST_TENSORS} tensors")));
            } else {
                *self.0 = Some(name);
                let entry = map.next_value()?;
                entries.extend(self.0.take().map(|name| (name, entry)));
            }
        }
        Ok(entries)
    }
}

fn kind(dtype: Dtype) -> Kind {
    Kind::Plain(match dtype {
        Dtype::BOOL => DType::Bool,
        Dtype::U8 => DType::U8,
        Dtype::I8 => DType::I8,
        Dtype::U16 => DType::U16,
        Dtype::I16 => DType::I16,
        Dtype::U32 => DType::U32,
        Dtype::I32 => DType::I32,
        Dtype::U64 => DType::U64,
        Dtype::I64 => DType::I64,
        Dtype::F64 => DType::F64,
        Dtype::F32 => DType::F32,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        Dtype::F8_E4M3 => DType::E4M3FN,
        Dtype::F8_E4M3FNUZ => DType::E4M3FNUZ,
        Dtype::F8_E5M2 => DType::E5M2,
        Dtype::F8_E5M2FNUZ => DType::E5M2FNUZ,
        Dtype::F8_E8M0 => DType::E8M0,
        Dtype::F4 => return Kind::Other("F4"),
        Dtype::C64 => return Kind::Other("C64"),
        _ => return Kind::Other("F6"),
    })
}

fn tensor(file: &Arc<Mapped>, data_start: usize, (name, entry): (String, Entry)) -> Result<Tensor> {
    let Entry { dtype, shape, data_offsets: [start, end] } = entry;
    let tensor = Tensor { name: name.into(), kind: kind(dtype), shape, file: file.clone(), range: 0..0, decoded: None };
    let tensor = tensor.checked()?;
    let shape = &tensor.shape;
    let bits = count(shape).and_then(|count| count.checked_mul(dtype.bitsize()));
    require!(
        tensor,
        bits.is_some() && end.checked_sub(start).and_then(|len| len.checked_mul(8)) == bits,
        "the header gives it the offsets {start} to {end}, which is not the size of {dtype} of shape {shape:?}"
    );
    tensor.placed(start.checked_add(data_start), Some(end - start))
}

pub(super) fn read(file: &Arc<Mapped>) -> Result<Vec<Tensor>> {
    let invalid =
        |cause: fmt::Arguments<'_>| Error::new(&file.path, format_args!("it is not a valid safetensors file: {cause}"));
    let size = file.bytes().len();
    let (len, rest) = file.bytes().split_first_chunk().ok_or_else(|| invalid(format_args!("it has {size} bytes")))?;
    let len = u64::from_le_bytes(*len) as usize;
    if len > MOST_HEADER_BYTES {
        return Err(invalid(format_args!("its header claims {len} bytes, and the limit is {MOST_HEADER_BYTES}")));
    }
    let text = rest
        .get(..len)
        .ok_or_else(|| invalid(format_args!("its header has {len} bytes, but the file {size}; it may be cut short")))?;
    let (mut parser, mut within) = (serde_json::Deserializer::from_slice(text), None);
    let entries = parser.deserialize_map(Entries(&mut within)).and_then(|entries| parser.end().map(|()| entries));
    let entries = entries.map_err(|cause| {
        let cause: String = cause.to_string().chars().take(300).collect();
        match within {
            Some(name) => invalid(format_args!("the header's entry for {} is wrong: {cause}", quote(&name))),
            None => invalid(format_args!("its header is wrong: {cause}")),
        }
    })?;
    let data_start = size - rest.len() + len;
    let tensors = entries.into_iter().map(|entry| tensor(file, data_start, entry)).collect::<Result<Vec<_>>>()?;
    check_disjoint(tensors.iter())?;
    // A header whose length is wrong, but which still parses, shifts every tensor.
    let used = data_start + tensors.iter().map(|tensor| tensor.range.len()).sum::<usize>();
    if used != size {
        let cause = format_args!("the header and the tensors take {used} bytes, but the file has {size}");
        return Err(tensors
            .iter()
            .max_by_key(|it| it.range.end)
            .map_or_else(|| invalid(cause), |last| last.error(cause)));
    }
    file.release(0..data_start);
    Ok(tensors)
}
