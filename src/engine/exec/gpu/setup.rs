//! Giving a new context its share of a GPU, or less of one when that fails.

use super::resident::Resident;
use super::{Accelerator, Needs};
use crate::exec::{Capacity, Reg};
use crate::model::{Model, Spec};
use crate::placement::{self, Footprint, Plan, Policy, Rates};
use hearth_base::settings::{self, ByteSize};
use hearth_base::{During, Result, debug, ensure, info, warn};
use hearth_gpu::{Card, Device, MAX_TOKENS, Survey, check, check_process, survey};
use std::sync::{Arc, PoisonError};

/// Steps are shortened until scratch space takes no more than this part of the budget, down to [`SHORTEST_STEP`].
const SCRATCH_DIVISOR: u64 = 8;
const SHORTEST_STEP: usize = 16;
/// Each attempt after a failure asks for three quarters of what the last one did.
const ATTEMPTS: usize = 12;

/// What a context asks for, beyond its [`Capacity`].
pub struct Wishes {
    /// Whether [`Capacity::step_tokens`] may be lowered, which changes no result of a causal model.
    pub may_shorten_steps: bool,
    /// The most bytes for experts; 0 leaves it to placement.
    pub expert_cache: u64,
}

/// Whether there is a card to use, without opening it.
pub fn has_gpu() -> bool {
    Survey::choose(0).is_ok_and(|card| card.is_some_and(Card::is_supported))
}

/// What the model and one context would take of a budget, with the model's profile if it has one. This settles the
/// length of a step in `capacity`.
pub fn footprint(
    model: &Model,
    spec: &Spec,
    needs: &Needs,
    capacity: &mut Capacity,
    wishes: &Wishes,
    budget: u64,
) -> Result<Footprint> {
    // Kernels count a register's values in 32 bits.
    let widest = needs.widths.registers[..Reg::Logits as usize].iter().max();
    let most = MAX_TOKENS.min(i32::MAX as usize / widest.map_or(1, |&width| width.max(1)));
    while wishes.may_shorten_steps && capacity.step_tokens > SHORTEST_STEP {
        if capacity.step_tokens <= most && needs.scratch_bytes(spec, capacity) <= budget / SCRATCH_DIVISOR {
            break;
        }
        capacity.step_tokens = (capacity.step_tokens / 2).max(SHORTEST_STEP);
    }
    ensure!(capacity.step_tokens <= most, "a GPU takes at most {most} tokens in a step");
    let mut footprint = needs.footprint(spec, capacity);
    let units: Vec<_> = footprint.layers.iter().map(|layer| layer.units()).collect();
    footprint.set_heat(crate::profile::load(model.files(), &units));
    Ok(footprint)
}

/// `None` means that the context runs on the CPU alone. Only a bad setting is an error: trouble with the device is
/// logged, and less of it is used or none.
pub fn attach(
    model: &Model,
    capacity: &mut Capacity,
    wishes: &Wishes,
    needs: impl FnOnce() -> Result<Needs>,
) -> Result<Option<Accelerator>> {
    if model.offload().layers == Some(0) {
        return Ok(None);
    }
    let budget = settings::parse::<ByteSize>("HEARTH_VRAM_BUDGET")?.map(|size| size.0);
    let policy = Policy::from_settings()?;
    let Some(card) = Survey::choose(model.offload().device)? else {
        if settings::get("HEARTH_DEVICE").is_none() {
            survey().problems.iter().for_each(|problem| info!("no GPU through {problem}"));
        }
        return Ok(None);
    };
    if let Some(budget) = budget.filter(|&budget| budget < check::SELF_TEST_BYTES as u64) {
        info!("placement: everything on the CPU, as a VRAM budget of {budget} bytes holds nothing");
        return Ok(None);
    }
    let mut setup = Setup { model, spec: model.runnable()?, needs: needs()?, capacity: *capacity, wishes, policy };
    let accelerator = setup.attach(card, budget).unwrap_or_else(|cause| {
        warn!("not using {card}, so everything runs on the CPU: {cause}");
        None
    });
    if accelerator.is_some() {
        *capacity = setup.capacity;
    }
    Ok(accelerator)
}

struct Setup<'a> {
    model: &'a Model,
    spec: &'a Spec,
    needs: Needs,
    capacity: Capacity,
    wishes: &'a Wishes,
    policy: Policy,
}

