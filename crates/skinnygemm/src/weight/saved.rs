//! A weight as bytes that depend on no device. docs/formats.md specifies them, and every later release must read them.

use super::blocks::{Unpacker, assemble};
use super::codes::{Codes, Outline};
use super::format::Format;
use super::plain::{read_codes, read_floats, write_codes, write_floats};
use super::{Placement, Weight, dense};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::tensor::{Device, filled_vec};

const MAGIC: &[u8; 8] = b"SKINNYGW";
const VERSION: u32 = 1;
const STACK_MAGIC: &[u8; 8] = b"SKINNYGS";
const STACK_VERSION: u32 = 1;

/// The bytes of each part of a row, in order: codes, zero points, and then those of [`float_types`].
fn row_parts(&Outline { format, k, groups, .. }: &Outline) -> [usize; 7] {
    let (bits, supers) = (format.element.bits(), format.super_groups(k));
    let counts = [groups, groups, supers, supers, 1];
    let [a, b, c, d, e] = std::array::from_fn(|i| float_types(format)[i].map_or(0, |dtype| counts[i] * dtype.size()));
    [(k * bits).div_ceil(8), usize::from(format.asymmetric) * groups, a, b, c, d, e]
}

/// Of the scales, the offsets, the multipliers of those two, and the global scale.
fn float_types(format: Format) -> [Option<DType>; 5] {
    let of_supers = format.super_group.map(|_| DType::F16);
    let global = format.global_scale.then_some(DType::F32);
    [format.scale_type, format.addend_type(), of_supers, format.offset_type.and(of_supers), global]
}

fn write_row(from: &Codes, row: usize, parts: [usize; 7], mut to: &mut [u8]) {
    let [codes, zeros, floats @ ..] = parts.map(|len| to.split_off_mut(..len).expect("the row has every part"));
    write_codes(&from.codes[row * from.k..][..from.k], from.format.element.bits(), codes);
    zeros.copy_from_slice(&from.zeros[row * from.groups..][..zeros.len()]);
    let grids = [&from.scales, &from.offsets, &from.super_scales, &from.super_offsets, &from.globals];
    for ((values, to), dtype) in grids.into_iter().zip(floats).zip(float_types(from.format)) {
        let count = values.len() / from.n;
        dtype.inspect(|&dtype| write_floats(&values[row * count..][..count], dtype, to));
    }
}

fn read_row(mut from: &[u8], parts: [usize; 7], to: &mut Codes, row: usize) {
    let [codes, zeros, floats @ ..] = parts.map(|len| from.split_off(..len).expect("the row has every part"));
    read_codes(codes, to.format.element.bits(), &mut to.codes[row * to.k..][..to.k]);
    to.zeros[row * to.groups..][..zeros.len()].copy_from_slice(zeros);
    let grids = [&mut to.scales, &mut to.offsets, &mut to.super_scales, &mut to.super_offsets, &mut to.globals];
    for ((values, from), dtype) in grids.into_iter().zip(floats).zip(float_types(to.format)) {
        let count = values.len() / to.n;
        dtype.inspect(|&dtype| read_floats(from, dtype, &mut values[row * count..][..count]));
    }
}

fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8]> {
    bytes.split_off(..len).ok_or_else(|| error!(InvalidArgument, "the saved weight is cut short within its header"))
}

fn number(bytes: &mut &[u8]) -> Result<u32> {
    Ok(u32::from_le_bytes(take(bytes, 4)?.try_into().expect("there are four")))
}

/// Checks the header and the size of a saved weight. Also returns its rows.
pub(crate) fn read_header(mut bytes: &[u8]) -> Result<(Outline, &[u8])> {
    let bytes = &mut bytes;
    ensure!(bytes.split_off(..MAGIC.len()) == Some(MAGIC), InvalidArgument, "the bytes are not a saved weight");
    let version = number(bytes)?;
    ensure!(
        version == VERSION,
        InvalidArgument,
        "the weight was saved in version {version} of the layout, and this release reads version {VERSION}; upgrade skinnygemm"
    );
    let [n, k, groups, text] = [number(bytes)?, number(bytes)?, number(bytes)?, number(bytes)?].map(|it| it as usize);
    let format: Format = String::from_utf8_lossy(take(bytes, text)?).parse()?;
    let mut outline = Outline::new(format, n, k)?;
    ensure!(
        format.scaling.is_some() == format.scale_type.is_some() && (format.act_order || groups == outline.groups),
        InvalidArgument,
        "the saved weight's header is damaged: it has {groups} groups of {format} for K = {k}"
    );
    if format.act_order {
        let index = take(bytes, 4 * k)?.as_chunks().0.iter().map(|&it| u32::from_le_bytes(it)).collect::<Vec<_>>();
        // The format stays as it was saved, even if the index happens to be in order.
        outline = Outline { format, group_index: index.clone(), ..outline.indexed(groups, index)? };
    }
    let (has, needs) = (bytes.len(), n as u128 * row_parts(&outline).iter().sum::<usize>() as u128);
    ensure!(
        has as u128 == needs,
        InvalidArgument,
        "the saved weight has {has} bytes of rows, but [{n}, {k}] of {format} has {needs}; it may be cut short"
    );
    Ok((outline, bytes))
}

