//! Prints the table, for the script that builds the adapters and for the tests.
//!
//! A line is `version NAME RUSTC-FLAGS...`, or `struct VERSION STRUCT SIZE FIELD:OFFSET:SIZE...`.

use hearth_versions::{Quirk, Struct, Version};

fn main() {
    for version in Version::all() {
        let switches = [
            (!version.has(Quirk::OldSamplerArguments), " --cfg new_sampler_arguments"),
            (version.has(Quirk::FourLoadModes), " --cfg four_load_modes"),
        ];
        let flags = String::from_iter(switches.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)));
        println!("version {}{flags}", version.name());
        for of in Struct::ALL {
            let fields =
                version.fields(of).into_iter().map(|it| format!(" {}:{}:{}", it.name, it.offset, it.default.len()));
            println!("struct {} {} {}{}", version.name(), of.name(), version.size(of), fields.collect::<String>());
        }
    }
}
