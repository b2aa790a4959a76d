//! Finds a plan within a budget.
//!
//! Within a layer the hottest units spare the CPU the most, which leaves their number to choose. A layer's time is
//! not convex in that number, because holding the last unit can save the exchange, so a greedy choice can be far off.
//! [`Knapsack`] therefore shares the budget out exactly but in coarse steps, and the remainder is spent greedily.

use super::{Footprint, LayerFootprint, Plan, Policy, Rates};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// The most steps that the budget, and one layer's units, are cut into. Together they bound the solver's time.
const BUDGET_STEPS: u64 = 4096;
const LAYER_STEPS: u64 = 256;

/// Plans a model whose layers have units. One that fits goes wholly to the GPU.
pub fn solve(footprint: &Footprint, budget: u64, rates: &Rates, policy: Policy) -> Plan {
    let whole = offload(footprint, budget, usize::MAX);
    if whole.head_on_gpu != footprint.cpu_only_head && whole.first_gpu_layer == footprint.cpu_only_layers {
        return whole;
    }
    let layers: Vec<_> = footprint.layers.iter().map(Ranked::new).collect();
    let mut plan;
    let counts = match policy {
        Policy::Fill => {
            plan = last_layers_that_fit(footprint, budget, usize::MAX, LayerFootprint::base_bytes);
            let mut counts = vec![0; layers.len()];
            let spare = budget - plan.bytes(footprint);
            grow(&layers, plan.first_gpu_layer, &mut counts, spare, |layer, count| Some(layer.heat_of_rank(count)));
            counts
        }
        Policy::Auto => {
            let knapsack = Knapsack::new(&layers, budget, rates);
            plan = knapsack.best_layers(footprint, budget);
            knapsack.counts(plan.first_gpu_layer, budget - plan.bytes(footprint))
        }
    };
    plan.hot = layers.iter().zip(counts).map(|(layer, count)| layer.hottest(count)).collect();
    plan
}

/// Whole layers, counted as `n_gpu_layers` counts them: the head, then layers from the last. Stops at the budget.
pub fn offload(footprint: &Footprint, budget: u64, n_gpu_layers: usize) -> Plan {
    let whole = |layer: &LayerFootprint| layer.base_bytes().saturating_add(layer.bytes_of(layer.units()));
    let mut plan = last_layers_that_fit(footprint, budget, n_gpu_layers, whole);
    for (hot, layer) in plan.hot.iter_mut().zip(&footprint.layers).skip(plan.first_gpu_layer) {
        hot.extend(0..layer.units() as u32);
    }
    plan
}

fn last_layers_that_fit(footprint: &Footprint, budget: u64, limit: usize, bytes: fn(&LayerFootprint) -> u64) -> Plan {
    let mut plan = Plan::cpu_only(footprint.layers.len());
    let Some(mut spare) = budget.checked_sub(footprint.scratch_bytes).filter(|_| limit > 0) else { return plan };
    plan.head_on_gpu = !footprint.cpu_only_head && spend(&mut spare, footprint.head_bytes);
    let from_last = footprint.layers[footprint.cpu_only_layers..].iter().rev().take(limit - 1);
    plan.first_gpu_layer -= from_last.take_while(|layer| spend(&mut spare, bytes(layer))).count();
    plan
}

/// Takes `bytes` out of `spare` if they are there.
fn spend(spare: &mut u64, bytes: u64) -> bool {
    spare.checked_sub(bytes).map(|left| *spare = left).is_some()
}

