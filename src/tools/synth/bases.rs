//! The base matrices, and the tensors that are drawn from them.

use super::layout::{BLOCK, POSITIONS, Role, Source};
use super::statistics::{fill_normal, quantile, rectified_energy};
use super::{Arch, Options};
use fastrand::Rng;
use hearth_base::quant::{DType, quantize_row};
use hearth_base::sys::try_filled;
use hearth_base::{Progress, Result};
use rayon::prelude::*;
use std::collections::HashMap;

/// Rows that are made together, from one random stream, so that the result does not depend on the threads.
const BAND: usize = 16;

struct Encoded {
    row_bytes: usize,
    data: Vec<u8>,
}

pub struct Bases {
    dtype: DType,
    matrices: HashMap<Role, Encoded>,
    /// For each neuron of the base, the offset that makes its gate fire at the wanted rate.
    gate_offsets: Vec<f32>,
}

impl Bases {
    pub fn new(options: &Options, vocab_size: usize, firing: &[f32], progress: Progress) -> Result<Self> {
        let &Options { arch, dtype, embd, ff, rank, .. } = options;
        let gate_offsets: Vec<_> = firing.iter().map(|&firing| quantile(firing * options.precision)).collect();
        let mut random = Rng::with_seed(!options.seed);
        let predictor = Predictor::new(options, &mut random)?;

        let energy: f32 = gate_offsets.iter().copied().map(rectified_energy).sum();
        let passed_by_up = if arch == Arch::Bamboo { 0.5 } else { 1.0 };
        let mut down = try_filled(ff * embd, 0.0)?;
        fill_normal(&mut random, (options.growth_per_layer() / (energy * passed_by_up)).sqrt(), &mut down);
        down.chunks_mut(embd).for_each(|row| row[..BLOCK].fill(0.0));

        let unit = (embd as f32).sqrt().recip();
        let fill = |role, first: usize, random: &mut Rng, band: &mut [f32]| match role {
            Role::Embedding => table(random, if arch == Arch::Opt { 0.95 } else { 1.0 }, 1.0, embd, band),
            Role::Positions => table(random, 0.3, 0.0, embd, band),
            Role::Head => fill_normal(random, 2.0 * unit, band),
            Role::Attention | Role::Up => fill_normal(random, unit, band),
            Role::AttentionOutput if first < BLOCK => band.fill(0.0),
            Role::AttentionOutput => fill_normal(random, options.growth_per_layer().sqrt() * unit, band),
            Role::Gate => predictor.gate(first, options.noise, random, band),
            Role::DownByNeuron => band.copy_from_slice(&down[first * embd..][..band.len()]),
            Role::Down => transpose(&down, embd, first, band),
            Role::Fc1 => band.chunks_mut(embd).zip(first..).for_each(|(row, index)| predictor.fc1(index, row)),
            Role::Fc2 => {
                band.chunks_mut(rank).zip(first..).for_each(|(row, neuron)| predictor.fc2(neuron, firing[neuron], row));
            }
        };
        let shapes = [
            (Role::Embedding, vocab_size, embd, true),
            (Role::Positions, POSITIONS, embd, arch == Arch::Opt),
            (Role::Head, vocab_size, embd, arch != Arch::Opt),
            (Role::Attention, embd, embd, true),
            (Role::AttentionOutput, embd, embd, true),
            (Role::Gate, ff, embd, true),
            (Role::Up, ff, embd, arch.is_gated()),
            (Role::DownByNeuron, ff, embd, true),
            (Role::Down, embd, ff, options.dense_twin),
            (Role::Fc1, rank, embd, true),
            (Role::Fc2, ff, rank, true),
        ];
        let mut matrices = HashMap::new();
        for (done, &(role, rows, cols, needed)) in shapes.iter().enumerate() {
            let seed = random.u64(..);
            if needed {
                let dtype = if role == Role::Head { options.head_type() } else { dtype };
                let encoded = encode(dtype, rows, cols, seed, |first, random, band| fill(role, first, random, band))?;
                matrices.insert(role, encoded);
            }
            progress("drawing weights", done as u64 + 1, shapes.len() as u64);
        }
        Ok(Self { dtype, matrices, gate_offsets })
    }

    /// Hands a tensor's bytes to `out`, a row at a time.
    pub fn emit(&self, source: &Source, out: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (role, rows, blocks, stream_rms) = match source {
            Source::Vector(values) => return values.iter().try_for_each(|value| out(&value.to_le_bytes())),
            Source::Whole(role) => return out(&self.matrices[role].data),
            Source::Shuffled { role, rows, blocks, stream_rms } => (role, rows, blocks, stream_rms),
        };
        let (base, block_bytes) = (&self.matrices[role], self.dtype.row_bytes(BLOCK));
        let mut shuffled = Vec::with_capacity(base.row_bytes);
        for &row in rows {
            let stored = &base.data[row * base.row_bytes..];
            shuffled.clear();
            for &block in blocks {
                shuffled.extend_from_slice(&stored[block * block_bytes..][..block_bytes]);
            }
            if let Some(rms) = stream_rms {
                let offset = constant_channels(self.gate_offsets[row] * rms / BLOCK as f32);
                quantize_row(self.dtype, &offset, &mut shuffled[..block_bytes])?;
            }
            out(&shuffled)?;
        }
        Ok(())
    }
}

