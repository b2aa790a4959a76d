//! Metadata overrides, for loading and for quantizing.

use std::ffi::{CStr, c_char};

use hearth_base::gguf::Value;
use hearth_base::{During, Result, bail};

use crate::args;
use crate::enums::*;
use crate::types::llama_model_kv_override;

/// Reads a list that is NULL or ends at an empty key.
pub unsafe fn read(list: *const llama_model_kv_override) -> Result<Vec<(String, Value)>> {
    // SAFETY: the caller's contract.
    unsafe { args::terminated(list, |entry| entry.key[0] == 0) }.iter().map(convert).collect()
}

/// Numbers get the 32-bit types that other readers expect, because the value may be written to a file.
fn convert(entry: &llama_model_kv_override) -> Result<(String, Value)> {
    let key = String::from_utf8(text(&entry.key)?).during(|| "a metadata override's key")?;
    // SAFETY: the tag names the field that is set. The flag is read as a byte, which any value may be.
    let value = unsafe {
        match entry.tag {
            LLAMA_KV_OVERRIDE_TYPE_INT => {
                let number = entry.value.val_i64;
                let narrow = number.try_into().map(Value::U32).or(number.try_into().map(Value::I32));
                narrow.unwrap_or(Value::I64(number))
            }
            LLAMA_KV_OVERRIDE_TYPE_FLOAT => Value::F32(entry.value.val_f64 as f32),
            LLAMA_KV_OVERRIDE_TYPE_BOOL => Value::Bool((&raw const entry.value).cast::<u8>().read() != 0),
            LLAMA_KV_OVERRIDE_TYPE_STR => Value::String(text(&entry.value.val_str)?),
            tag => bail!("the override of {key} has the unknown tag {tag}"),
        }
    };
    Ok((key, value))
}

fn text(field: &[c_char; 128]) -> Result<Vec<u8>> {
    let bytes = field.map(|byte| byte.to_ne_bytes()[0]);
    Ok(CStr::from_bytes_until_nul(&bytes).during(|| "a metadata override")?.to_bytes().to_vec())
}