/// Adds one unit at a time where `worth` is highest, until nothing that has any fits. Returns the bytes left.
fn grow(
    layers: &[Ranked<'_>],
    first: usize,
    counts: &mut [usize],
    mut spare: u64,
    worth: impl Fn(&Ranked<'_>, usize) -> Option<f64>,
) -> u64 {
    let next = |index: usize, count: usize| {
        let worth = (count < layers[index].order.len()).then(|| worth(&layers[index], count))??;
        // Floats that are not negative order as their bits do.
        Some((worth.to_bits(), Reverse(count), index))
    };
    let mut queue: BinaryHeap<_> = (first..layers.len()).filter_map(|index| next(index, counts[index])).collect();
    while let Some((_, _, index)) = queue.pop() {
        if spend(&mut spare, layers[index].footprint.unit_bytes) {
            counts[index] += 1;
            queue.extend(next(index, counts[index]));
        }
    }
    spare
}

/// A layer with its units sorted by heat.
struct Ranked<'a> {
    footprint: &'a LayerFootprint,
    order: Vec<u32>,
    /// The summed heat of the first `n` units of `order`, for every `n`.
    covered: Vec<f64>,
}

impl<'a> Ranked<'a> {
    fn new(footprint: &'a LayerFootprint) -> Self {
        let key = |(unit, heat): (usize, &f32)| u64::from(!heat.abs().to_bits()) << 32 | unit as u64;
        let mut keys: Vec<u64> = footprint.heat.iter().enumerate().map(key).collect();
        keys.sort_unstable();
        let order: Vec<u32> = keys.into_iter().map(|key| key as u32).collect();
        let mut covered = vec![0.0; order.len() + 1];
        for (rank, &unit) in order.iter().enumerate() {
            covered[rank + 1] = covered[rank] + f64::from(footprint.heat[unit as usize]);
        }
        Self { footprint, order, covered }
    }

    fn heat_of_rank(&self, rank: usize) -> f64 {
        self.footprint.heat[self.order[rank] as usize].abs().into()
    }

    fn total_heat(&self) -> f64 {
        self.covered[self.order.len()]
    }

    fn total_bytes(&self) -> u64 {
        self.footprint.bytes_of(self.order.len())
    }

    /// The time for the units of a GPU layer that holds the `count` hottest.
    fn seconds(&self, count: usize, rates: &Rates) -> f64 {
        if count == self.order.len() {
            return rates.whole(self.footprint, self.total_heat());
        }
        rates.split(self.footprint, self.covered[count], self.total_heat() - self.covered[count])
    }

    fn count_within(&self, bytes: u64) -> usize {
        bytes.checked_div(self.footprint.unit_bytes).unwrap_or(u64::MAX).min(self.order.len() as u64) as usize
    }

    fn hottest(&self, count: usize) -> Vec<u32> {
        let mut chosen = vec![false; self.order.len()];
        self.order[..count].iter().for_each(|&unit| chosen[unit as usize] = true);
        (0..self.order.len() as u32).filter(|&unit| chosen[unit as usize]).collect()
    }
}

/// The least time for the units of every run of last layers, at every budget.
struct Knapsack<'a> {
    layers: &'a [Ranked<'a>],
    rates: &'a Rates,
    step_bytes: u64,
    /// `least[first][steps]` is for the layers from `first` on, given at most `steps` steps of memory.
    least: Vec<Vec<f64>>,
}

impl<'a> Knapsack<'a> {
    fn new(layers: &'a [Ranked<'a>], budget: u64, rates: &'a Rates) -> Self {
        let largest = layers.iter().map(Ranked::total_bytes).max().unwrap_or(0);
        let span = budget.min(layers.iter().map(Ranked::total_bytes).fold(0, u64::saturating_add));
        // With few units, such as experts, steps can be whole units and nothing is lost to rounding.
        let unit = layers.iter().map(|layer| layer.footprint.unit_bytes).fold(0, common_divisor).max(1);
        let step_bytes = (span / BUDGET_STEPS).max(largest / LAYER_STEPS).max(1).next_multiple_of(unit);
        let all_whole = layers.iter().map(|layer| layer.total_bytes().div_ceil(step_bytes)).sum();
        let steps = (budget / step_bytes).min(all_whole) as usize;

