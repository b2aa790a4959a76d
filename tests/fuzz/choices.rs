//! Reads a fuzzer's bytes as a series of decisions. Past their end, every decision is the first option.

const INTEGERS: [i32; 12] = [-1, -2, 63, 64, 255, 256, 257, 1 << 16, 1 << 30, i32::MAX - 1, i32::MAX, i32::MIN];
const FLOATS: [f32; 12] =
    [1.0, 0.5, 0.0, 0.9, 2.0, 1e4, -1.0, 1e-42, f32::MAX, f32::INFINITY, -f32::INFINITY, f32::NAN];

pub struct Choices<'a>(pub &'a [u8]);

impl Choices<'_> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, count: usize) -> usize {
        usize::from(self.byte()) % count
    }

    pub fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// Mostly below `usual`, and sometimes at an edge.
    pub fn integer(&mut self, usual: usize) -> i32 {
        let byte = usize::from(self.byte());
        byte.checked_sub(232).map_or((byte % usual) as i32, |edge| INTEGERS[edge % INTEGERS.len()])
    }

    pub fn float(&mut self) -> f32 {
        self.pick(&FLOATS)
    }
}