/// Encodes the matrix that `fill` makes, given the first row of a band and that band's random stream.
fn encode(
    dtype: DType,
    rows: usize,
    cols: usize,
    seed: u64,
    fill: impl Fn(usize, &mut Rng, &mut [f32]) + Sync,
) -> Result<Encoded> {
    let row_bytes = dtype.row_bytes(cols);
    let mut data = try_filled(rows * row_bytes, 0)?;
    data.par_chunks_mut(BAND * row_bytes).enumerate().try_for_each(|(index, out)| {
        let mut band = try_filled(out.len() / row_bytes * cols, 0.0)?;
        fill(index * BAND, &mut Rng::with_seed(seed ^ index as u64).fork(), &mut band);
        quantize_row(dtype, &band, out)
    })?;
    Ok(Encoded { row_bytes, data })
}

/// The signs alternate so that the mean is zero, which a layer norm leaves alone.
fn constant_channels(size: f32) -> [f32; BLOCK] {
    std::array::from_fn(|channel| if channel % 2 == 0 { size } else { -size })
}

fn table(random: &mut Rng, deviation: f32, constant: f32, cols: usize, band: &mut [f32]) {
    fill_normal(random, deviation, band);
    band.chunks_mut(cols).for_each(|row| row[..BLOCK].copy_from_slice(&constant_channels(constant)));
}

/// Makes the columns of `matrix` from `first` on into the rows of `band`.
fn transpose(matrix: &[f32], cols: usize, first: usize, band: &mut [f32]) {
    let rows = matrix.len() / cols;
    for (index, row) in matrix.chunks(cols).enumerate() {
        band[index..].iter_mut().step_by(rows).zip(&row[first..]).for_each(|(out, &value)| *out = value);
    }
}

fn length(vector: &[f32]) -> f32 {
    vector.iter().map(|value| value * value).sum::<f32>().sqrt()
}

/// The two factors that the predictor and the gate share.
struct Predictor {
    embd: usize,
    half: usize,
    /// `A`: `half` rows, blind to the constant channels.
    projection: Vec<f32>,
    /// `w`: a unit vector of `half` values for each neuron.
    directions: Vec<f32>,
}

impl Predictor {
    fn new(options: &Options, random: &mut Rng) -> Result<Self> {
        let (embd, half) = (options.embd, options.rank / 2);
        let (mut projection, mut directions) = (try_filled(half * embd, 0.0)?, try_filled(options.ff * half, 0.0)?);
        table(random, ((embd - BLOCK) as f32).sqrt().recip(), 0.0, embd, &mut projection);
        fill_normal(random, 1.0, &mut directions);
        for direction in directions.chunks_mut(half) {
            let length = length(direction);
            direction.iter_mut().for_each(|value| *value /= length);
        }
        Ok(Self { embd, half, projection, directions })
    }

    fn fc1(&self, index: usize, row: &mut [f32]) {
        let sign = if index < self.half { 1.0 } else { -1.0 };
        let projection = &self.projection[index % self.half * self.embd..];
        row.iter_mut().zip(projection).for_each(|(out, value)| *out = sign * value);
    }

    fn fc2(&self, neuron: usize, firing: f32, row: &mut [f32]) {
        let mean_magnitude = std::f32::consts::FRAC_2_PI.sqrt();
        let lift = quantile(firing) / (self.half as f32 * mean_magnitude);
        for (index, weight) in self.directions[neuron * self.half..][..self.half].iter().enumerate() {
            (row[index], row[self.half + index]) = (lift + weight, lift - weight);
        }
    }

    /// Rows of unit length, of which `noise` is random. `band` starts as zeros.
    fn gate(&self, first: usize, noise: f32, random: &mut Rng, band: &mut [f32]) {
        // This product is most of the generator's work: four rows of `A` at a time serve the whole band from cache.
        for (group, four) in self.projection.chunks(4 * self.embd).enumerate() {
            let [a, b, c, d] = std::array::from_fn(|index| &four[index * self.embd..][..self.embd]);
            for (row, neuron) in band.chunks_mut(self.embd).zip(first..) {
                let w: [f32; 4] = std::array::from_fn(|index| self.directions[neuron * self.half + 4 * group + index]);
                for ((((sum, a), b), c), d) in row.iter_mut().zip(a).zip(b).zip(c).zip(d) {
                    *sum += w[0] * a + w[1] * b + w[2] * c + w[3] * d;
                }
            }
        }
        let (mut unseen, total) = (vec![0.0; self.embd], noise.hypot(1.0));
        for row in band.chunks_mut(self.embd) {
            fill_normal(random, noise / (self.embd as f32).sqrt(), &mut unseen);
            let length = length(row);
            row.iter_mut().zip(&unseen).for_each(|(value, unseen)| *value = (*value / length + unseen) / total);
        }
    }
}
