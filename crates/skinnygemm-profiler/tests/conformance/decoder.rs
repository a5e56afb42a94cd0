//! The small operations of a decoder layer, against the same arithmetic in f64.

use skinnygemm::DType::{self, BF16, F16, F32, I32};
use skinnygemm::internal::decoder::{Action, Normalize, Rotary, TopK, rms_norm, rotary, top_k};
use skinnygemm::{Device, Result, Stream, Tensor};
use skinnygemm_profiler::data::{normal_values, tensor, values};
use skinnygemm_profiler::numbers::round;

/// Each with whether it needs gigabytes.
#[allow(clippy::type_complexity, reason = "a table")]
pub const TESTS: [(&str, fn(Device) -> Result<()>, bool); 4] = [
    ("decoder_rotary", heads_turn_and_reach_the_cache, false),
    ("decoder_top_k", the_greatest_logits_win, false),
    ("decoder_norm", a_norm_adds_its_residual, false),
    ("decoder_refusals", wrong_operands_are_refused, false),
];

/// What a cache has before a call.
const UNWRITTEN: f32 = 77.0;

fn random(dtype: DType, shape: &[usize], seed: u64, device: Device) -> Result<(Tensor, Vec<f64>)> {
    let numbers = normal_values(shape.iter().product(), 1.0, dtype, seed);
    Ok((tensor(&numbers, dtype, shape, device)?, numbers.into_iter().map(f64::from).collect()))
}

/// Each result must be the rounding of a value that f32 could give from terms of about `magnitude`.
fn assert_rounded(results: &Tensor, exact: &[f64], magnitude: f64) -> Result<()> {
    let (found, slack) = (values(results)?, magnitude * 2f64.powi(-20));
    assert_eq!(found.len(), exact.len());
    for (i, (&found, &exact)) in found.iter().zip(exact).enumerate() {
        let [low, high] = [exact - slack, exact + slack].map(|it| round(it, results.dtype(), false));
        let is_right = (low..=high).contains(&found.into()) || (found.is_nan() && exact.is_nan());
        assert!(is_right, "element {i} of {:?} is {found}, not {exact}", results.shape());
    }
    Ok(())
}

fn normalized(x: &[f64], gain: &[f64], eps: f64) -> Vec<f64> {
    let root = (x.iter().map(|it| it * it).sum::<f64>() / x.len() as f64 + eps).sqrt();
    x.iter().zip(gain).map(|(value, gain)| value / root * gain).collect()
}

fn heads_turn_and_reach_the_cache(device: Device) -> Result<()> {
    // Two tokens wrap around the ring, two are in no sequence of the batch, and the last two are outside the table.
    let (positions, sequences) = ([0, 1, 6, 7, 2, 3, 9, -1], [0, 1, 0, 1, 2, -1, 2, 2]);
    let ([tokens, batch, capacity, table_rows], stream) = ([positions.len(), 2, 4, 9], Stream::default_on(device));
    let places =
        [Tensor::from_slice(&positions, &[tokens], device)?, Tensor::from_slice(&sequences, &[tokens], device)?];
    for (dtype, gain_type, [query_heads, kv_heads, size, angles]) in [
        (BF16, None, [4, 2, 128, 64]),
        (F16, Some(F32), [3, 1, 80, 15]),
        (F32, Some(F32), [1, 1, 2, 1]),
        (BF16, Some(BF16), [2, 2, 256, 128]),
    ] {
        let heads = query_heads + 2 * kv_heads;
        let (mut qkv, mut x) = random(dtype, &[tokens, heads * size], 1, device)?;
        let (table, cos_sin) = random(F32, &[table_rows, 2, angles], 2, device)?;
        let gain = |seed| random(gain_type.unwrap_or(F32), &[size], seed, device);
        let (gains, cache_shape) = ([gain(3)?, gain(4)?], [2, batch, kv_heads, capacity, size]);
        let mut cached = vec![f64::from(UNWRITTEN); cache_shape.iter().product()];
        let mut cache = tensor(&vec![UNWRITTEN; cached.len()], dtype, &cache_shape, device)?;
        let (mut queries, mut turned) = (Tensor::zeros(dtype, &[tokens, query_heads * size], device)?, Vec::new());
        let operands = Rotary {
            qkv: qkv.view_mut(),
            queries: queries.view_mut(),
            cache: cache.view_mut(),
            table: table.view(),
            positions: places[0].view(),
            sequences: places[1].view(),
            norms: gain_type.map(|_| (gains.each_ref().map(|it| it.0.view()), 0.25)),
        };
        rotary(operands, Action::Run(&stream, None))?;

        for (i, own) in x.chunks_mut(size).enumerate() {
            let (position, sequence, head) = (positions[i / heads] as usize, sequences[i / heads] as usize, i % heads);
            let (is_query, is_value) = (head < query_heads, head >= query_heads + kv_heads);
            let mut result = match gain_type {
                Some(_) if !is_value => normalized(own, &gains[usize::from(!is_query)].1, 0.25),
                _ => own.to_vec(),
            };
            for j in (0..angles).filter(|_| !is_value) {
                let at =
                    |half| if position < table_rows { cos_sin[(2 * position + half) * angles + j] } else { f64::NAN };
                let (a, b) = (result[j], result[j + angles]);
                (result[j], result[j + angles]) = (a * at(0) - b * at(1), b * at(0) + a * at(1));
            }
            if is_query {
                turned.extend(result);
                continue;
            }
            own.copy_from_slice(&result);
            if sequence < batch {
                let row = (usize::from(is_value) * batch + sequence) * kv_heads + (head - query_heads) % kv_heads;
                cached[(row * capacity + position % capacity) * size..][..size].copy_from_slice(&result);
            }
        }
        for (results, exact) in [(&queries, &turned), (&qkv, &x), (&cache, &cached)] {
            assert_rounded(results, exact, 16.0)?;
        }
    }
    Ok(())
}

