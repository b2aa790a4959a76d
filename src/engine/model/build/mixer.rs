//! Attention and delta-net layers, with the caches and rotations that they share.

use super::Site;
use super::reader::{ANY, Reader};
use crate::model::Vector;
use crate::model::arch::{AttentionScale, Positions};
use crate::model::spec::*;
use hearth_base::{Result, bail, ensure, err};
use hearth_cpu::RopePairs;

const MAX_HEADS: usize = 4096;

pub struct Mixers<'a> {
    r: &'a Reader<'a>,
    width: usize,
    depth: usize,
    pub window: Option<usize>,
    pub training: RopeTraining,
    pub caches: Vec<Cache>,
    pub ropes: Vec<Rope>,
    /// For layers that see everything and for windowed ones: their rotation, and the latest cache.
    rope_of: [Option<usize>; 2],
    cache_of: [Option<usize>; 2],
    /// The latest relative position bias, which layers without their own inherit.
    position_bias: Option<Vector>,
}

/// The sizes of one attention.
#[derive(Clone, Copy)]
struct Heads {
    queries: usize,
    kv: usize,
    key_dim: usize,
    value_dim: usize,
}

impl<'a> Mixers<'a> {
    pub fn new(r: &'a Reader<'a>, width: usize, depth: usize) -> Result<Self> {
        let window = match r.arch.windows {
            Some(windows) => r.size("attention.sliding_window")?.map(|size| windows.size.unwrap_or(size)),
            None => None,
        };
        let (caches, ropes, training) = (Vec::new(), Vec::new(), rope_training(r)?);
        let (rope_of, cache_of) = ([None; 2], [None; 2]);
        Ok(Self { r, width, depth, window, training, caches, ropes, rope_of, cache_of, position_bias: None })
    }

    pub fn mixer(&mut self, site: &Site) -> Result<Mixer> {
        let r = self.r;
        let recurrent = if !r.arch.hybrid {
            false
        } else if r.files.metadata.get(&r.key("attention.recurrent_layers")).is_some() {
            r.size_at("attention.recurrent_layers", site.index)?.is_some()
        } else {
            !(site.index + 1).is_multiple_of(r.size("full_attention_interval")?.unwrap_or(4))
        };
        Ok(if recurrent {
            Mixer::DeltaNet(self.delta_net(site)?.into())
        } else {
            Mixer::Attention(self.attention(site)?.into())
        })
    }

