//! A section of a token as signed bytes.
//!
//! Within a run, each float is a whole number of one unit, a power of two, written as three digits:
//!
//! ```text
//!   x = (d₀ + 256 d₁ + 65536 d₂) · unit
//! ```
//!
//! The run's largest value sets the unit. A value that this does not hold exactly is a straggler: one with bits below
//! the unit, an infinity or a NaN. Its digits are zero, and the kernel multiplies it as a float. With 16-bit
//! activations, few runs have one.

use super::TILE;
use super::codes::Form;
use super::sections::{MOST_COLUMNS, MOST_RUNS, Section};
use crate::cpu::linear::epilogue::factor_at;
use crate::cpu::linear::tokens::widen;
use crate::cpu::simd::Lanes;
use crate::cpu::work::apart;
use crate::ops::Call;

pub(super) const DIGITS: usize = 3;
/// The bits of a value below its leading one, when it is the largest of its run. One more could overflow `d₂`.
const FRACTION_BITS: u32 = 21;
const EXPONENT: u32 = 0x7f80_0000;
/// Adding this rounds to a whole number, and leaves that in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// One byte of each column. The first plane of a token also has what its planes share.
#[derive(Clone)]
#[repr(C, align(64))]
pub(super) struct Plane {
    /// In the order of the quads of each tile.
    pub bytes: [i8; MOST_COLUMNS],
    /// For each run: what a sum starts from, so that the zero point is taken out.
    pub starts: [i32; MOST_RUNS],
    /// For each run: what multiplies the integer sum, and the sum of x, which meets the offsets.
    pub units: [f32; MOST_RUNS],
    pub totals: [f32; MOST_RUNS],
    /// A bit for each column.
    pub stragglers: [u64; MOST_COLUMNS / 64],
    pub has_stragglers: bool,
}

impl Plane {
    pub(super) const EMPTY: Self = Self {
        bytes: [0; MOST_COLUMNS],
        starts: [0; MOST_RUNS],
        units: [0.0; MOST_RUNS],
        totals: [0.0; MOST_RUNS],
        stragglers: [0; MOST_COLUMNS / 64],
        has_stragglers: false,
    };

    /// Puts the even columns of each tile before the odd ones.
    #[inline(always)]
    fn interleave(&mut self, columns: usize) {
        for tile in self.bytes[..columns.next_multiple_of(TILE)].as_chunks_mut::<TILE>().0 {
            let mut bytes: u64 = bytemuck::cast(*tile);
            for (mask, distance) in [(0x0000_ff00_0000_ff00, 8), (0x0000_0000_ffff_0000, 16)] {
                let swapped = (bytes ^ bytes >> distance) & mask;
                bytes ^= swapped | swapped << distance;
            }
            *tile = bytemuck::cast(bytes);
        }
    }
}

/// Fills a token's empty planes: one for int8, and `DIGITS` otherwise.
///
/// # Safety
/// x must have the token.
pub(super) unsafe fn write<S: Lanes>(
    simd: S,
    call: &Call<'_>,
    token: usize,
    section: &Section,
    form: Form,
    to: &mut [Plane],
) {
    let (first, len) = (section.columns.start, section.columns.len());
    // SAFETY: the caller vouches for x, which has a scale for each group.
    apart!(simd, unsafe {
        if let [plane] = to {
            let (from, stride) = (call.x.at(token, first) as *const i8, call.x.column_stride);
            match stride {
                1 => from.copy_to_nonoverlapping(plane.bytes.as_mut_ptr(), len),
                _ => plane.bytes[..len]
                    .iter_mut()
                    .enumerate()
                    .for_each(|(i, to)| *to = *from.offset(i as isize * stride)),
            }
            for (run, columns) in section.runs().enumerate() {
                let scales = call.scales.x.as_ref();
                let scale =
                    call.scales.x_group.map_or(1.0, |size| factor_at(scales, token, (first + columns.start) / size));
                let sum: i32 = plane.bytes[columns].iter().map(|&byte| i32::from(byte)).sum();
                // The step multiplies the sum instead, as half of a subnormal scale would lose a bit.
                (plane.starts[run], plane.units[run], plane.totals[run]) =
                    (-sum * form.zero, scale, sum as f32 * scale);
            }
        } else {
            let mut values = [0.0; MOST_COLUMNS];
            widen(simd, call, token, first, &mut values[..len]);
            split(&values, section.runs(), form, to.try_into().expect("there is a plane for each digit"));
        }
        for plane in to.iter_mut().filter(|_| form.is_interleaved) {
            plane.interleave(len);
        }
    })
}

