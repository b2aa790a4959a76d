//! The names of enum values.

use std::ffi::{CStr, c_char};
use std::ptr::null;

use hearth_base::err;

use crate::enums::*;
use crate::guard;

/// "auto", "disabled" or "enabled"; "unknown" for any other value.
#[unsafe(no_mangle)]
pub extern "C" fn llama_flash_attn_type_name(flash_attn_type: llama_flash_attn_type) -> *const c_char {
    guard("llama_flash_attn_type_name", c"unknown", || match flash_attn_type {
        LLAMA_FLASH_ATTN_TYPE_AUTO => Ok(c"auto"),
        LLAMA_FLASH_ATTN_TYPE_DISABLED => Ok(c"disabled"),
        LLAMA_FLASH_ATTN_TYPE_ENABLED => Ok(c"enabled"),
        other => Err(err!("{other} is not a llama_flash_attn_type")),
    })
    .as_ptr()
}

/// The metadata key of a recommended sampling setting, or NULL for any other value.
#[unsafe(no_mangle)]
pub extern "C" fn llama_model_meta_key_str(key: llama_model_meta_key) -> *const c_char {
    const KEYS: [&CStr; 12] = [
        c"general.sampling.sequence",
        c"general.sampling.top_k",
        c"general.sampling.top_p",
        c"general.sampling.min_p",
        c"general.sampling.xtc_probability",
        c"general.sampling.xtc_threshold",
        c"general.sampling.temp",
        c"general.sampling.penalty_last_n",
        c"general.sampling.penalty_repeat",
        c"general.sampling.mirostat",
        c"general.sampling.mirostat_tau",
        c"general.sampling.mirostat_eta",
    ];
    KEYS.get(key as usize).map_or(null(), |name| name.as_ptr())
}

/// How upstream's programs print a file type.
pub fn ftype_name(ftype: llama_ftype) -> &'static CStr {
    const GUESSED: usize = "(guessed) ".len();
    // Each name is stored once, behind the prefix that a guessed type keeps.
    macro_rules! names {
        ($($ftype:pat => $name:literal,)*) => {
            match ftype & !LLAMA_FTYPE_GUESSED { $($ftype => concat!("(guessed) ", $name, "\0"),)* }
        };
    }
    let name = names! {
        LLAMA_FTYPE_ALL_F32 => "all F32",
        LLAMA_FTYPE_MOSTLY_F16 => "F16",
        LLAMA_FTYPE_MOSTLY_Q4_0 => "Q4_0",
        LLAMA_FTYPE_MOSTLY_Q4_1 => "Q4_1",
        LLAMA_FTYPE_MOSTLY_Q8_0 => "Q8_0",
        LLAMA_FTYPE_MOSTLY_Q5_0 => "Q5_0",
        LLAMA_FTYPE_MOSTLY_Q5_1 => "Q5_1",
        LLAMA_FTYPE_MOSTLY_Q2_K => "Q2_K - Medium",
        LLAMA_FTYPE_MOSTLY_Q3_K_S => "Q3_K - Small",
        LLAMA_FTYPE_MOSTLY_Q3_K_M => "Q3_K - Medium",
        LLAMA_FTYPE_MOSTLY_Q3_K_L => "Q3_K - Large",
        LLAMA_FTYPE_MOSTLY_Q4_K_S => "Q4_K - Small",
        LLAMA_FTYPE_MOSTLY_Q4_K_M => "Q4_K - Medium",
        LLAMA_FTYPE_MOSTLY_Q5_K_S => "Q5_K - Small",
        LLAMA_FTYPE_MOSTLY_Q5_K_M => "Q5_K - Medium",
        LLAMA_FTYPE_MOSTLY_Q6_K => "Q6_K",
        LLAMA_FTYPE_MOSTLY_IQ2_XXS => "IQ2_XXS - 2.0625 bpw",
        LLAMA_FTYPE_MOSTLY_IQ2_XS => "IQ2_XS - 2.3125 bpw",
        LLAMA_FTYPE_MOSTLY_Q2_K_S => "Q2_K - Small",
        LLAMA_FTYPE_MOSTLY_IQ3_XS => "IQ3_XS - 3.3 bpw",
        LLAMA_FTYPE_MOSTLY_IQ3_XXS => "IQ3_XXS - 3.0625 bpw",
        LLAMA_FTYPE_MOSTLY_IQ1_S => "IQ1_S - 1.5625 bpw",
        LLAMA_FTYPE_MOSTLY_IQ4_NL => "IQ4_NL - 4.5 bpw",
        LLAMA_FTYPE_MOSTLY_IQ3_S => "IQ3_S - 3.4375 bpw",
        LLAMA_FTYPE_MOSTLY_IQ3_M => "IQ3_S mix - 3.66 bpw",
        LLAMA_FTYPE_MOSTLY_IQ2_S => "IQ2_S - 2.5 bpw",
        LLAMA_FTYPE_MOSTLY_IQ2_M => "IQ2_M - 2.7 bpw",
        LLAMA_FTYPE_MOSTLY_IQ4_XS => "IQ4_XS - 4.25 bpw",
        LLAMA_FTYPE_MOSTLY_IQ1_M => "IQ1_M - 1.75 bpw",
        LLAMA_FTYPE_MOSTLY_BF16 => "BF16",
        LLAMA_FTYPE_MOSTLY_TQ1_0 => "TQ1_0 - 1.69 bpw ternary",
        LLAMA_FTYPE_MOSTLY_TQ2_0 => "TQ2_0 - 2.06 bpw ternary",
        LLAMA_FTYPE_MOSTLY_MXFP4_MOE => "MXFP4 MoE",
        LLAMA_FTYPE_MOSTLY_NVFP4 => "NVFP4",
        LLAMA_FTYPE_MOSTLY_Q1_0 => "Q1_0",
        LLAMA_FTYPE_MOSTLY_Q2_0 => "Q2_0",
        LLAMA_FTYPE_MOSTLY_F8_E4M3 => "F8_E4M3",
        _ => "unknown, may not work",
    };
    let start = if ftype & LLAMA_FTYPE_GUESSED == 0 { GUESSED } else { 0 };
    CStr::from_bytes_with_nul(&name.as_bytes()[start..]).unwrap_or_default()
}
