//! Builds a [`Spec`] from a file and its row of the architecture table.

mod ffn;
mod mixer;
mod reader;
mod sparsified;

pub use sparsified::has_thresholds;

use super::arch::{Positions, Stacks, Wiring};
use super::spec::*;
use super::{Files, Weight};
use hearth_base::{Result, bail, ensure};
use mixer::Mixers;
use reader::{ANY, Reader};

const MAX_LAYERS: usize = 1024;

/// Tensors that do not take part in inference here: scales for 8-bit float arithmetic, and our own profiles.
const SPARE_SUFFIXES: &[&str] = &[".input_scale", ".k_scale", ".v_scale", ".ffn_heat", ".cross_attn_rel_b.weight"];

/// The spec, and the weights that an adapter can change.
pub fn spec(files: &Files) -> Result<(Spec, Vec<Weight>)> {
    sparsified::check_version(files)?;
    let reader = Reader::new(files)?;
    let (r, arch) = (&reader, reader.arch);
    ensure!(files.metadata.get("prism.hadamard.version").is_none(), "Hadamard-folded weights are not supported");
    let (width, context_length) = (r.required("embedding_length")?, r.required("context_length")?);
    let blocks = r.required("block_count")?;
    // Draft layers for multi-token prediction come last, and play no part in ordinary decoding.
    let depth = blocks.saturating_sub(r.size("nextn_predict_layers")?.unwrap_or(0));
    let stack_depths = match arch.stacks {
        Stacks::Decoder => [None, Some(("", depth))],
        Stacks::Encoder => [Some(("", depth)), None],
        Stacks::Both => [Some(("enc.", depth)), Some(("dec.", r.size("decoder_block_count")?.unwrap_or(depth)))],
    };

    let embedding = embedding(r, width, depth)?;
    let vocab_size = embedding.tokens.rows;
    // OPT's files state the length of the whole table, although positions do not start at its first row.
    let skipping = embedding.positions.as_ref().filter(|(_, first)| *first > 0);
    let context_length =
        skipping.map_or(context_length, |(table, first)| table.rows.saturating_sub(*first).clamp(1, context_length));
    let mut mixers = Mixers::new(r, width, depth)?;
    let (mut layers, mut stacks) = (Vec::new(), [None, None]);
    for (side, (prefix, depth)) in stack_depths.into_iter().enumerate().filter_map(|(side, stack)| Some((side, stack?)))
    {
        ensure!((1..=MAX_LAYERS).contains(&depth), "the model has {depth} layers; the limit is {MAX_LAYERS}");
        let first = layers.len();
        for index in 0..depth {
            let site =
                Site { prefix: format!("{prefix}blk.{index}."), index, layer: first + index, encoder: side == 0 };
            layers.push(layer(r, &mut mixers, &site, width, embedding.layer_inputs.as_ref())?);
        }
        let norm = (arch.wiring != Wiring::PostNorm).then(|| r.norm(&format!("{prefix}output_norm"), width));
        stacks[side] = Some(Stack { layers: first..layers.len(), norm: norm.transpose()? });
    }
    let [encoder, decoder] = stacks;

    let classes = r.optional_linear("cls.output", width, ANY)?;
    let (projection, classes) = if arch.hybrid { (classes, None) } else { (None, classes) };
    let hidden = if arch.hybrid { None } else { r.optional_linear("cls", width, width)? };
    let classifier = Classifier { hidden, output: classes, softmax: decoder.is_some() };
    let spec = Spec {
        width,
        vocab_size,
        context_length,
        causal: files.metadata.flag(&r.key("attention.causal"))?.unwrap_or(decoder.is_some()),
        pooling: pooling(r)?,
        window: mixers.window,
        always_causal: arch.windows.is_some_and(|windows| windows.others_always_causal),
        head: decoder.is_some().then(|| head(r, &embedding.tokens)).transpose()?,
        embedding,
        layers,
        encoder,
        decoder,
        decoder_start: files
            .metadata
            .int::<i64>(&r.key("decoder_start_token_id"))?
            .and_then(|id| crate::Token::try_from(id).ok().filter(|&id| id >= 0 && arch.stacks == Stacks::Both)),
        projection,
        classifier: (classifier.hidden.is_some() || classifier.output.is_some()).then_some(classifier),
        rope_training: mixers.training,
        caches: mixers.caches,
        ropes: mixers.ropes,
        widest: r.widest.get(),
    };
    let is_draft = |name: &str| super::layer_of(name).is_some_and(|block| (depth..blocks).contains(&block));
    let adaptable = reader.finish(|name| is_draft(name) || SPARE_SUFFIXES.iter().any(|end| name.ends_with(end)))?;
    adaptable.iter().try_for_each(|weight| sparsified::check_movable(files, weight))?;
    Ok((spec, adaptable))
}

/// Where a layer is.
struct Site {
    /// What its tensors' names start with.
    prefix: String,
    /// Its number in its stack.
    index: usize,
    /// Its number in the model.
    layer: usize,
    encoder: bool,
}

