//! GGUF's types, and the fields of a block of each quantized one.

use skinnygemm::{DType, f16};

use crate::tensor::Kind;

/// Where one block goes. Zero points, and the planes that a type lacks, are not among them.
pub(super) struct Block<'a> {
    pub codes: &'a mut [u8],
    pub scales: &'a mut [f32],
    pub offsets: &'a mut [f32],
    pub super_scale: &'a mut [f32],
    pub super_offset: &'a mut [f32],
}

pub(super) struct Quantized {
    id: u64,
    /// Also the name of its format.
    pub name: &'static str,
    pub values: usize,
    pub bytes: usize,
    pub read: fn(&[u8], Block<'_>),
}

const QUANTIZED: [Quantized; 11] = [
    Quantized { id: 2, name: "Q4_0", values: 32, bytes: 18, read: small::<false, false> },
    Quantized { id: 3, name: "Q4_1", values: 32, bytes: 20, read: small::<true, false> },
    Quantized { id: 6, name: "Q5_0", values: 32, bytes: 22, read: small::<false, true> },
    Quantized { id: 7, name: "Q5_1", values: 32, bytes: 24, read: small::<true, true> },
    Quantized { id: 8, name: "Q8_0", values: 32, bytes: 34, read: q8_0 },
    Quantized { id: 10, name: "Q2_K", values: 256, bytes: 84, read: q2_k },
    Quantized { id: 11, name: "Q3_K", values: 256, bytes: 110, read: q3_k },
    Quantized { id: 12, name: "Q4_K", values: 256, bytes: 144, read: q4_k },
    Quantized { id: 13, name: "Q5_K", values: 256, bytes: 176, read: q5_k },
    Quantized { id: 14, name: "Q6_K", values: 256, bytes: 210, read: q6_k },
    Quantized { id: 39, name: "MXFP4", values: 32, bytes: 17, read: mxfp4 },
];

const PLAIN: [(u64, DType); 8] = {
    use DType::*;
    [(0, F32), (1, F16), (24, I8), (25, I16), (26, I32), (27, I64), (28, F64), (30, BF16)]
};

#[rustfmt::skip]
const UNREADABLE: [(u64, &str); 15] = [
    (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (20, "IQ4_NL"), (21, "IQ3_S"),
    (22, "IQ2_S"), (23, "IQ4_XS"), (29, "IQ1_M"), (34, "TQ1_0"), (35, "TQ2_0"), (40, "NVFP4"), (41, "Q1_0"),
];

pub(super) const NO_TYPE: Kind = Kind::Other("no type");

/// The kind of a type, with the values and the bytes of a block if it can be read.
pub(super) fn describe(id: u64) -> (Kind, Option<[usize; 2]>) {
    let plain = PLAIN.iter().find(|it| it.0 == id).map(|it| (Kind::Plain(it.1), Some([1, it.1.size()])));
    let quantized =
        QUANTIZED.iter().find(|it| it.id == id).map(|it| (Kind::Other(it.name), Some([it.values, it.bytes])));
    plain
        .or(quantized)
        .unwrap_or((UNREADABLE.iter().find(|it| it.0 == id).map_or(NO_TYPE, |it| Kind::Other(it.1)), None))
}

pub(super) fn named(kind: &str) -> Result<&'static Quantized, String> {
    QUANTIZED.iter().find(|it| it.name.eq_ignore_ascii_case(kind)).ok_or_else(|| {
        let (kind, names) = (kind.escape_debug(), QUANTIZED.map(|it| it.name).join(", "));
        format!("it is {kind}, an unknown layout; those that can be read are floats, {names}")
    })
}

fn half(bytes: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32_const()
}

/// Adds `BITS` bits to each code, `shift` bits up. Each `RUN` bytes serve as many runs of `RUN` codes as they have
/// fields: byte j holds codes j, j + RUN, and so on, from its low end.
#[inline(always)]
fn add_fields<const BITS: usize, const RUN: usize>(from: &[u8], shift: usize, codes: &mut [u8]) {
    for (bytes, runs) in from.as_chunks::<RUN>().0.iter().zip(codes.chunks_exact_mut(RUN * 8 / BITS)) {
        for (field, run) in runs.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            run.iter_mut()
                .zip(bytes)
                .for_each(|(code, byte)| *code |= (byte >> (field * BITS) & ((1 << BITS) - 1)) << shift);
        }
    }
}