fn choose(logits: &Tensor, count: usize, renormalizes: bool) -> Result<(Vec<i32>, Tensor)> {
    let (shape, device) = ([logits.shape()[0], count], logits.device());
    let (mut ids, mut weights) = (Tensor::zeros(I32, &shape, device)?, Tensor::zeros(F32, &shape, device)?);
    let operands = TopK { logits: logits.view(), ids: ids.view_mut(), weights: weights.view_mut(), renormalizes };
    top_k(operands, Action::Run(&Stream::default_on(device), None))?;
    Ok((ids.to_vec()?, weights))
}

fn the_greatest_logits_win(device: Device) -> Result<()> {
    for (dtype, experts, count, renormalizes) in [(BF16, 300, 8, true), (F16, 5, 5, false), (F32, 129, 2, false)] {
        let (logits, numbers) = random(dtype, &[35, experts], 5, device)?;
        let (mut ids, mut weights) = (Vec::new(), Vec::new());
        for row in numbers.chunks(experts) {
            let mut ranked = Vec::from_iter(0..experts);
            ranked.sort_by(|&a, &b| row[b].partial_cmp(&row[a]).expect("they are numbers"));
            let total: f64 = ranked[..if renormalizes { count } else { experts }].iter().map(|&it| row[it].exp()).sum();
            ids.extend(ranked[..count].iter().map(|&it| it as i32));
            weights.extend(ranked[..count].iter().map(|&it| row[it].exp() / total));
        }
        let found = choose(&logits, count, renormalizes)?;
        assert_eq!(found.0, ids);
        assert_rounded(&found.1, &weights, 1.0)?;
    }
    let (nan, low) = (f32::NAN, f32::NEG_INFINITY);
    let odd = [[-0.0, 0.0, low, -0.0, -1.0], [1e30, low, 1e30, 0.0, low], [1.0, -nan, 2.0, nan, 0.0]];
    let (ids, weights) = choose(&tensor(odd.as_flattened(), F32, &[3, 5], device)?, 2, true)?;
    assert_eq!(ids, [0, 1, 0, 2, 1, 3]);
    assert_rounded(&weights, &[0.5, 0.5, 0.5, 0.5, f64::NAN, f64::NAN], 0.0)
}

fn a_norm_adds_its_residual(device: Device) -> Result<()> {
    // The second takes a GPU several rounds.
    for (dtype, gain_type, k) in [(BF16, F32, 1152), (F16, F16, 8200), (F32, F32, 8)] {
        let (x, gain) = (random(dtype, &[3, k], 1, device)?, random(gain_type, &[k], 2, device)?);
        let (residual, mut out) = (random(dtype, &[3, k], 3, device)?, Tensor::zeros(dtype, &[3, k], device)?);
        let operands = Normalize {
            x: x.0.view(),
            gain: gain.0.view(),
            eps: 0.25,
            residual: Some(residual.0.view()),
            out: out.view_mut(),
        };
        rms_norm(operands, Action::Run(&Stream::default_on(device), None))?;
        let normed = x.1.chunks(k).flat_map(|row| normalized(row, &gain.1, 0.25));
        assert_rounded(&out, &Vec::from_iter(normed.zip(&residual.1).map(|(a, b)| a + b)), 16.0)?;
    }
    Ok(())
}

fn wrong_operands_are_refused(device: Device) -> Result<()> {
    let (zeros, stream) = (|dtype, shape: &[usize]| Tensor::zeros(dtype, shape, device), Stream::default_on(device));
    let refusal = |columns, angles, position_type, stride| -> Result<String> {
        let (mut qkv, mut queries) = (zeros(F16, &[2, columns])?, zeros(F16, &[2, 8])?);
        let (mut cache, table) = (zeros(F16, &[2, 1, 1, 4, 8])?, zeros(F32, &[4, 2, angles])?);
        let (positions, sequences) = (zeros(position_type, &[2])?, zeros(I32, &[4])?);
        let operands = Rotary {
            qkv: qkv.view_mut(),
            queries: queries.view_mut(),
            cache: cache.view_mut(),
            table: table.view(),
            positions: positions.view(),
            sequences: sequences.strided(&[2], &[stride], 0)?,
            norms: None,
        };
        Ok(rotary(operands, Action::Run(&stream, None)).map(drop).expect_err("it is wrong").to_string())
    };
    assert!(refusal(16, 4, I32, 1)?.contains("qkv has shape [2, 16]; it must be [2, 24]"));
    assert!(refusal(24, 5, I32, 1)?.contains("8 elements and 5 angles"));
    assert!(refusal(24, 4, F32, 1)?.contains("positions is f32"));
    assert!(refusal(24, 4, I32, 2)?.contains("it must be contiguous"));
    assert!(choose(&zeros(F32, &[1, 3])?, 4, true).is_err_and(|it| it.to_string().contains("4 of 3 experts")));
    Ok(())
}