impl Site {
    fn name(&self, tensor: &str) -> String {
        format!("{}{tensor}", self.prefix)
    }
}

fn embedding(r: &Reader<'_>, width: usize, depth: usize) -> Result<Embedding> {
    let tokens = r.weight("token_embd", &[width, ANY])?;
    let positions = match r.arch.positions {
        Positions::Learned(first) => Some((r.weight("position_embd", &[width, ANY])?, first)),
        _ => None,
    };
    let layer_inputs = r.size("embedding_length_per_layer_input")?.map(|share| -> Result<_> {
        ensure!(r.arch.stacks == Stacks::Decoder, "a {} model cannot have inputs for each layer", r.arch.name);
        let mut projection = r.linear("per_layer_model_proj", width, share * depth)?;
        projection.scale /= (width as f32).sqrt();
        let table = r.weight("per_layer_token_embd", &[share * depth, tokens.rows])?;
        Ok(LayerInputs { table, projection, norm: r.norm("per_layer_proj_norm", share)? })
    });
    Ok(Embedding {
        layer_inputs: layer_inputs.transpose()?,
        tokens,
        scale: if r.arch.scaled_embedding { (width as f32).sqrt() } else { 1.0 },
        positions,
        // Every token is of the first type.
        offset: r.values("token_types.weight", &[width, ANY])?.map(|types| types.part(0..width)),
        norm: (r.arch.wiring == Wiring::PostNorm).then(|| r.norm("token_embd_norm", width)).transpose()?,
    })
}

fn head(r: &Reader<'_>, tokens: &Weight) -> Result<Head> {
    let linear = match r.optional_linear("output", tokens.cols, tokens.rows)? {
        Some(linear) => linear,
        None => Linear { bias: r.vector("output.bias", tokens.rows)?, ..tokens.clone().into() },
    };
    let softcap = match r.arch.logit_cap {
        Some(default) => Some(r.float("final_logit_softcapping")?.unwrap_or(default)).filter(|&cap| cap > 0.0),
        None => None,
    };
    Ok(Head { screen: sparsified::screen(r, &linear.weight)?, linear, softcap })
}

fn pooling(r: &Reader<'_>) -> Result<Pooling> {
    Ok(match r.files.metadata.int::<i64>(&r.key("pooling_type"))?.map_or(0, |id| id as i32) {
        -1 | 0 => Pooling::None,
        1 => Pooling::Mean,
        2 => Pooling::First,
        3 => Pooling::Last,
        4 => Pooling::Rank,
        id => bail!("unsupported pooling type {id}"),
    })
}

/// The names of a block's norms: before its body, after its body, and on the residual.
type NormNames<'a> = [Option<&'a str>; 3];

fn layer(
    r: &Reader<'_>,
    mixers: &mut Mixers<'_>,
    site: &Site,
    width: usize,
    inputs: Option<&LayerInputs>,
) -> Result<Layer> {
    fn block<B>(r: &Reader<'_>, site: &Site, width: usize, norms: NormNames<'_>, body: B) -> Result<Block<B>> {
        let [before, after, residual] = norms.map(|name| name.map(|name| r.norm(&site.name(name), width)).transpose());
        Ok(Block { input_norm: before?, body, output_norm: after?, residual_norm: residual? })
    }
    let before = |name| [Some(name), None, None];
    let (mixer_norms, ffn_norms) = match r.arch.wiring {
        Wiring::PreNorm => (before("attn_norm"), before(r.arch.ffn_norm)),
        Wiring::Sandwich => {
            ([Some("attn_norm"), Some("post_attention_norm"), None], [Some("ffn_norm"), Some("post_ffw_norm"), None])
        }
        Wiring::PostNorm => ([None, None, Some("attn_output_norm")], [None, None, Some("layer_output_norm")]),
        Wiring::Parallel if r.has(&site.name("attn_norm_2")) => (before("attn_norm_2"), before("attn_norm")),
        Wiring::Parallel => (before("attn_norm"), before("attn_norm")),
    };
    let mixer = block(r, site, width, mixer_norms, mixers.mixer(site)?)?;
    let cross = (r.arch.stacks == Stacks::Both && !site.encoder)
        .then(|| block(r, site, width, before("cross_attn_norm"), mixers.cross_attention(site)?));
    let layer_input = inputs.map(|inputs| {
        let gate = r.linear(&site.name("inp_gate"), width, inputs.norm.width)?;
        let output = r.linear(&site.name("proj"), inputs.norm.width, width)?;
        block(r, site, width, [None, Some("post_norm"), None], LayerInputGate { gate, output })
    });
    Ok(Layer {
        mixer,
        cross: cross.transpose()?,
        ffn: block(r, site, width, ffn_norms, ffn::ffn(r, site, width)?)?,
        layer_input: layer_input.transpose()?,
        parallel: r.arch.wiring == Wiring::Parallel,
        output_scale: r.vector(&site.name("layer_output_scale.weight"), 1)?.map_or(1.0, |scale| scale[0]),
    })
}
