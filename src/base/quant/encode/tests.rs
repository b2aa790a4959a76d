use super::*;
use crate::quant::dequantize_row;

/// Each type with the relative RMS error that it must stay under on bell-shaped weights.
const TYPES: [(DType, f32); 11] = [
    (DType::F32, 1e-9),
    (DType::F16, 3e-4),
    (DType::BF16, 2e-3),
    (DType::Q8_0, 6e-3),
    (DType::Q6_K, 0.018),
    (DType::Q5_K, 0.037),
    (DType::Q5_1, 0.037),
    (DType::Q5_0, 0.042),
    (DType::Q4_K, 0.073),
    (DType::Q4_1, 0.073),
    (DType::Q4_0, 0.085),
];

fn bell(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| (0..12).map(|_| rng.f32() - 0.5).sum::<f32>() * 0.02).collect()
}

fn round_trip(dtype: DType, values: &[f32], importance: Option<&[f32]>) -> Vec<f32> {
    let mut bytes = vec![0xa5; dtype.row_bytes(values.len())];
    quantize_row_weighted(dtype, values, importance, &mut bytes).unwrap();
    let mut decoded = vec![0.0; values.len()];
    dequantize_row(dtype, &bytes, &mut decoded);
    decoded
}

fn relative_error(values: &[f32], decoded: &[f32], weight: impl Fn(usize) -> f32) -> f32 {
    let miss: f32 = (0..values.len()).map(|i| weight(i) * (values[i] - decoded[i]).powi(2)).sum();
    (miss / (0..values.len()).map(|i| weight(i) * values[i].powi(2)).sum::<f32>()).sqrt()
}

#[test]
fn every_type_is_as_exact_as_its_bits_allow() {
    let values = bell(&mut fastrand::Rng::with_seed(1), 16384);
    for (dtype, bound) in TYPES {
        let error = relative_error(&values, &round_trip(dtype, &values, None), |_| 1.0);
        assert!(error < bound, "{dtype}: {error}");
    }
}

#[test]
fn odd_blocks_survive() {
    let blocks: [fn(usize) -> f32; 6] = [
        |_| 0.75,
        |_| -0.75,
        |i| if i == 77 { 900.0 } else { 0.0 },
        |i| 5.0 + i as f32 / 256.0,
        |i| if i % 2 == 0 { 65504.0 } else { -65504.0 },
        |i| if i < 128 { 0.0 } else { (i % 7) as f32 - 3.0 },
    ];
    for (dtype, _) in TYPES {
        for (case, block) in blocks.iter().enumerate() {
            let values: Vec<f32> = (0..256).map(block).collect();
            let error = relative_error(&values, &round_trip(dtype, &values, None), |_| 1.0);
            assert!(error < 0.1, "{dtype}, block {case}: {error}");
        }
        for tiny in [0.0, 1e-42, -1e-30] {
            assert!(round_trip(dtype, &[tiny; 256], None).iter().all(|value| value.abs() < 1e-20), "{dtype}, {tiny}");
        }
    }
}

#[test]
fn importance_moves_the_error_to_other_columns() {
    let values = bell(&mut fastrand::Rng::with_seed(2), 8192);
    let importance: Vec<f32> = (0..values.len()).map(|i| if i % 8 == 3 { 100.0 } else { 1.0 }).collect();
    for dtype in [DType::Q4_0, DType::Q4_1, DType::Q4_K, DType::Q6_K] {
        let error = |given| relative_error(&values, &round_trip(dtype, &values, given), |i| importance[i]);
        assert!(error(Some(&importance)) < 0.9 * error(None), "{dtype}");
    }
}

#[test]
fn what_cannot_be_stored_is_refused() {
    for value in [f32::NAN, f32::INFINITY, 1e6] {
        assert!(quantize_row(DType::F16, &[value], &mut [0; 2]).is_err());
        assert!(quantize_row(DType::Q8_0, &[value; 32], &mut [0; 34]).is_err());
    }
    assert!(quantize_row(DType::Q4_0, &[0.0; 31], &mut []).is_err());
    assert!(quantize_row(DType::Q2_K, &[0.0; 256], &mut [0; 84]).is_err());
}