/// The scale, perhaps an offset, perhaps a fifth bit for each code in order, and the low four bits.
fn small<const OFFSET: bool, const FIFTH: bool>(from: &[u8], to: Block<'_>) {
    let (rest, low) = from.split_at(from.len() - 16);
    to.scales[0] = half(from, 0);
    if OFFSET {
        to.offsets[0] = half(from, 2);
    }
    if FIFTH {
        for (codes, &bits) in to.codes.as_chunks_mut().0.iter_mut().zip(&rest[rest.len() - 4..]) {
            // Byte i keeps bit i, and adding 0x7f carries that to its top.
            let kept = (u64::from(bits) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
            *codes = ((kept + 0x7f7f_7f7f_7f7f_7f7f) >> 3 & 0x1010_1010_1010_1010).to_le_bytes();
        }
    }
    add_fields::<4, 16>(low, 0, to.codes);
}

fn q8_0(from: &[u8], to: Block<'_>) {
    to.scales[0] = half(from, 0);
    to.codes.iter_mut().zip(&from[2..]).for_each(|(code, signed)| *code = signed ^ 0x80);
}

fn mxfp4(from: &[u8], to: Block<'_>) {
    to.scales[0] = f32::from_bits((u32::from(from[0]) << 23).max(1 << 22));
    add_fields::<4, 16>(&from[1..], 0, to.codes);
}

/// A byte for each group, with its scale below its minimum; the codes; d and dmin. A minimum is subtracted.
fn q2_k(from: &[u8], to: Block<'_>) {
    for ((scale, offset), byte) in to.scales.iter_mut().zip(to.offsets).zip(from) {
        (*scale, *offset) = ((byte & 15).into(), (byte >> 4).into());
    }
    add_fields::<2, 32>(&from[16..80], 0, to.codes);
    (to.super_scale[0], to.super_offset[0]) = (half(from, 80), -half(from, 82));
}

/// The third bits; the low two; the low four bits of each scale, and then its high two, with 32 added; d.
fn q3_k(from: &[u8], to: Block<'_>) {
    add_fields::<1, 32>(&from[..32], 2, to.codes);
    add_fields::<2, 32>(&from[32..96], 0, to.codes);
    let mut scales = [0; 16];
    add_fields::<4, 8>(&from[96..104], 0, &mut scales);
    add_fields::<2, 4>(&from[104..108], 4, &mut scales);
    to.scales.iter_mut().zip(scales).for_each(|(to, scale)| *to = f32::from(scale) - 32.0);
    to.super_scale[0] = half(from, 108);
}

/// d, dmin, twelve bytes of scales and minima, and the codes at the end.
///
/// The first four scales, and then the first four minima, have the low six bits of a byte each. The last four of each
/// have their high two bits in the rest of those bytes, and their low four in the last four bytes.
fn q4_k(from: &[u8], to: Block<'_>) {
    (to.super_scale[0], to.super_offset[0]) = (half(from, 0), -half(from, 2));
    for (which, values) in [to.scales, to.offsets].into_iter().enumerate() {
        for i in 0..4 {
            let (own, shared) = (from[4 + 4 * which + i], from[12 + i]);
            (values[i], values[i + 4]) = ((own & 63).into(), (own >> 6 << 4 | shared >> (4 * which) & 15).into());
        }
    }
    add_fields::<4, 32>(&from[from.len() - 128..], 0, to.codes);
}

fn q5_k(from: &[u8], to: Block<'_>) {
    add_fields::<1, 32>(&from[16..48], 4, to.codes);
    q4_k(from, to);
}

/// The low four bits; the high two; signed scales; d.
fn q6_k(from: &[u8], to: Block<'_>) {
    add_fields::<4, 64>(&from[..128], 0, to.codes);
    add_fields::<2, 32>(&from[128..192], 4, to.codes);
    to.scales.iter_mut().zip(&from[192..]).for_each(|(to, &scale)| *to = (scale as i8).into());
    to.super_scale[0] = half(from, 208);
}