impl Setup<'_> {
    fn attach(&mut self, card: &'static Card, budget: Option<u64>) -> Result<Option<Accelerator>> {
        check_process()?;
        // Held throughout, so that contexts made at the same time upload one copy.
        let mut shared = self.model.on_device.lock().unwrap_or_else(PoisonError::into_inner);
        let mut device = None;
        if let Some(resident) = shared.clone().and_then(|any| any.downcast::<Resident>().ok()) {
            let footprint = self.fit_to(resident.device.budget())?;
            let plan = resident.plan.share(&footprint, resident.device.room());
            let is_whole = plan.uses_gpu() && plan.first_gpu_layer == resident.plan.first_gpu_layer;
            // Weights that no other context uses are placed afresh if they leave this one too little room.
            if is_whole || Arc::strong_count(&resident) > 2 {
                return self.join(&resident, &footprint);
            }
            (device, *shared) = (Some(resident.device.clone()), None);
        }
        let device = device.map_or_else(|| open(card, budget), Ok)?;
        let accelerator = self.place(&device)?;
        *shared = accelerator.as_ref().map(|accelerator| accelerator.resident.clone() as _);
        Ok(accelerator)
    }

    /// Uses weights that are already on the card, asking for less beside them after each failure.
    fn join(&self, resident: &Arc<Resident>, footprint: &Footprint) -> Result<Option<Accelerator>> {
        let device = &resident.device;
        with_less(device, |room| {
            let plan = resident.plan.share(footprint, room);
            let make = || Accelerator::new(resident.clone(), &plan, &self.needs, self.spec, &self.capacity);
            let made = plan.uses_gpu().then(make).transpose();
            let report = |_: &_| self.report(device.card(), &plan, footprint, device.budget());
            Ok((plan.context_bytes(footprint), made.inspect(report)))
        })
    }

    fn fit_to(&mut self, budget: u64) -> Result<Footprint> {
        footprint(self.model, self.spec, &self.needs, &mut self.capacity, self.wishes, budget)
    }

    fn plan(&self, footprint: &Footprint, budget: u64) -> Plan {
        let layers = self.model.offload().layers.unwrap_or(usize::MAX);
        let has_experts = self.needs.widths.experts_used > 0;
        if has_experts && self.wishes.expert_cache > 0 {
            let others: u64 = footprint.layers.iter().map(|layer| layer.fixed_bytes + layer.kv_bytes).sum();
            let wanted =
                self.wishes.expert_cache.saturating_add(others + footprint.head_bytes + footprint.scratch_bytes);
            placement::solve(footprint, budget.min(wanted), &Rates::default(), Policy::Fill)
        } else if self.spec.is_sparse() || (has_experts && layers > footprint.layers.len()) {
            placement::solve(footprint, budget, &Rates::default(), self.policy)
        } else {
            placement::offload(footprint, budget, layers)
        }
    }

    /// Plans and uploads, asking for less after each failure.
    fn place(&mut self, device: &Arc<Device>) -> Result<Option<Accelerator>> {
        with_less(device, |budget| {
            let footprint = self.fit_to(budget)?;
            let plan = self.plan(&footprint, budget);
            let upload = || {
                let resident = Arc::new(Resident::upload(device, &self.needs, &footprint, plan.clone())?);
                Accelerator::new(resident, &plan, &self.needs, self.spec, &self.capacity)
            };
            let made = plan.uses_gpu().then(upload).transpose();
            Ok((plan.bytes(&footprint), made.inspect(|_| self.report(device.card(), &plan, &footprint, budget))))
        })
    }

    fn report(&self, card: &Card, plan: &Plan, footprint: &Footprint, budget: u64) {
        let (layers, first) = (footprint.layers.len(), plan.first_gpu_layer);
        if let Some((layer, what)) = self.needs.last_obstacle(self.spec, &self.capacity) {
            info!("placement: layers 0 to {layer} stay on the CPU, as there is no GPU kernel for {what}");
        }
        if let Some(what) = self.needs.head.obstacle.as_ref().filter(|_| first < layers) {
            info!("placement: the head stays on the CPU, as there is no GPU kernel for {what}");
        }
        if !plan.uses_gpu() {
            return info!("placement: everything on the CPU, with a VRAM budget of {} on {card}", size(budget));
        }
        if self.needs.layers[first..].iter().any(|layer| layer.has_cpu_step) {
            info!("placement: the recurrent layers' states stay on the CPU, as there is no GPU kernel for them");
        }
        let split: Vec<_> = (first..layers).filter(|&layer| plan.is_split(footprint, layer)).collect();
        let hot: usize = split.iter().map(|&layer| plan.hot[layer].len()).sum();
        let all: usize = split.iter().map(|&layer| footprint.layers[layer].units()).sum();
        let units = if self.spec.is_sparse() { "neurons" } else { "experts" };
        info!(
            "placement: {} of {layers} layers{} on {card}{}; {} of weights and {} of cache and scratch, within {}",
            layers - first,
            if plan.head_on_gpu { " and the head" } else { "" },
            if all > 0 {
                format!(", {} of them split with {hot} of {all} {units} hot", split.len())
            } else {
                String::new()
            },
            size(plan.weight_bytes(footprint)),
            size(plan.context_bytes(footprint)),
            size(budget),
        );
    }
}

/// Gives `attempt` the device's room, and less after each failure. It returns the bytes that it wanted, and its outcome.
fn with_less<T>(device: &Device, mut attempt: impl FnMut(u64) -> Result<(u64, Result<T>)>) -> Result<T> {
    let mut room = device.room();
    for _ in 1..ATTEMPTS {
        match attempt(room)? {
            (wanted, Err(cause)) => {
                room = wanted / 4 * 3;
                warn!("cannot place {} on {}, so trying {}: {cause}", size(wanted), device.card(), size(room));
            }
            (_, made) => return made,
        }
    }
    attempt(room)?.1
}

fn open(card: &'static Card, budget: Option<u64>) -> Result<Arc<Device>> {
    let device = Device::open(card, budget)?;
    check::self_test(&device).during(|| "the self-test failed")?;
    debug!("{card} passed its self-test");
    Ok(device)
}

fn size(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