        let mut knapsack = Self { layers, rates, step_bytes, least: vec![vec![0.0; steps + 1]; layers.len() + 1] };
        for index in (0..layers.len()).rev() {
            let mut least = vec![f64::INFINITY; steps + 1];
            for (taken, _, seconds) in knapsack.choices(index, steps) {
                for (least, later) in least[taken..].iter_mut().zip(&knapsack.least[index + 1]) {
                    *least = least.min(later + seconds);
                }
            }
            knapsack.least[index] = least;
        }
        knapsack
    }

    /// What a layer can do with up to `steps` steps: those it takes, the units they hold, and its time then.
    fn choices(&self, index: usize, steps: usize) -> impl Iterator<Item = (usize, usize, f64)> {
        let layer = &self.layers[index];
        (0..=steps.min(layer.total_bytes().div_ceil(self.step_bytes) as usize)).map(move |taken| {
            let count = layer.count_within(taken as u64 * self.step_bytes);
            (taken, count, layer.seconds(count, self.rates))
        })
    }

    fn steps_within(&self, bytes: u64) -> usize {
        (bytes / self.step_bytes).min(self.least[0].len() as u64 - 1) as usize
    }

    /// Chooses which layers run on the GPU, and whether the head does. The plan has no units yet.
    fn best_layers(&self, footprint: &Footprint, budget: u64) -> Plan {
        let rates = self.rates;
        let on_cpu = |layer: &Ranked<'_>| {
            rates.base(layer.footprint, false) + rates.units(layer.footprint, layer.total_heat(), false)
        };
        let all_on_cpu: f64 = self.layers.iter().map(on_cpu).sum();
        let head = |on_gpu| rates.read(footprint.head_bytes as f64, on_gpu);
        let (mut plan, mut best) = (Plan::cpu_only(self.layers.len()), all_on_cpu + head(false));
        for head_on_gpu in [!footprint.cpu_only_head, false] {
            let mut spare = budget;
            let mut fits = spend(&mut spare, footprint.scratch_bytes)
                && spend(&mut spare, if head_on_gpu { footprint.head_bytes } else { 0 });
            let mut without_hot_units = all_on_cpu + head(head_on_gpu) + rates.exchange_seconds;
            let mut first = self.layers.len();
            while fits {
                let seconds = without_hot_units + self.least[first][self.steps_within(spare)];
                if seconds < best {
                    (best, plan.first_gpu_layer, plan.head_on_gpu) = (seconds, first, head_on_gpu);
                }
                let Some(layer) = self.layers[footprint.cpu_only_layers..first].last() else { break };
                first -= 1;
                fits = spend(&mut spare, layer.footprint.base_bytes());
                without_hot_units += rates.base(layer.footprint, true) - on_cpu(layer);
            }
        }
        plan
    }

    /// How many units each layer gets out of `spare` bytes.
    fn counts(&self, first: usize, mut spare: u64) -> Vec<usize> {
        let mut counts = vec![0; self.layers.len()];
        let mut steps = self.steps_within(spare);
        for (index, layer) in self.layers.iter().enumerate().skip(first) {
            let total = |&(taken, _, seconds): &(usize, usize, f64)| seconds + self.least[index + 1][steps - taken];
            let best = self.choices(index, steps).min_by(|a, b| total(a).total_cmp(&total(b)));
            let (taken, count, _) = best.unwrap_or_default();
            counts[index] = count;
            steps -= taken;
            spare -= layer.footprint.bytes_of(count);
        }
        spare = grow(self.layers, first, &mut counts, spare, |layer, count| {
            let saved = layer.seconds(count, self.rates) - layer.seconds(count + 1, self.rates);
            (saved > 0.0).then(|| saved / layer.footprint.unit_bytes as f64)
        });
        for (layer, count) in self.layers.iter().zip(&mut counts).skip(first) {
            let all = layer.order.len();
            let faster_whole = layer.seconds(all, self.rates) < layer.seconds(*count, self.rates);
            if faster_whole && spend(&mut spare, layer.footprint.bytes_of(all - *count)) {
                *count = all;
            }
        }
        counts
    }
}

fn common_divisor(mut a: u64, mut b: u64) -> u64 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}
