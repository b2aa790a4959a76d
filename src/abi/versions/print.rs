//! Prints the table, for the script that builds the adapters and for the tests.
//!
//! A line is `version NAME RUSTC-FLAGS...`, or `struct VERSION STRUCT SIZE FIELD:OFFSET:SIZE...`.

use hearth_versions::{Quirk, Struct, Version};

fn main() {
    for version in Version::all() {
        let flags = if version.has(Quirk::OldSamplerArguments) { "" } else { " --cfg new_sampler_arguments" };
        println!("version {}{flags}", version.name());
        for of in Struct::ALL {
            let fields =
                version.fields(of).into_iter().map(|it| format!(" {}:{}:{}", it.name, it.offset, it.default.len()));
            println!("struct {} {} {}{}", version.name(), of.name(), version.size(of), fields.collect::<String>());
        }
    }
}
