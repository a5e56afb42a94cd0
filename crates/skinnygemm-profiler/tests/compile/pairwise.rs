//! Chooses few kernels that between them have every pair of settings that any kernel has.

use std::collections::HashMap;

/// Each item is a list of settings, such as `kBits = 4`. Says of each whether it is needed.
///
/// It takes the item with the most pairs that are still missing, again and again.
pub fn needed(items: &[Vec<String>]) -> Vec<bool> {
    let mut numbers = HashMap::new();
    let mut number = |pair| {
        let next = numbers.len();
        *numbers.entry(pair).or_insert(next)
    };
    let mut missing: Vec<Vec<usize>> = Vec::new();
    for settings in items {
        let pairs = (0..settings.len()).flat_map(|i| settings[i..].iter().map(move |other| (&settings[i], other)));
        missing.push(pairs.map(&mut number).collect());
    }
    let (mut needed, mut covered) = (vec![false; items.len()], vec![false; numbers.len()]);
    while let Some(best) = (0..items.len()).filter(|&i| !missing[i].is_empty()).max_by_key(|&i| missing[i].len()) {
        needed[best] = true;
        missing[best].iter().for_each(|&pair| covered[pair] = true);
        missing.iter_mut().for_each(|pairs| pairs.retain(|&pair| !covered[pair]));
    }
    needed
}