    fn is_windowed(&self, index: usize) -> Result<bool> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let Some(windows) = self.r.arch.windows.filter(|_| self.window.is_some()) else { return Ok(false) };
        if self.r.is_array(PATTERN) {
            return Ok(self.r.size_at(PATTERN, index)?.is_some());
        }
        let period = self.r.size(PATTERN)?.unwrap_or(windows.period);
        Ok(index % period != if windows.unrotated_first { 0 } else { period - 1 })
    }

    /// A size that windowed layers may have their own key for.
    fn size_for(&self, key: &str, windowed: bool) -> Result<Option<usize>> {
        let own = if windowed { self.r.size(&format!("{key}_swa"))? } else { None };
        Ok(own.or(self.r.size(key)?))
    }

    fn heads(&self, site: &Site, windowed: bool) -> Result<Heads> {
        let queries = self.r.required_at("attention.head_count", site.index)?;
        ensure!(queries <= MAX_HEADS, "a layer has {queries} attention heads; the limit is {MAX_HEADS}");
        let kv = self.r.size_at("attention.head_count_kv", site.index)?.unwrap_or(queries);
        ensure!(queries % kv == 0, "{queries} attention heads cannot share {kv} key-value heads");
        let key_dim = self.size_for("attention.key_length", windowed)?.unwrap_or(self.width / queries);
        let value_dim = self.size_for("attention.value_length", windowed)?.unwrap_or(self.width / queries);
        ensure!(key_dim > 0 && value_dim > 0, "{queries} attention heads do not fit a width of {}", self.width);
        Ok(Heads { queries, kv, key_dim, value_dim })
    }

    fn attention(&mut self, site: &Site) -> Result<Attention> {
        let (r, arch, width) = (self.r, self.r.arch, self.width);
        let windowed = self.is_windowed(site.index)?;
        let heads = self.heads(site, windowed)?;
        let fills_cache =
            site.index + r.size("attention.shared_kv_layers")?.unwrap_or(0) < self.depth || arch.windows.is_none();
        let (query, key, value) = self.projections(site, heads)?;
        let head_norm = |name| arch.query_key_norm.then(|| r.norm(&site.name(name), heads.key_dim)).transpose();
        let key_norm = if fills_cache || r.has(&site.name("attn_k_norm")) { head_norm("attn_k_norm")? } else { None };
        let rope = self.rope(site, windowed, heads.key_dim)?;

        let region = if site.encoder { Region::Scratch } else { Region::Sequences };
        let wanted = cache(site, region, heads, rope);
        let latest = self.cache_of[usize::from(windowed)];
        let fitting = latest.filter(|&index| Cache { layer: site.layer, ..self.caches[index] } == wanted);
        let cache = match fitting {
            Some(index) if site.encoder || !fills_cache => index,
            None if !fills_cache => bail!("layer {} shares a cache, but no earlier layer has its shape", site.index),
            _ => self.add_cache(wanted),
        };
        self.cache_of[usize::from(windowed)] = Some(cache);

        let key_value = fills_cache.then(|| -> Result<_> {
            let key = key.ok_or_else(|| err!("tensor {}.weight is missing", site.name("attn_k")))?;
            // Where values are normalised, a file may use the keys as values.
            let value = value.or_else(|| (arch.value_norm && heads.key_dim == heads.value_dim).then(|| key.clone()));
            let value = value.ok_or_else(|| err!("tensor {}.weight is missing", site.name("attn_v")))?;
            Ok(KeyValue { key, value, key_norm, value_norm: arch.value_norm.then(|| r.bare_norm(heads.value_dim)) })
        });
        ensure!(
            !arch.gated_attention || heads.key_dim == heads.value_dim,
            "gated attention needs equal key and value sizes"
        );
        let output = if arch.positions == Positions::Relative { "attn_o" } else { "attn_output" };
        Ok(Attention {
            heads: heads.queries,
            key_dim: heads.key_dim,
            query,
            query_norm: head_norm("attn_q_norm")?,
            gated: arch.gated_attention,
            key_value: key_value.transpose()?,
            output: r.linear(&site.name(output), heads.queries * heads.value_dim, width)?,
            cache,
            scope: match (site.encoder, windowed) {
                (true, _) => Scope::Encoded,
                (false, true) => Scope::Window,
                (false, false) => Scope::All,
            },
            rope,
            scale: self.scale(heads),
            sinks: r.vector(&site.name("attn_sinks.weight"), heads.queries)?,
            position_bias: self.position_bias(site, heads.queries)?,
        })
    }

    /// The query, key and value projections, whether or not the file fuses them.
    fn projections(&self, site: &Site, heads: Heads) -> Result<(Linear, Option<Linear>, Option<Linear>)> {
        let (r, width) = (self.r, self.width);
        let query_rows = heads.queries * heads.key_dim * if r.arch.gated_attention { 2 } else { 1 };
        let rows = [query_rows, heads.kv * heads.key_dim, heads.kv * heads.value_dim];
        let names = ["attn_q", "attn_k", "attn_v"].map(|name| site.name(name));
        let Some(fused) = r.optional_linear(&site.name("attn_qkv"), width, rows.iter().sum())? else {
            let (key, value) =
                (r.optional_linear(&names[1], width, rows[1])?, r.optional_linear(&names[2], width, rows[2])?);
            return Ok((r.linear(&names[0], width, rows[0])?, key, value));
        };
        let mut parts = r.split(&fused, rows);
        for (part, name) in parts.iter_mut().zip(names).filter(|_| fused.bias.is_none()) {
            part.bias = r.vector(&format!("{name}.bias"), part.weight.rows)?;
        }
        let [query, key, value] = parts;
        Ok((query, Some(key), Some(value)))
    }

    pub fn cross_attention(&mut self, site: &Site) -> Result<Attention> {
        let (r, width, heads) = (self.r, self.width, self.heads(site, false)?);
        let key = r.linear(&site.name("cross_attn_k"), width, heads.kv * heads.key_dim)?;
        let value = r.linear(&site.name("cross_attn_v"), width, heads.kv * heads.value_dim)?;
        Ok(Attention {
            heads: heads.queries,
            key_dim: heads.key_dim,
            query: r.linear(&site.name("cross_attn_q"), width, heads.queries * heads.key_dim)?,
            query_norm: None,
            gated: false,
            key_value: Some(KeyValue { key, value, key_norm: None, value_norm: None }),
            output: r.linear(&site.name("cross_attn_o"), heads.queries * heads.value_dim, width)?,
            cache: self.add_cache(cache(site, Region::Encoded, heads, None)),
            scope: Scope::Encoded,
            rope: None,
            scale: self.scale(heads),
            sinks: None,
            position_bias: None,
        })
    }

    fn add_cache(&mut self, cache: Cache) -> usize {
        self.caches.push(cache);
        self.caches.len() - 1
    }

    fn scale(&self, heads: Heads) -> f32 {
        let size = match self.r.arch.attention_scale {
            AttentionScale::One => 1,
            AttentionScale::HeadSizeUnlessLayers(layers) if layers == self.depth => self.width / heads.queries,
            AttentionScale::HeadSize | AttentionScale::HeadSizeUnlessLayers(_) => heads.key_dim,
        };
        1.0 / (size as f32).sqrt()
    }

    fn rope(&mut self, site: &Site, windowed: bool, key_dim: usize) -> Result<Option<usize>> {
        let r = self.r;
        let (pairs, sections) = match r.arch.positions {
            Positions::Rope(pairs) => (pairs, None),
            Positions::SectionedRope => (RopePairs::Halves, Some(rope_sections(r)?)),
            Positions::Learned(_) | Positions::Relative => return Ok(None),
        };
        let windows = r.arch.windows.filter(|_| self.window.is_some());
        if windows.is_some_and(|windows| windows.unrotated_first && site.index.is_multiple_of(windows.period)) {
            return Ok(None);
        }
        let dims = self.size_for("rope.dimension_count", windowed)?.unwrap_or(key_dim);
        ensure!(dims % 2 == 0 && dims <= key_dim, "RoPE cannot turn {dims} values of a head of {key_dim}");
        if let Some(known) = self.rope_of[usize::from(windowed)].filter(|&known| self.ropes[known].dims == dims) {
            return Ok(Some(known));
        }
        let base = r.float("rope.freq_base")?.unwrap_or(10_000.0);
        let mut rope = Rope { pairs, dims, base, fixed_scale: None, short_factors: None, long_factors: None, sections };
        if let Some(windows) = windows.filter(|_| windowed) {
            let (base, scale) = if windows.shared_rope { (base, self.training.scale) } else { (10_000.0, 1.0) };
            (rope.base, rope.fixed_scale) = (r.float("rope.freq_base_swa")?.unwrap_or(base), Some(scale));
        } else {
            let always = r.vector("rope_freqs.weight", dims / 2)?;
            rope.short_factors = always.clone().or(r.vector("rope_factors_short.weight", dims / 2)?);
            rope.long_factors = always.or(r.vector("rope_factors_long.weight", dims / 2)?);
        }
        self.ropes.push(rope);
        self.rope_of[usize::from(windowed)] = Some(self.ropes.len() - 1);
        Ok(self.rope_of[usize::from(windowed)])
    }

    /// Expands the file's table by bucket into one by distance.
    fn position_bias(&mut self, site: &Site, heads: usize) -> Result<Option<Vector>> {
        if self.r.arch.positions != Positions::Relative {
            return Ok(None);
        }
        let name = site.name("attn_rel_b");
        let inherited =
            self.position_bias.clone().filter(|bias| site.index > 0 && bias.len() == heads * (2 * BIAS_REACH + 1));
        if inherited.is_some() && !self.r.has(&name) {
            return Ok(inherited);
        }
        let buckets = self.r.required("attention.relative_buckets_count")?;
        ensure!((4..=BIAS_REACH).contains(&buckets), "{buckets} relative position buckets are not supported");
        let table = self.r.required_values(&format!("{name}.weight"), &[heads, buckets])?;
        let reach = BIAS_REACH as isize;
        let mut by_distance = Vec::new();
        by_distance.try_reserve_exact(heads * (2 * BIAS_REACH + 1))?;
        by_distance.extend(
            (0..heads)
                .flat_map(|head| (-reach..=reach).map(move |ahead| bucket(ahead, buckets, site.encoder) * heads + head))
                .map(|index| table[index]),
        );
        let bias = Some(Vector::from(by_distance));
        if site.index == 0 {
            self.position_bias.clone_from(&bias);
        }
        Ok(bias)
    }

    fn delta_net(&self, site: &Site) -> Result<DeltaNet> {
        let (r, width) = (self.r, self.width);
        let (key_heads, value_heads) = (r.required("ssm.group_count")?, r.required("ssm.time_step_rank")?);
        let head_dim = r.required("ssm.state_size")?;
        let (values, channels) = (value_heads * head_dim, (2 * key_heads + value_heads) * head_dim);
        let pair = |fused: &str, names: [&str; 2], rows: [usize; 2]| -> Result<[Linear; 2]> {
            Ok(match r.optional_linear(&site.name(fused), width, rows[0] + rows[1])? {
                Some(fused) => r.split(&fused, rows),
                None => {
                    [r.linear(&site.name(names[0]), width, rows[0])?, r.linear(&site.name(names[1]), width, rows[1])?]
                }
            })
        };
        let [input, gate] = pair("attn_qkv_gate", ["attn_qkv", "attn_gate"], [channels, values])?;
        let [strength, mut decay] = pair("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], [value_heads; 2])?;
        decay.bias = Some(r.required_values(&site.name("ssm_dt.bias"), &[value_heads])?);
        let by_channel = r.required_values(&site.name("ssm_conv1d.weight"), &[ANY, channels])?;
        let taps = by_channel.len() / channels;
        let mut by_tap = Vec::new();
        by_tap.try_reserve_exact(by_channel.len())?;
        by_tap.extend((0..taps).flat_map(|tap| by_channel[tap..].iter().step_by(taps)));
        Ok(DeltaNet {
            key_heads,
            value_heads,
            head_dim,
            input,
            gate,
            strength,
            decay,
            decay_rate: r.required_values(&site.name("ssm_a"), &[value_heads])?,
            taps: by_tap.into(),
            norm: r.norm(&site.name("ssm_norm"), head_dim)?,
            output: r.linear(&site.name("ssm_out"), values, width)?,
        })
    }
}

