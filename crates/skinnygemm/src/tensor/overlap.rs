//! Whether views share bytes. Views that interleave without touching, such as two column ranges, do not.

use super::{Dims, View};

/// A search that takes more steps than this answers "they may overlap".
const MOST_STEPS: u32 = 100_000;

/// `stride` times any count from `least` to `most`.
#[derive(Clone, Copy)]
struct Term {
    stride: i128,
    least: i128,
    most: i128,
}

/// Whether the terms, sorted by falling stride, can add up to a value from `low` to `high`.
fn can_reach(terms: &[Term], low: i128, high: i128, steps: &mut u32) -> bool {
    let Some((term, rest)) = terms.split_first() else { return low <= 0 && 0 <= high };
    let rest_least: i128 = rest.iter().map(|t| t.stride * t.least).sum();
    let rest_most: i128 = rest.iter().map(|t| t.stride * t.most).sum();
    let first = term.least.max(-(rest_most - low).div_euclid(term.stride));
    let last = term.most.min((high - rest_least).div_euclid(term.stride));
    (first..=last).any(|count| {
        *steps += 1;
        *steps > MOST_STEPS || can_reach(rest, low - count * term.stride, high - count * term.stride, steps)
    })
}

/// The axes that move, as counts from 0 up, by falling stride.
fn terms<'a>(views: impl IntoIterator<Item = &'a View<'a>>) -> Dims<Term> {
    let moving = views.into_iter().flat_map(View::axes).filter(|&(size, stride)| size > 1 && stride != 0);
    let mut terms: Dims<Term> = moving
        .map(|(size, stride)| Term { stride: stride.unsigned_abs() as i128, least: 0, most: size as i128 - 1 })
        .collect();
    terms.sort_unstable_by_key(|term| -term.stride);
    terms
}

pub(crate) fn overlaps(a: &View<'_>, b: &View<'_>) -> bool {
    let (span_a, span_b) = (a.span(), b.span());
    if span_a.end <= span_b.start || span_b.end <= span_a.start {
        return false;
    }
    // Walk up from the first byte of `a` and down from the last byte of `b`: they share a byte if the walks can meet.
    let mut terms = terms([a, b]);
    terms.dedup_by(|term, kept| {
        let same = term.stride == kept.stride;
        kept.most += if same { term.most } else { 0 };
        same
    });
    let distance = (span_b.end - 1 - span_a.start) as i128;
    let within_elements = (a.dtype.size() + b.dtype.size() - 2) as i128;
    can_reach(&terms, distance - within_elements, distance, &mut 0)
}

pub(crate) fn overlaps_itself(view: &View<'_>) -> bool {
    if view.is_empty() {
        return false;
    }
    if view.axes().any(|(size, stride)| size > 1 && stride == 0) {
        return true;
    }
    // Two elements differ by a step forward on some first axis, and any steps on the later ones.
    let mut terms = terms([view]);
    terms.iter_mut().for_each(|term| term.least = -term.most);
    let (near, mut steps) = (view.dtype.size() as i128 - 1, 0);
    (0..terms.len()).any(|first| {
        terms[first].least = 1;
        can_reach(&terms[first..], -near, near, &mut steps)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{DType, Device};

    fn views() -> impl Strategy<Value = View<'static>> {
        let axes = prop::collection::vec((0..5usize, -24..25isize), 0..4);
        (axes, 1000..1040usize, prop::sample::select(&[DType::F16, DType::F32])).prop_map(|(axes, address, dtype)| {
            let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
            // SAFETY: the view is never read.
            unsafe { View::from_raw(address, dtype, Device::Cpu, &shape, &strides) }.unwrap()
        })
    }

    fn bytes_of(view: &View<'_>) -> Vec<isize> {
        view.axes().chain([(view.dtype.size(), 1)]).fold(vec![view.address as isize], |starts, (size, stride)| {
            starts.iter().flat_map(|start| (0..size as isize).map(move |i| start + i * stride)).collect()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_search_agrees_with_listing_every_byte(a in views(), b in views()) {
            let (mut bytes, others) = (bytes_of(&a), bytes_of(&b));
            bytes.sort_unstable();
            prop_assert_eq!(overlaps(&a, &b), others.iter().any(|byte| bytes.binary_search(byte).is_ok()));
            prop_assert_eq!(overlaps_itself(&a), bytes.windows(2).any(|pair| pair[0] == pair[1]));
        }
    }
}
