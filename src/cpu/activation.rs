//! FFN activation functions.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// The tanh approximation.
    Gelu,
    Relu,
    ReluSquared,
    /// Zero below the threshold, unchanged from it on.
    FatRelu(f32),
}

impl Activation {
    /// Whether the function gives exact zeros, whose neurons can be skipped.
    pub fn is_sparse(self) -> bool {
        matches!(self, Self::Relu | Self::ReluSquared | Self::FatRelu(_))
    }

    #[inline]
    pub fn of(self, x: f32) -> f32 {
        match self {
            Self::Silu => x / (1.0 + (-x).exp()),
            Self::Gelu => 0.5 * x * (1.0 + (0.797_884_6 * x * (1.0 + 0.044_715 * x * x)).tanh()),
            Self::Relu => x.max(0.0),
            Self::ReluSquared => x.max(0.0) * x.max(0.0),
            Self::FatRelu(threshold) if x >= threshold => x,
            Self::FatRelu(_) => 0.0,
        }
    }

    pub fn apply(self, values: &mut [f32]) {
        values.iter_mut().for_each(|x| *x = self.of(*x));
    }
}
