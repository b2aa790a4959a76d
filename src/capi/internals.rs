//! Upstream's ids of architectures, which node-llama-cpp's addon asks about. Hearth's are places in its own table.

use hearth::model::ARCHITECTURES;
use hearth_versions::Version;

use crate::cxx::CxxString;
use crate::{args, guard};

/// The body of `llm_arch_from_string`. The id for an unknown name is compiled into the caller.
pub unsafe fn architecture_id(version: Version, name: *const CxxString) -> i32 {
    let unknown = version.unknown_architecture();
    guard("llm_arch_from_string", unknown, || {
        // SAFETY: the caller's contract.
        let name = unsafe { args::reference(name, "name")?.bytes() }?;
        Ok(ARCHITECTURES.iter().position(|it| it.name.as_bytes() == name).map_or(unknown, |id| id as i32))
    })
}

#[test]
fn no_id_is_taken_for_unknown() {
    assert!(Version::all().all(|version| !(0..ARCHITECTURES.len() as i32).contains(&version.unknown_architecture())));
}
