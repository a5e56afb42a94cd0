//! From the message of a tensor to its bytes, which may be in another file.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use skinnygemm::DType;

use super::wire::{Fault, Value, fields};
use crate::error::{Error, Result, quote, require};
use crate::files::{Home, stays_inside};
use crate::limits::MOST_DIMENSIONS;
use crate::mapped::Mapped;
use crate::tensor::{Kind, Tensor, count};

const TYPES: [(u64, DType); 6] =
    [(1, DType::F32), (2, DType::U8), (6, DType::I32), (7, DType::I64), (10, DType::F16), (16, DType::BF16)];

#[derive(Default)]
struct Message<'a> {
    shape: Vec<usize>,
    type_id: u64,
    raw: Option<&'a [u8]>,
    is_external: bool,
    /// The location, the offset and the length.
    external: [Option<&'a str>; 3],
}

fn parse(bytes: &[u8]) -> Result<Message<'_>, Fault> {
    let mut message = Message::default();
    fields(bytes, |field, value| {
        match field {
            1 => value.numbers(|size| {
                message.shape.push(size as usize);
                let fits = message.shape.len() <= MOST_DIMENSIONS;
                if fits { Ok(()) } else { Err(format!("it has more than the limit of {MOST_DIMENSIONS} dimensions")) }
            })?,
            2 => message.type_id = value.number()?,
            9 => message.raw = Some(value.bytes()?),
            13 => {
                let mut pair = [""; 2];
                fields(value.bytes()?, |field, value| value.text().map(|text| pair[usize::from(field == 2)] = text))?;
                ["location", "offset", "length"]
                    .iter()
                    .position(|&key| key == pair[0])
                    .inspect(|&i| message.external[i] = Some(pair[1]));
            }
            14 => message.is_external = value.number()? == 1,
            _ => {}
        }
        Ok(())
    })?;
    Ok(message)
}

/// The bytes of a tensor that lists its values: floats in field 4, and all else as numbers in field 5 or 7.
fn listed(bytes: &[u8], size: usize) -> Result<Vec<u8>, Fault> {
    let mut values = Vec::new();
    fields(bytes, |field, value: Value<'_>| match field {
        4 => value.bytes().map(|floats| values.extend(floats)),
        5 | 7 => value.numbers(|number| {
            values.extend(&number.to_le_bytes()[..size]);
            Ok(())
        }),
        _ => Ok(()),
    })?;
    Ok(values)
}

/// Some exporters write a file for each tensor.
const MOST_OPEN_FILES: usize = 64;

pub(super) struct Reader<'a> {
    pub model: &'a Arc<Mapped>,
    pub home: &'a Home,
    pub data_files: HashMap<&'a str, Arc<Mapped>>,
}

/// Whether a file is, links followed, in the model's folder or beside the model's own bytes, as in the hub's cache.
fn is_near(model: &Path, file: &Path) -> bool {
    let folder = model.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new(".")).canonicalize().ok();
    let Ok((model, file)) = model.canonicalize().and_then(|model| Ok((model, file.canonicalize()?))) else {
        return false;
    };
    folder.is_some_and(|folder| file.starts_with(folder)) || file.parent() == model.parent()
}

impl<'a> Reader<'a> {
    fn external(
        &mut self,
        tensor: Tensor,
        [location, offset, length]: [Option<&'a str>; 3],
        len: Option<usize>,
    ) -> Result<Tensor> {
        let (location, name) = (location.unwrap_or_default(), quote(location.unwrap_or_default()));
        require!(tensor, stays_inside(location), "its external data is at {name}, which leaves the model's folder");
        if !self.data_files.contains_key(location) {
            let path = self.home.file(location)?.filter(|path| path.exists());
            let path = path.ok_or_else(|| tensor.error(format_args!("its external data file {name} is missing")))?;
            require!(
                tensor,
                is_near(&self.model.path, &path),
                "its external data is at {name}, a link that leaves the model's folder"
            );
            let open = if self.data_files.len() < MOST_OPEN_FILES { Mapped::open } else { Mapped::open_and_close };
            self.data_files.insert(location, open(&path)?);
        }
        let number = |text: &str| text.trim().parse::<usize>().ok();
        let agrees = length.is_none_or(|length| number(length) == len);
        require!(
            tensor,
            agrees,
            "its external data has the length {}, which is not the size of {} of shape {:?}",
            quote(length.unwrap_or_default()),
            tensor.kind,
            tensor.shape
        );
        Tensor { file: self.data_files[location].clone(), ..tensor }.placed(offset.map_or(Some(0), number), len)
    }

    pub(super) fn tensor(&mut self, name: &str, bytes: &'a [u8]) -> Result<Tensor> {
        let fault = |cause| Error::in_tensor(&self.model.path, name, cause);
        let Message { shape, type_id, raw, is_external, external } = parse(bytes).map_err(fault)?;
        let dtype = TYPES
            .iter()
            .find(|it| it.0 == type_id)
            .ok_or_else(|| fault(format!("its data type is {type_id}, an unknown layout")))?
            .1;
        let len = count(&shape).and_then(|count| count.checked_mul(dtype.size()));
        let mut tensor = Tensor {
            name: name.into(),
            kind: Kind::Plain(dtype),
            shape,
            file: self.model.clone(),
            range: 0..0,
            decoded: None,
        }
        .checked()?;
        if is_external {
            return self.external(tensor, external, len);
        }
        tensor.range = match raw {
            Some(raw) => {
                let start = raw.as_ptr().addr() - self.model.bytes().as_ptr().addr();
                start..start + raw.len()
            }
            None => {
                let decoded = listed(bytes, dtype.size()).map_err(fault)?;
                let range = 0..decoded.len();
                tensor.decoded = Some(Arc::new(decoded));
                range
            }
        };
        let has = tensor.range.len();
        require!(
            tensor,
            Some(has) == len,
            "it has {has} bytes, which is not the size of {dtype} of shape {:?}",
            tensor.shape
        );
        Ok(tensor)
    }
}
