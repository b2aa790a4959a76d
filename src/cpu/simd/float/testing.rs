//! Seeded inputs and comparisons for the tests of the float kernels.

pub(crate) struct Noise(pub fastrand::Rng);

impl Noise {
    pub(crate) fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())]
    }

    /// Values spread evenly over `-range..range`.
    pub(crate) fn values(&mut self, count: usize, range: f32) -> Vec<f32> {
        (0..count).map(|_| (2.0 * self.0.f32() - 1.0) * range).collect()
    }
}

/// Asserts that each error is within `tolerance`: absolute below 1, and relative above.
#[track_caller]
pub(crate) fn assert_close(ours: &[f32], exact: impl IntoIterator<Item = f64>, tolerance: f64) {
    let exact: Vec<f64> = exact.into_iter().collect();
    assert_eq!(ours.len(), exact.len());
    for (index, (&ours, exact)) in ours.iter().zip(exact).enumerate() {
        let error = (f64::from(ours) - exact).abs() / exact.abs().max(1.0);
        assert!(error <= tolerance, "value {index} is {ours}, not {exact}");
    }
}