/// The loops are plain, for the compiler to vectorize.
#[inline(always)]
fn split(
    values: &[f32; MOST_COLUMNS],
    runs: impl Iterator<Item = std::ops::Range<usize>>,
    form: Form,
    to: &mut [Plane; DIGITS],
) {
    let (mut numbers, mut end) = ([0i32; MOST_COLUMNS], 0);
    for (run, columns) in runs.enumerate() {
        let (values, mut largest) = (&values[columns.clone()], 0);
        // Adding to the exponent takes that of an infinity or NaN into the sign.
        for value in values {
            largest = largest.max((value.to_bits() & EXPONENT).wrapping_add(1 << 23) as i32);
        }
        // The unit, half of it and its inverse are normal numbers.
        let biased = (largest as u32 >> 23).saturating_sub(1 + FRACTION_BITS).max(2);
        let [unit, inverse] = [biased, 254 - biased].map(|biased| f32::from_bits(biased << 23));

        let (mut total, mut low, mut top, mut stragglers) = (0, 0, 0, 0u32);
        let is_exact = |x: f32| (x * inverse + ROUNDER - ROUNDER) * unit - x == 0.0;
        for (&value, to) in values.iter().zip(&mut numbers[columns.clone()]) {
            let number = (value * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
            let number = if is_exact(value) { number } else { 0 };
            stragglers += u32::from(!is_exact(value));
            // Adding half of each lower digit's range, and flipping its top bit afterwards, makes that digit signed.
            *to = (number + 0x8080) ^ 0x8080;
            (total, low, top) = (total + number, low + (number << 24 >> 24), top + (*to >> 16));
        }
        for (plane, sum) in to.iter_mut().zip([low, (total - low - (top << 16)) >> 8, top]) {
            plane.starts[run] = -sum * form.zero;
        }
        (to[0].units[run], to[0].totals[run], end) = (unit * form.step, total as f32 * unit, columns.end);
        if stragglers > 0 {
            to[0].has_stragglers = true;
            for (column, _) in columns.zip(values).filter(|(_, value)| !is_exact(**value)) {
                to[0].stragglers[column / 64] |= 1 << (column % 64);
            }
        }
    }
    for digit in 0..DIGITS {
        to[digit].bytes[..end].iter_mut().zip(&numbers).for_each(|(to, number)| *to = (number >> (8 * digit)) as i8);
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    /// Returns the number of stragglers.
    fn check(values: &[f32]) -> u32 {
        let (mut padded, mut planes) = ([0.0; MOST_COLUMNS], [Plane::EMPTY; DIGITS]);
        padded[..values.len()].copy_from_slice(values);
        let runs = (0..values.len()).step_by(72).map(|first| first..values.len().min(first + 72));
        split(&padded, runs.clone(), Form { zero: 8, step: 1.0, is_interleaved: false }, &mut planes);
        for (run, columns) in runs.enumerate() {
            for column in columns.clone() {
                let [a, b, c] = planes.each_ref().map(|plane| f64::from(plane.bytes[column]));
                let is_straggler = planes[0].stragglers[column / 64] >> (column % 64) & 1 == 1;
                let expected = if is_straggler { 0.0 } else { values[column].into() };
                assert_eq!(
                    (a + 256.0 * b + 65536.0 * c) * f64::from(planes[0].units[run]),
                    expected,
                    "column {column}"
                );
            }
            for plane in &planes {
                assert_eq!(plane.starts[run], plane.bytes[columns.clone()].iter().map(|&it| -8 * i32::from(it)).sum());
            }
        }
        planes[0].stragglers.iter().map(|bits| bits.count_ones()).sum()
    }

    #[test]
    fn every_16_bit_value_is_held_exactly_or_marked() {
        // An odd step visits every pattern, with neighbours of like size if it is small.
        for step in [1u16, 3, 129, 40503] {
            let patterns = || (0..=u16::MAX).map(|i| i.wrapping_mul(step));
            let bf16s = patterns().map(|bits| bf16::from_bits(bits).to_f32());
            let all: Vec<_> = bf16s.chain(patterns().map(|bits| f16::from_bits(bits).to_f32())).collect();
            all.chunks(MOST_COLUMNS).for_each(|values| _ = check(values));
        }
        let (lowest, short) = (0.5f32.powi(21), |it| bf16::from_f32(it).to_f32());
        assert_eq!(check(&[1.99, -1.5, lowest, 0.0, -0.0, 1.0, 1.0, 1.0].map(short)), 0);
        assert_eq!(check(&[1.0, lowest / 2.0, f32::NAN, f32::INFINITY, 0.0, 0.0, 0.0, 0.0]), 3);
        assert_eq!(check(&[f32::MAX / 3.0, f32::NEG_INFINITY, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0].map(short)), 1);
    }
}