/// The saved weight of each expert, if the bytes are those of a stack.
pub(crate) fn read_experts(bytes: &[u8]) -> Result<Option<Vec<&[u8]>>> {
    let Some(mut bytes) = bytes.strip_prefix(STACK_MAGIC) else { return Ok(None) };
    let (version, count) = (number(&mut bytes)?, number(&mut bytes)? as usize);
    ensure!(
        version == STACK_VERSION,
        InvalidArgument,
        "the stack was saved in version {version} of its layout, and this release reads version {STACK_VERSION}; upgrade skinnygemm"
    );
    let lengths = take(&mut bytes, 8 * count)?.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it));
    let needs: u128 = lengths.clone().map(u128::from).sum();
    ensure!(
        count > 0 && needs == bytes.len() as u128,
        InvalidArgument,
        "the saved stack has {} bytes of experts, but its header gives {needs} to {count}; it may be cut short",
        bytes.len()
    );
    lengths.map(|len| take(&mut bytes, len as usize)).collect::<Result<_>>().map(Some)
}

fn write_experts(experts: &[Weight]) -> Result<Vec<u8>> {
    let mut bytes = [&STACK_MAGIC[..], &STACK_VERSION.to_le_bytes(), &(experts.len() as u32).to_le_bytes()].concat();
    let lengths_at = bytes.len();
    bytes.resize(lengths_at + 8 * experts.len(), 0);
    for (i, expert) in experts.iter().enumerate() {
        let own = expert.to_bytes()?;
        let more = own.len() * (experts.len() - i);
        bytes
            .try_reserve_exact(more)
            .map_err(|_| error!(OutOfMemory, "cannot allocate {more} bytes of host memory"))?;
        bytes[lengths_at + 8 * i..][..8].copy_from_slice(&(own.len() as u64).to_le_bytes());
        bytes.extend(own);
    }
    Ok(bytes)
}

/// The header, and room for the rows. Also returns where those start.
fn with_header(outline: &Outline) -> Result<(Vec<u8>, usize)> {
    let (text, Outline { n, k, groups, .. }) = (outline.format.to_string(), outline);
    let numbers = [VERSION as usize, *n, *k, *groups, text.len()].map(|it| (it as u32).to_le_bytes());
    let index: Vec<_> = outline.group_index.iter().map(|group| group.to_le_bytes()).collect();
    let header = [MAGIC, numbers.as_flattened(), text.as_bytes(), index.as_flattened()].concat();
    let mut bytes = filled_vec(0, header.len() + n * row_parts(outline).iter().sum::<usize>())?;
    bytes[..header.len()].copy_from_slice(&header);
    Ok((bytes, header.len()))
}

impl Weight {
    /// The weight in a versioned layout that is the same for every device, and that every later release reads.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        if self.experts().is_some() {
            return write_experts(&self.matrices()?);
        }
        if self.format().scaling.is_some() {
            let from = Unpacker::new(self)?;
            let ((mut bytes, start), parts) = (with_header(&from.outline)?, row_parts(&from.outline));
            from.for_each_row(&mut bytes[start..], |codes, row, to| write_row(codes, row, parts, to))?;
            return Ok(bytes);
        }
        let outline = Outline::new(self.format(), self.0.packing.n, self.0.packing.k)?;
        let ((mut bytes, start), weight) = (with_header(&outline)?, self.on_host()?);
        let from = weight.0.buffer.to_host()?;
        let rows = bytes[start..].chunks_mut(row_parts(&outline)[0].max(1));
        rows.zip(from.chunks(self.layout().pitch.max(1))).for_each(|(to, from)| to.copy_from_slice(&from[..to.len()]));
        Ok(bytes)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, and packs it for `device`.
    pub fn from_bytes(bytes: &[u8], device: Device) -> Result<Self> {
        Self::from_bytes_for(bytes, device.into())
    }

    pub(crate) fn from_bytes_for(bytes: &[u8], place: Placement) -> Result<Self> {
        match read_experts(bytes)? {
            Some(experts) => Self::stack_of_any(experts.len(), place, |i, place| Self::read_matrix(experts[i], place)),
            None => Self::read_matrix(bytes, place),
        }
    }

    fn read_matrix(bytes: &[u8], place: Placement) -> Result<Self> {
        let (outline, rows) = read_header(bytes)?;
        let parts = row_parts(&outline);
        let len: usize = parts.iter().sum();
        let row = |row: usize| &rows[row * len..][..len];
        if outline.format.scaling.is_none() {
            return dense::assemble(&outline, place, |i, to| {
                to.copy_from_slice(row(i));
                Ok(())
            });
        }
        assemble(&outline, place, |first_row, codes| {
            (0..codes.n).for_each(|i| read_row(row(first_row + i), parts, codes, i));
            Ok(())
        })
    }
}
