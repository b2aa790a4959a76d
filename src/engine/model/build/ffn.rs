//! Dense, sparse and expert FFNs.

use super::reader::{ANY, Reader};
use super::{Site, sparsified};
use crate::model::arch::{Gate, Routing};
use crate::model::spec::*;
use hearth_base::gguf::Magic;
use hearth_base::{Result, bail, ensure, settings};
use hearth_cpu::Activation;

const MAX_EXPERTS: usize = 4096;
/// An expert takes far more memory to describe than it need take of a file.
const MAX_ALL_EXPERTS: usize = 1 << 17;

pub fn ffn(r: &Reader<'_>, site: &Site, width: usize) -> Result<Ffn> {
    Ok(if r.files.magic == Magic::PowerInfer {
        Ffn::Sparse(sparse(r, site, width)?.into())
    } else if sparsified::is_neuron_major(r, site) {
        let gated = has_gate(r, &site.name("ffn_gate"));
        Ffn::Sparse(sparsified::sparse_ffn(r, site, width, gated, gating(r, r.arch.gating)?)?.into())
    } else if r.has(&site.name("ffn_gate_inp")) {
        Ffn::Experts(experts(r, site, width)?.into())
    } else {
        Ffn::Dense(dense(r, site, "", width)?.into())
    })
}

fn has_gate(r: &Reader<'_>, name: &str) -> bool {
    r.arch.gate == Gate::Separate || r.arch.gate == Gate::Optional && r.has(name)
}

/// The architecture's gating, unless `hearth.ffn_activation` names another.
fn gating(r: &Reader<'_>, default: Gating) -> Result<Gating> {
    let metadata = &r.files.metadata;
    Ok(match metadata.text("hearth.ffn_activation")?.map(str::to_ascii_lowercase).as_deref() {
        None => default,
        Some("silu") => Gating::Plain(Activation::Silu),
        Some("gelu") => Gating::Plain(Activation::Gelu),
        Some("relu") => Gating::Plain(Activation::Relu),
        Some("relu2") => Gating::Plain(Activation::ReluSquared),
        Some("drelu") => Gating::DoubleRelu,
        Some("fatrelu") => {
            let threshold = metadata.float("hearth.ffn_activation_threshold")?.unwrap_or(0.01);
            ensure!(threshold >= 0.0, "hearth.ffn_activation_threshold is {threshold}, but cannot be negative");
            Gating::Plain(Activation::FatRelu(threshold))
        }
        Some(other) => {
            bail!("hearth.ffn_activation is '{other:.60}', not one of silu, gelu, relu, relu2, drelu, fatrelu")
        }
    })
}

/// The FFN whose tensors' names end in `suffix`.
fn dense(r: &Reader<'_>, site: &Site, suffix: &str, width: usize) -> Result<DenseFfn> {
    let name = |matrix: &str| site.name(&format!("ffn_{matrix}{suffix}"));
    let down = r.linear(&name("down"), ANY, width)?;
    let neurons = down.weight.cols;
    let (gate, up) = if r.arch.gate == Gate::Fused {
        let [gate, up] = r.split(&r.linear(&name("up"), width, 2 * neurons)?, [neurons; 2]);
        (Some(gate), up)
    } else {
        let gate = has_gate(r, &name("gate")).then(|| r.linear(&name("gate"), width, neurons));
        (gate.transpose()?, r.linear(&name("up"), width, neurons)?)
    };
    let default =
        if r.arch.gate == Gate::Optional && gate.is_some() { Gating::Plain(Activation::Gelu) } else { r.arch.gating };
    Ok(DenseFfn { gate, up, down, gating: gating(r, default)? })
}

