//! Recipes: which type each tensor gets. The choices are llama.cpp's, so that a name such as
//! Q4_K_M means the same size and quality whichever tool wrote the file.

use std::fmt;
use std::str::FromStr;

use hearth_base::gguf::{Magic, Metadata, TensorSpec};
use hearth_base::quant::DType;
use hearth_base::{Error, Result, err};

use super::Options;
use crate::model::layer_of;

/// A mixture of tensor types, as named by `general.file_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe {
    name: &'static str,
    file_type: u32,
    base: DType,
}

impl Recipe {
    pub const F16: Self = Self::new("F16", 1, DType::F16);
    pub const Q8_0: Self = Self::new("Q8_0", 7, DType::Q8_0);
    const Q4_K_S: Self = Self::new("Q4_K_S", 14, DType::Q4_K);
    const Q4_K_M: Self = Self::new("Q4_K_M", 15, DType::Q4_K);
    const Q5_K_M: Self = Self::new("Q5_K_M", 17, DType::Q5_K);

    pub const ALL: [Self; 13] = [
        Self::new("F32", 0, DType::F32),
        Self::F16,
        Self::new("BF16", 32, DType::BF16),
        Self::Q8_0,
        Self::new("Q6_K", 18, DType::Q6_K),
        Self::Q5_K_M,
        Self::new("Q5_K_S", 16, DType::Q5_K),
        Self::new("Q5_1", 9, DType::Q5_1),
        Self::new("Q5_0", 8, DType::Q5_0),
        Self::Q4_K_M,
        Self::Q4_K_S,
        Self::new("Q4_1", 3, DType::Q4_1),
        Self::new("Q4_0", 2, DType::Q4_0),
    ];

    const fn new(name: &'static str, file_type: u32, base: DType) -> Self {
        Self { name, file_type, base }
    }

    /// The recipe that a `llama_ftype` names.
    pub fn from_file_type(file_type: i64) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|recipe| i64::from(recipe.file_type) == file_type);
        found.ok_or_else(|| Self::unsupported(format_args!("file type {file_type}")))
    }

    pub fn file_type(self) -> u32 {
        self.file_type
    }

    /// The type of most of the weights.
    pub fn base(self) -> DType {
        self.base
    }

    fn unsupported(what: fmt::Arguments) -> Error {
        err!("Hearth cannot write {what} (it writes {})", Self::ALL.map(|recipe| recipe.name).join(", "))
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let named = |recipe: &Self| {
            [recipe.name, recipe.name.trim_end_matches("_M")].iter().any(|own| own.eq_ignore_ascii_case(name))
        };
        Self::ALL.into_iter().find(named).ok_or_else(|| Self::unsupported(format_args!("'{name}'")))
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name)
    }
}

/// Parts of the names of matrices that stay as they are: they are small, or are not multiplied.
const KEPT: [&str; 9] = [
    "_norm.weight",
    "ffn_gate_inp.weight",
    "position_embd.",
    "token_types.",
    "attn_rel_b.",
    "ssm_conv1d",
    "per_layer_model_proj",
    "altup",
    "laurel",
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Head,
    Embedding,
    Key,
    Value,
    AttentionOutput,
    Down,
    Other,
}

impl Role {
    fn of(name: &str) -> Self {
        match name {
            "output.weight" => Self::Head,
            "token_embd.weight" | "per_layer_token_embd.weight" => Self::Embedding,
            _ if name.ends_with("attn_v.weight") || name.ends_with("attn_qkv.weight") => Self::Value,
            _ if name.ends_with("attn_k.weight") => Self::Key,
            _ if name.ends_with("attn_output.weight") => Self::AttentionOutput,
            _ if name.contains("ffn_down") => Self::Down,
            _ => Self::Other,
        }
    }
}

/// How far through the model a tensor is, among those of its role.
#[derive(Clone, Copy)]
struct Depth {
    index: usize,
    count: usize,
}

impl Depth {
    fn in_first(self, fraction: usize) -> bool {
        self.index < self.count / fraction
    }

    /// The first and last eighths, and every third layer between them.
    fn favoured(self) -> bool {
        self.in_first(8) || self.index >= 7 * self.count / 8 || (self.index - self.count / 8) % 3 == 2
    }
}

/// What the choices depend on, besides the tensor itself.
struct Traits {
    falcon: bool,
    experts: usize,
    layers: usize,
    /// The 70B shape, whose few value heads make extra bits nearly free.
    narrow_values: bool,
    /// An importance matrix can upset the first layers' `down` in the formats without an offset.
    guard_down: bool,
}

