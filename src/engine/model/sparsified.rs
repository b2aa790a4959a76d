//! What only a file from `hearth sparsify` has. `docs/sparsify.md` describes the format.

use super::spec::{Ffn, Layer, Linear, Mixer};
use super::{Spec, Vector, Weight};
use hearth_base::quant::columns::{Coding, Columns};
use hearth_base::{Result, ensure};

/// The key that says which layout the file follows, and the one layout that exists.
pub const VERSION_KEY: &str = "hearth.sparse.version";
pub const VERSION: u32 = 1;
/// How many rows of a screened head are computed exactly.
pub const SHORTLIST_KEY: &str = "hearth.sparse.shortlist";

/// A matrix with a row of codes for each input.
#[derive(Clone)]
pub struct ByInput {
    pub coding: Coding,
    pub outputs: usize,
    /// Both are rows of bytes.
    pub codes: Weight,
    pub headers: Weight,
}

impl ByInput {
    /// The matrix whose codes and then headers have taken the place of `weight`'s rows.
    pub(super) fn within(weight: &Weight) -> Self {
        let coding = Coding::Moved(weight.dtype);
        let [codes, headers] = coding.shapes(weight.cols, weight.rows);
        let (codes, headers) = (weight.bytes_from(0, codes), weight.bytes_from(codes[0] * codes[1], headers));
        Self { coding, outputs: weight.rows, codes, headers }
    }

    pub fn inputs(&self) -> usize {
        self.codes.rows
    }

    pub fn bytes(&self) -> usize {
        self.codes.bytes() + self.headers.bytes()
    }

    pub fn columns(&self) -> Columns<'_> {
        let (codes, headers) = (self.codes.matrix().data, self.headers.matrix().data);
        Columns { coding: self.coding, inputs: self.inputs(), outputs: self.outputs, codes, headers }
    }

    /// Refuses weights that are NaN or infinite. A code cannot be either, so one input of each block tells.
    fn check_values(&self) -> Result<()> {
        let mut weights = vec![0.0; self.outputs];
        for input in (0..self.inputs()).step_by(if self.coding.is_float() { 1 } else { 32 }) {
            self.columns().read_input(input, &mut weights);
            ensure!(
                weights.iter().all(|x| x.is_finite()),
                "tensor {} holds a value that is not finite",
                self.codes.tensor
            );
        }
        Ok(())
    }
}

/// A matrix that reads less in generation: an input within its limit of its centre counts as being at the centre.
pub struct Thresholded {
    pub matrix: ByInput,
    pub centres: Vector,
    pub limits: Vector,
    /// The product with `centres`.
    pub at_rest: Vector,
}

/// A cheap copy of a matrix: `x` to `copy(x) + bias`.
#[derive(Clone)]
pub struct Estimate {
    pub copy: Cheap,
    pub bias: Vector,
}

#[derive(Clone)]
pub enum Cheap {
    /// Its outputs may be padded.
    LowBit(ByInput),
    /// Two factors, in the order of their use.
    LowRank(Box<[Linear; 2]>),
}

impl Estimate {
    pub fn bytes(&self) -> usize {
        match &self.copy {
            Cheap::LowBit(matrix) => matrix.bytes(),
            Cheap::LowRank(factors) => factors.iter().map(|factor| factor.weight.bytes()).sum(),
        }
    }
}

/// In generation the head is estimated, and only about `shortlist` of the highest logits are computed exactly.
pub struct Screen {
    /// A logit's estimate is `means . x + estimate(gains * x)`.
    pub means: Vector,
    pub gains: Vector,
    pub estimate: Estimate,
    pub shortlist: usize,
}

impl Layer {
    /// The products that every generated token passes through whole, unless they have thresholds.
    pub fn linears(&self) -> Vec<&Linear> {
        let mut linears = Vec::new();
        match &self.mixer.body {
            Mixer::Attention(attention) => {
                linears.push(&attention.query);
                linears.extend(attention.key_value.iter().flat_map(|pair| [&pair.key, &pair.value]));
                linears.push(&attention.output);
            }
            Mixer::DeltaNet(net) => linears.extend([&net.input, &net.gate, &net.strength, &net.decay, &net.output]),
        }
        linears.extend(self.cross.iter().flat_map(|cross| [&cross.body.query, &cross.body.output]));
        match &self.ffn.body {
            Ffn::Dense(ffn) => linears.extend(ffn.linears()),
            Ffn::Experts(ffn) => linears.extend(ffn.shared.iter().flat_map(|shared| shared.ffn.linears())),
            Ffn::Sparse(_) => {}
        }
        linears
    }
}

impl Spec {
    /// Refuses weights that are NaN or infinite in the matrices that are stored by input.
    pub(super) fn check_moved_values(&self) -> Result<()> {
        let sparse =
            self.layers.iter().filter_map(|it| if let Ffn::Sparse(ffn) = &it.ffn.body { Some(ffn) } else { None });
        let screen = self.head.iter().flat_map(|head| &head.screen).map(|screen| &screen.estimate);
        let estimates = sparse.clone().flat_map(|ffn| &ffn.estimate).chain(screen);
        let low_bit = estimates.filter_map(|it| if let Cheap::LowBit(matrix) = &it.copy { Some(matrix) } else { None });
        let linears = self.layers.iter().flat_map(Layer::linears);
        let thresholded = linears.filter_map(|linear| Some(&linear.thresholded.as_ref()?.matrix));
        thresholded.chain(low_bit).chain(sparse.flat_map(|ffn| &ffn.moved_down)).try_for_each(ByInput::check_values)
    }
}
