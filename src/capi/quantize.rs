//! The part of `llama_model_quantize` that every ABI shares.

use std::ffi::c_char;

use hearth::quantize::{Options, Recipe, quantize};
use hearth_base::{Result, ensure, err, info};
use regex::Regex;

use crate::args::{self, tensor_type, text};
use crate::enums::{ggml_type, llama_ftype};
use crate::overrides;
use crate::types::{llama_model_imatrix_data, llama_model_kv_override, llama_model_tensor_override};

/// `llama_model_quantize_params` without a version's layout. A tensor type is `None` where the
/// caller gave its version's `GGML_TYPE_COUNT` or more.
pub struct Request {
    pub nthread: i32,
    pub ftype: llama_ftype,
    pub output_tensor_type: Option<ggml_type>,
    pub token_embedding_type: Option<ggml_type>,
    pub allow_requantize: bool,
    pub quantize_output_tensor: bool,
    pub only_copy: bool,
    pub pure: bool,
    pub keep_split: bool,
    pub dry_run: bool,
    pub imatrix: *const llama_model_imatrix_data,
    pub kv_overrides: *const llama_model_kv_override,
    pub tt_overrides: *const llama_model_tensor_override,
    pub prune_layers: *const i32,
}

impl Request {
    /// Quantizes the file `fname_inp` as `fname_out`.
    pub unsafe fn run(&self, fname_inp: *const c_char, fname_out: *const c_char) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            let input = args::path(fname_inp, "fname_inp")?;
            let output =
                if self.dry_run && fname_out.is_null() { "".into() } else { args::path(fname_out, "fname_out")? };
            ensure!(!self.keep_split, "keep_split is not supported; without it the parts become one file");
            ensure!(
                args::terminated(self.prune_layers, |&layer| layer == -1).is_empty(),
                "prune_layers is not supported"
            );

            let mut patterns = Vec::new();
            for entry in args::terminated(self.tt_overrides, |entry| entry.pattern.is_null()) {
                let pattern = text(entry.pattern, "a tensor pattern")?;
                let regex = Regex::new(pattern)
                    .map_err(|_| err!("the tensor pattern '{pattern}' is not a regular expression"))?;
                patterns.push((regex, tensor_type(entry.r#type)?));
            }
            let type_by_name =
                |name: &str| patterns.iter().find(|(regex, _)| regex.is_match(name)).map(|(_, dtype)| *dtype);
            let importance = args::terminated(self.imatrix, |entry| entry.name.is_null()).iter().map(|entry| {
                Ok((text(entry.name, "an imatrix name")?, args::slice(entry.data, entry.size, "imatrix data")?))
            });
            let options = Options {
                recipe: (!self.only_copy).then(|| Recipe::from_file_type(self.ftype.into())).transpose()?,
                threads: usize::try_from(self.nthread).unwrap_or(0),
                output_type: self.output_tensor_type.map(tensor_type).transpose()?,
                embedding_type: self.token_embedding_type.map(tensor_type).transpose()?,
                type_by_name: Some(&type_by_name),
                keep_output: !self.quantize_output_tensor,
                pure: self.pure,
                allow_requantize: self.allow_requantize,
                dry_run: self.dry_run,
                importance: importance.collect::<Result<_>>()?,
                overrides: overrides::read(self.kv_overrides)?,
            };
            let summary = quantize(&input, &output, &options, &|_, _, _| {})?;
            info!("quantized size: {summary}");
            Ok(())
        }
    }
}
