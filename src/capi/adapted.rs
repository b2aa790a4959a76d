//! What the adapters of the 0.x versions call. Their structs are converted to and from 1.0's here.

use std::ffi::c_void;
use std::{ptr, slice};

use hearth::{Context, ContextOptions, HiddenStates, STATE_HEADER_BYTES, StateScope};
use hearth_text::grammar::Triggers;
use hearth_text::sampler::{self, DrySettings};
use hearth_versions::{EntryPoints, Quirk, Struct, Version, entry_points_symbol};

use crate::context::params::llama_context_params;
use crate::context::{self, hidden, perf, with_context};
use crate::enums::*;
use crate::model::params::llama_model_params;
use crate::sampler::{construct, constructors};
use crate::{args, internals, model, quantize};

#[unsafe(export_name = entry_points_symbol!())]
fn entry_points() -> &'static EntryPoints {
    &ENTRY_POINTS
}

// SAFETY: in each entry, the contract of the export that calls it. An adapter's structs have its version's sizes.
#[expect(clippy::undocumented_unsafe_blocks)]
static ENTRY_POINTS: EntryPoints = EntryPoints {
    write_defaults: |version, of, out| unsafe { write(&version.defaults(of), out) },
    write_perf: |version, ctx, out| unsafe {
        let data = perf::data(ctx.cast());
        // The last field is followed by padding, which is not read.
        let mut bytes = Version::REFERENCE.defaults(Struct::Perf);
        let len = std::mem::offset_of!(perf::llama_perf_context_data, n_reallocs_diff) + size_of::<i32>();
        bytes[..len].copy_from_slice(slice::from_raw_parts((&raw const data).cast(), len));
        write(&Version::REFERENCE.convert(Struct::Perf, &bytes, version), out)
    },
    load_from_file: |version, path, params| unsafe {
        model::load_from_file(path, &model_params(version, params)).cast()
    },
    load_from_stream: |version, file, params| unsafe {
        model::load_from_stream(file.cast(), &model_params(version, params)).cast()
    },
    load_from_splits: |version, paths, count, params| unsafe {
        model::load_from_splits(paths, count, &model_params(version, params)).cast()
    },
    load_from_metadata: |version, metadata, params| unsafe {
        model::load_from_metadata(metadata.cast(), &model_params(version, params)).cast()
    },
    create_context: |version, model, params| unsafe {
        let adjust = |options| ContextOptions {
            saves_past_window: version.has(Quirk::SavesPastWindow),
            whole_checkpoints: version.has(Quirk::WholeCheckpoints),
            ..options
        };
        let params: llama_context_params = upgraded(version, Struct::Context, params);
        context::create_adjusted(model.cast(), &params, adjust).cast()
    },
    quantize: |version, input, output, params| unsafe {
        let params = (!params.is_null()).then(|| upgraded(version, Struct::Quantize, params));
        // No choice of type, which is the default, is the version's number of types.
        let defaults = version.defaults(Struct::Quantize);
        let defaults: quantize::llama_model_quantize_params =
            upgraded(version, Struct::Quantize, defaults.as_ptr().cast());
        quantize::run(input, output, params.as_ref(), defaults.output_tensor_type)
    },
    // The caller gives no size, so the state's own header has to.
    set_unsized_state: |ctx, src| unsafe {
        with_context("llama_set_state_data", ctx.cast(), 0, |context| {
            let len = Context::state_len(args::slice(src, STATE_HEADER_BYTES, "src")?)?;
            context.restore_state(StateScope::Context, args::slice(src, len, "src")?)
        })
    },
    set_pre_norm: |ctx, value, masked| unsafe {
        let wanted = value.then_some(HiddenStates { of_all: !masked, normed: false });
        hidden::choose("llama_set_embeddings_pre_norm", ctx.cast(), wanted)
    },
    pre_norm: |ctx| unsafe { hidden::all("llama_get_embeddings_pre_norm", ctx.cast()) },
    pre_norm_of: |ctx, index| unsafe { hidden::one("llama_get_embeddings_pre_norm_ith", ctx.cast(), index) },
    penalties: |window, repeat, frequency, presence| {
        constructors::penalties(window, repeat, frequency, presence).cast()
    },
    dry: |vocab, multiplier, base, allowed_length, window, breakers, count| unsafe {
        constructors::dry(vocab.cast(), DrySettings { multiplier, base, allowed_length, window }, breakers, count)
            .cast()
    },
    grammar_after_words: |vocab, text, root, words, word_count, tokens, token_count| unsafe {
        let sampler = construct("llama_sampler_init_grammar_lazy", || {
            let words = constructors::strings(words, word_count, "trigger_words")?;
            let tokens = constructors::trigger_list(tokens, token_count)?;
            constructors::grammar(vocab.cast(), text, root, Some(Triggers::with_words(tokens, &words)?))
        });
        sampler.cast()
    },
    dist: |version, seed| {
        let make = if version.has(Quirk::SparesDraws) { sampler::dist_sparing_draws } else { sampler::dist };
        construct("llama_sampler_init_dist", || Ok(make(seed))).cast()
    },
    top_n_sigma: |version, n| {
        let make = if version.has(Quirk::SortsSigma) { sampler::top_n_sigma_sorting } else { sampler::top_n_sigma };
        construct("llama_sampler_init_top_n_sigma", || Ok(make(n))).cast()
    },
    architecture_id: |version, name| unsafe { internals::architecture_id(version, name.cast()) },
};

