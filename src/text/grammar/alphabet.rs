//! Splits the code points into runs that a grammar cannot tell apart.

use super::program::{Program, Symbol};

pub(super) struct Alphabet {
    /// The first code point of every run but the one that starts at zero, ascending.
    starts: Vec<u32>,
    ascii_runs: [u8; 128],
}

impl Alphabet {
    pub fn of(program: &Program) -> Self {
        let mut starts = Vec::new();
        let mut seen = vec![false; program.classes.len()];
        for op in &program.ops {
            match op.symbol {
                Symbol::Char(code) => starts.extend([code, code.saturating_add(1)]),
                Symbol::Chars(class) if !std::mem::replace(&mut seen[class as usize], true) => {
                    for range in program.classes[class as usize].listed() {
                        starts.extend([*range.start(), range.end().saturating_add(1)]);
                    }
                }
                _ => {}
            }
        }
        starts.sort_unstable();
        starts.dedup();
        starts.shrink_to_fit();
        let ascii_runs = std::array::from_fn(|code| search(&starts, code as u32) as u8);
        Self { starts, ascii_runs }
    }

    pub fn run_count(&self) -> usize {
        self.starts.len() + 1
    }

    /// The number of the run that holds `code`.
    #[inline]
    pub fn run_of(&self, code: u32) -> usize {
        match self.ascii_runs.get(code as usize) {
            Some(&run) => run.into(),
            None => search(&self.starts, code),
        }
    }
}

fn search(starts: &[u32], code: u32) -> usize {
    starts.partition_point(|&start| start <= code)
}