impl Traits {
    fn read(magic: Magic, metadata: &Metadata, options: &Options) -> Result<Self> {
        let arch = metadata.text("general.architecture")?.ok_or_else(|| err!("the file names no architecture"))?;
        let key = |name: &str| format!("{arch}.{name}");
        let layers = metadata.int::<u32>(&key("block_count"))?.unwrap_or(0) as usize;
        let heads = |name| metadata.get(&key(name)).and_then(|value| value.as_int());
        let grouped = heads("attention.head_count_kv").is_some_and(|kv| Some(kv) != heads("attention.head_count"));
        Ok(Self {
            falcon: arch == "falcon",
            experts: metadata.int(&key("expert_count"))?.unwrap_or(0),
            layers,
            narrow_values: layers == 80 && grouped,
            guard_down: !options.importance.is_empty() && magic == Magic::Gguf,
        })
    }

    fn choose(&self, recipe: Recipe, role: Role, depth: Depth) -> DType {
        let medium = [Recipe::Q4_K_M, Recipe::Q5_K_M].contains(&recipe);
        let falcon_medium = self.falcon && recipe == Recipe::Q4_K_M;
        let (small, base) = (recipe == Recipe::Q4_K_S, recipe.base);
        match role {
            Role::Head if self.falcon || base == DType::Q8_0 => DType::Q8_0,
            Role::Head => DType::Q6_K,
            Role::Key | Role::Value if self.experts == 8 => DType::Q8_0,
            Role::AttentionOutput if self.experts == 8 && base == DType::Q4_K => DType::Q5_K,
            Role::Value if medium && depth.favoured() => DType::Q6_K,
            Role::Value if (small && depth.index < 4) || (self.narrow_values && base == DType::Q4_K) => DType::Q5_K,
            Role::Down if falcon_medium && depth.favoured() && !depth.in_first(16) => DType::Q5_K,
            Role::Down if medium && depth.favoured() => DType::Q6_K,
            Role::Down if depth.in_first(8) => match base {
                DType::Q4_K if small && !self.falcon => DType::Q5_K,
                DType::Q4_0 if self.guard_down => DType::Q4_1,
                DType::Q5_0 if self.guard_down => DType::Q5_1,
                _ => base,
            },
            _ => base,
        }
    }
}

/// The nearest type, no less exact, whose blocks divide a row of `cols` weights.
fn fit(wanted: DType, cols: usize) -> DType {
    let smaller_blocks = match wanted {
        DType::Q4_K => DType::Q5_0,
        DType::Q5_K => DType::Q5_1,
        DType::Q6_K => DType::Q8_0,
        _ => wanted,
    };
    [wanted, smaller_blocks].into_iter().find(|dtype| cols.is_multiple_of(dtype.block_len())).unwrap_or(DType::F16)
}

/// The type for each of `tensors`, which are in layer order.
pub(super) fn plan(
    magic: Magic,
    metadata: &Metadata,
    tensors: &[&TensorSpec],
    options: &Options,
) -> Result<Vec<DType>> {
    let Some(recipe) = options.recipe else { return Ok(tensors.iter().map(|tensor| tensor.dtype).collect()) };
    let traits = Traits::read(magic, metadata, options)?;
    let count = |role| tensors.iter().filter(|tensor| Role::of(&tensor.name) == role).count();
    let (tied, values) = (count(Role::Head) == 0, count(Role::Value));
    let (mut values_seen, mut downs_seen) = (0.., 0..);

    let choose = |tensor: &&TensorSpec| {
        let (name, role) = (tensor.name.as_str(), Role::of(&tensor.name));
        let is_matrix = name.ends_with("weight") && tensor.shape.iter().skip(1).any(|&len| len > 1);
        if !is_matrix || KEPT.iter().any(|part| name.contains(part)) || (role == Role::Head && options.keep_output) {
            return tensor.dtype;
        }
        let (index, count) = match role {
            Role::Value => (values_seen.next(), values),
            Role::Down if traits.experts > 1 => (layer_of(name), traits.layers),
            Role::Down => (downs_seen.next(), traits.layers),
            _ => (None, 0),
        };
        let asked = options.embedding_type.filter(|_| role == Role::Embedding);
        let role = if tied && role == Role::Embedding { Role::Head } else { role };
        let asked = asked
            .or(options.output_type.filter(|_| role == Role::Head))
            .or(options.type_by_name.and_then(|pick| pick(name)));
        let mixed = !options.pure && recipe.base.block_len() > 1;
        let depth = Depth { index: index.unwrap_or(0), count };
        fit(asked.unwrap_or(if mixed { traits.choose(recipe, role, depth) } else { recipe.base }), tensor.shape[0])
    };
    Ok(tensors.iter().map(choose).collect())
}