fn cache(site: &Site, region: Region, heads: Heads, rope: Option<usize>) -> Cache {
    Cache { layer: site.layer, region, kv_heads: heads.kv, key_dim: heads.key_dim, value_dim: heads.value_dim, rope }
}

/// T5's bucket for a key that is `ahead` of the query: half are exact distances, the rest grow geometrically.
fn bucket(ahead: isize, buckets: usize, both_ways: bool) -> usize {
    let per_side = if both_ways { buckets / 2 } else { buckets };
    let (side, distance) = match ahead > 0 {
        true if both_ways => (per_side, ahead.unsigned_abs()),
        true => (0, 0),
        false => (0, ahead.unsigned_abs()),
    };
    let exact = per_side / 2;
    if distance < exact {
        return side + distance;
    }
    let share = (distance as f64 / exact as f64).log2() / (BIAS_REACH as f64 / exact as f64).log2();
    side + (exact + (share * (per_side - exact) as f64) as usize).min(per_side - 1)
}

fn rope_sections(r: &Reader<'_>) -> Result<[usize; 4]> {
    let mut sections = [0; 4];
    for (axis, pairs) in sections.iter_mut().enumerate() {
        *pairs = r.size_at("rope.dimension_sections", axis)?.unwrap_or(0);
    }
    ensure!(sections != [0; 4], "key {} is missing or zero", r.key("rope.dimension_sections"));
    Ok(sections)
}

fn rope_training(r: &Reader<'_>) -> Result<RopeTraining> {
    let scaling = match r.files.metadata.text(&r.key("rope.scaling.type"))?.unwrap_or("linear") {
        "none" => RopeScaling::None,
        "linear" => RopeScaling::Linear,
        "yarn" => RopeScaling::Yarn,
        "longrope" => RopeScaling::LongRope,
        other => bail!("unsupported RoPE scaling '{other:.60}'"),
    };
    let factor = r.float("rope.scaling.factor")?.or(r.float("rope.scale_linear")?).filter(|&factor| factor > 0.0);
    Ok(RopeTraining {
        scaling,
        scale: factor.map_or(1.0, f32::recip),
        magnitude: r.float("rope.scaling.attn_factor")?.unwrap_or(1.0),
        original_context: r.size("rope.scaling.original_context_length")?.unwrap_or(r.required("context_length")?),
    })
}