unsafe fn write(bytes: &[u8], out: *mut c_void) {
    // SAFETY: the caller has room for them.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), out.cast(), bytes.len()) }
}

/// `T` is 1.0's form of the struct that `params` points to.
unsafe fn upgraded<T>(version: Version, of: Struct, params: *const c_void) -> T {
    // SAFETY: the caller's struct has this size. The table's last row describes `T`, as a test checks, and the
    // conversion leaves only 0 or 1 in a `bool`.
    unsafe {
        let given = slice::from_raw_parts(params.cast(), version.size(of));
        let converted = version.convert(of, given, Version::REFERENCE);
        converted.as_ptr().cast::<T>().read_unaligned()
    }
}

/// The parameters, with whatever stood for the load mode in that version as one of 1.0's.
unsafe fn model_params(version: Version, params: *const c_void) -> llama_model_params {
    // SAFETY: the caller's struct has this size.
    let (given, upgraded): (&[u8], llama_model_params) = unsafe {
        (slice::from_raw_parts(params.cast(), version.size(Struct::Model)), upgraded(version, Struct::Model, params))
    };
    let flag = |name| version.field(Struct::Model, name).map(|field| field.of(given) != [0]);
    let maps = flag("use_mmap").map(|mmap| mmap && flag("use_direct_io") == Some(false));
    let load_mode = match (maps.zip(flag("use_mlock")), upgraded.load_mode) {
        (Some((true, false)), _) => LLAMA_LOAD_MODE_MMAP,
        (Some((true, true)), _) => LLAMA_LOAD_MODE_MMAP_MLOCK,
        (Some((false, false)), _) => LLAMA_LOAD_MODE_NONE,
        (Some((false, true)), _) => LLAMA_LOAD_MODE_MLOCK,
        (None, 2) if version.has(Quirk::FourLoadModes) => LLAMA_LOAD_MODE_MMAP_MLOCK,
        (None, 3) if version.has(Quirk::FourLoadModes) => LLAMA_LOAD_MODE_DIRECT_IO,
        (None, mode) => mode,
    };
    llama_model_params { load_mode, ..upgraded }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `make conformance` compares every row's fields with upstream's header, and 1.0's with ours.
    #[test]
    fn the_last_row_has_the_sizes_of_the_shared_structs() {
        let sizes = [
            size_of::<llama_model_params>(),
            size_of::<llama_context_params>(),
            size_of::<quantize::llama_model_quantize_params>(),
            size_of::<perf::llama_perf_context_data>(),
        ];
        assert_eq!(Struct::ALL.map(|of| Version::REFERENCE.size(of)), sizes);
    }

    #[test]
    fn every_way_to_choose_a_load_mode_keeps_its_meaning() {
        let cases: [(&str, &[(&str, u8)], _); 8] = [
            ("b9222", &[], LLAMA_LOAD_MODE_MMAP),
            ("b9460", &[("use_mlock", 1)], LLAMA_LOAD_MODE_MMAP_MLOCK),
            ("b9549", &[("use_direct_io", 1)], LLAMA_LOAD_MODE_NONE),
            ("b10068", &[("use_mmap", 0), ("use_mlock", 255)], LLAMA_LOAD_MODE_MLOCK),
            ("b10105", &[("load_mode", 2)], LLAMA_LOAD_MODE_MMAP_MLOCK),
            ("b10105", &[("load_mode", 3)], LLAMA_LOAD_MODE_DIRECT_IO),
            ("b10211", &[("load_mode", 2)], LLAMA_LOAD_MODE_MLOCK),
            ("0.9.0", &[], LLAMA_LOAD_MODE_AUTO),
        ];
        for (name, fields, expected) in cases {
            let version = Version::named(name).unwrap();
            let mut bytes = version.defaults(Struct::Model);
            fields.iter().for_each(|&(name, value)| bytes[version.field(Struct::Model, name).unwrap().offset] = value);
            // SAFETY: the bytes are that version's struct.
            let params = unsafe { model_params(version, bytes.as_ptr().cast()) };
            assert_eq!(params.load_mode, expected, "{name} {fields:?}");
        }
    }
}