fn sparse(r: &Reader<'_>, site: &Site, width: usize) -> Result<SparseFfn> {
    let up = r.weight(&site.name("ffn_up"), &[width, ANY])?;
    let shape = [width, up.rows];
    let gate = has_gate(r, &site.name("ffn_gate")).then(|| r.weight(&site.name("ffn_gate"), &shape));
    let fc1 = r.weight(&site.name("fc1"), &[width, ANY])?;
    let fc2 = r.weight(&site.name("fc2"), &[fc1.rows, up.rows])?;
    let threshold = match settings::parse("HEARTH_SPARSE_THRESHOLD")? {
        Some(threshold) => threshold,
        None => r.files.metadata.float("powerinfer.sparse_threshold")?.unwrap_or(0.0),
    };
    ensure!(!f32::is_nan(threshold), "the sparse threshold is not a number");
    // PowerInfer's files hold ReLU variants of architectures that otherwise use a smooth activation.
    let relu = if r.arch.gating.activation().is_sparse() { r.arch.gating } else { Gating::Plain(Activation::Relu) };
    Ok(SparseFfn {
        predictor: Some(Predictor { fc1, fc2, threshold }),
        estimate: None,
        moved_down: None,
        gate: gate.transpose()?,
        up_bias: if r.arch.gate == Gate::Absent { r.vector(&site.name("ffn_up.bias"), up.rows)? } else { None },
        up,
        down_t: r.weight(&site.name("ffn_down_t"), &shape)?,
        down_bias: r.vector(&site.name("ffn_down_t.bias"), width)?,
        gating: gating(r, relu)?,
    })
}

fn experts(r: &Reader<'_>, site: &Site, width: usize) -> Result<ExpertFfn> {
    let (count, used) = (r.required("expert_count")?, r.required_at("expert_used_count", site.index)?);
    ensure!(used <= count && count <= MAX_EXPERTS, "cannot use {used} of {count} experts; the limit is {MAX_EXPERTS}");
    let all = count * (site.layer + 1);
    ensure!(all <= MAX_ALL_EXPERTS, "the layers have over {MAX_ALL_EXPERTS} experts in all, which is the limit");
    let stack = |name: &str, cols, rows| r.linears(&site.name(name), cols, rows, count);
    let downs = stack("ffn_down_exps", ANY, width)?;
    let neurons = downs[0].weight.cols;
    let gates_and_ups: Vec<[Linear; 2]> = if r.has(&site.name("ffn_gate_up_exps")) {
        stack("ffn_gate_up_exps", width, 2 * neurons)?.iter().map(|fused| r.split(fused, [neurons; 2])).collect()
    } else {
        let ups = stack("ffn_up_exps", width, neurons)?;
        stack("ffn_gate_exps", width, neurons)?.into_iter().zip(ups).map(Into::into).collect()
    };
    let gating = gating(r, r.arch.gating)?;
    let experts =
        gates_and_ups.into_iter().zip(downs).map(|([gate, up], down)| DenseFfn { gate: Some(gate), up, down, gating });
    let router = r.weight(&site.name("ffn_gate_inp"), &[width, count])?;
    let mut ffn = ExpertFfn {
        router: Linear { bias: r.vector(&site.name("ffn_gate_inp.bias"), count)?, ..r.adaptable(router).into() },
        router_input: RouterInput::BlockInput,
        sigmoid: false,
        used,
        experts: experts.collect(),
        input_norm: None,
        output_norm: None,
        shared: None,
    };
    let norm = |name: &str| r.norm(&site.name(name), width).map(Some);
    match r.arch.routing {
        Routing::InPlace if r.has(&site.name("ffn_up_shexp")) => {
            let gate = r.optional_linear(&site.name("ffn_gate_inp_shexp"), width, 1)?;
            ffn.shared = Some(SharedExpert { ffn: dense(r, site, "_shexp", width)?, gate, output_norm: None });
        }
        Routing::InPlace => {}
        Routing::Early => {
            ffn.router_input = RouterInput::LayerInput;
            ffn.sigmoid = match r.required("expert_gating_func")? {
                1 | 3 => false,
                2 => true,
                other => bail!("unsupported expert gating function {other}"),
            };
        }
        Routing::Beside => {
            let weight = r.required_values(&site.name("ffn_gate_inp.scale"), &[width])?;
            ffn.router_input = RouterInput::Normed(Norm { weight: Some(weight), ..r.bare_norm(width) });
            ffn.router.scale = 1.0 / (width as f32).sqrt();
            (ffn.input_norm, ffn.output_norm) = (norm("pre_ffw_norm_2")?, norm("post_ffw_norm_2")?);
            let output_norm = norm("post_ffw_norm_1")?;
            ffn.shared = Some(SharedExpert { ffn: dense(r, site, "", width)?, gate: None, output_norm });
        }
    }
    Ok(ffn)
}
