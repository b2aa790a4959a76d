//! The versions of llama.cpp that Hearth serves. Each is a row that says how it differs from the one before.
//!
//! The C layer converts a version's structs by this table, `src/abi/adapter` is compiled once for each row, and
//! `hearth exec` compares a program's own library with the rows. `src/abi/exports.txt` has each row's functions.

mod entry_points;
mod layout;
#[cfg(test)]
mod tests;

pub use entry_points::EntryPoints;
pub use layout::{Field, Struct};

use Change::*;
use Quirk::*;

/// A row is named after a build or a release that it describes.
const ROWS: [(&str, &[Change]); 13] = [
    (
        "b9222",
        &[
            Gains(OldSamplerArguments),
            Gains(SparesDraws),
            Gains(SortsSigma),
            Gains(SavesPastWindow),
            Gains(WholeCheckpoints),
        ],
    ),
    ("b9460", &[Adds("n_outputs_max")]),
    ("b9549", &[Adds("ctx_other"), Loses(SortsSigma)]),
    ("b10068", &[Sets("output_tensor_type", 43), Sets("token_embedding_type", 43), Loses(SavesPastWindow)]),
    (
        "b10105",
        &[Adds("load_mode"), Drops("use_mmap"), Drops("use_direct_io"), Drops("use_mlock"), Gains(FourLoadModes)],
    ),
    // From b10212, `load_mtp` takes a byte of this layout's padding. Hearth never reads that field.
    ("b10211", &[Loses(FourLoadModes)]),
    ("b10273", &[Adds("load_mtp"), Loses(OldSamplerArguments)]),
    ("b10361", &[Adds("n_outputs_max_per_seq"), Loses(SparesDraws)]),
    ("0.1.0", &[Sets("load_mode", -1)]),
    ("0.4.0", &[Adds("lazy_mode"), Adds("max_buf_size"), Architectures(148)]),
    (
        "0.7.0",
        &[
            Adds("moe_cache_size"),
            Adds("n_reallocs_same"),
            Adds("n_reallocs_diff"),
            Loses(WholeCheckpoints),
            Architectures(158),
        ],
    ),
    ("0.9.0", &[Sets("output_tensor_type", 44), Sets("token_embedding_type", 44), Architectures(169)]),
    ("1.0", &[Adds("moe_cache_cpu_share"), Drops("defrag_thold"), Architectures(180)]),
];

enum Change {
    /// A field that earlier rows lack.
    Adds(&'static str),
    Drops(&'static str),
    /// A field's new default.
    Sets(&'static str, i64),
    Gains(Quirk),
    Loses(Quirk),
    /// The number of architectures that upstream knows, which is also its id for an unknown one.
    Architectures(i32),
}

/// A way in which a version behaves unlike 1.0.
#[derive(Clone, Copy)]
pub enum Quirk {
    /// The penalty sampler takes no vocabulary size, and DRY takes the trained length.
    OldSamplerArguments,
    /// Random selection uses up no random number on a lone candidate.
    SparesDraws,
    /// Top-nσ sorts the candidates.
    SortsSigma,
    /// llama-server counts on a checkpoint to reach back as far as the sequence did when it was made.
    SavesPastWindow,
    /// A checkpoint of plain attention holds the whole sequence.
    WholeCheckpoints,
    /// Load mode 2 also maps the file, and 3 is direct I/O.
    FourLoadModes,
}

/// One row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Version(usize);

/// Evaluates `$body` for each change that matches, from the first row to `$version`'s. `for` is not `const`.
macro_rules! replay {
    ($version:expr, $($pattern:pat $(if $guard:expr)? => $body:expr),+) => {
        let mut row = 0;
        while row <= $version.0 {
            let mut changes = ROWS[row].1;
            while let [change, rest @ ..] = changes {
                match *change {
                    $($pattern $(if $guard)? => $body,)+
                    _ => {}
                }
                changes = rest;
            }
            row += 1;
        }
    };
}

impl Version {
    pub const B9222: Self = Self(0);
    /// 1.0, whose structs the C layer uses.
    pub const REFERENCE: Self = Self(ROWS.len() - 1);

    /// Oldest first.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..ROWS.len()).map(Self)
    }

    pub const fn named(name: &str) -> Option<Self> {
        let mut row = 0;
        while row < ROWS.len() {
            if same(ROWS[row].0, name) {
                return Some(Self(row));
            }
            row += 1;
        }
        None
    }

    pub const fn name(self) -> &'static str {
        ROWS[self.0].0
    }

    pub const fn has(self, quirk: Quirk) -> bool {
        let mut has = false;
        replay!(self, Gains(it) if it as u8 == quirk as u8 => has = true, Loses(it) if it as u8 == quirk as u8 => has = false);
        has
    }

    /// `LLM_ARCH_UNKNOWN` in the build that the row is named after. No program asks a version before 0.4.0.
    pub const fn unknown_architecture(self) -> i32 {
        let mut id = -1;
        replay!(self, Architectures(count) => id = count);
        id
    }

    const fn has_field(self, name: &str) -> bool {
        let mut has = true;
        replay!(Self::REFERENCE, Adds(it) if same(it, name) => has = false);
        replay!(self, Adds(it) if same(it, name) => has = true, Drops(it) if same(it, name) => has = false);
        has
    }

    fn default_of(self, name: &str, first: i64) -> i64 {
        let mut default = first;
        replay!(self, Sets(it, value) if it == name => default = value);
        default
    }
}

/// Stands in for `==`, which is not `const`. No two names differ only in case.
const fn same(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b)
}
