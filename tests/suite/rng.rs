//! A seeded linear congruential generator. The golden vectors depend on its exact sequence, which a
//! library could change between releases.

pub struct Rng(pub u64);

impl Rng {
    pub fn next_u32(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 32) as u32
    }

    pub fn next_below(&mut self, bound: usize) -> usize {
        ((u64::from(self.next_u32()) * bound as u64) >> 32) as usize
    }

    pub fn next_bool(&mut self) -> bool {
        self.next_below(2) == 0
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.next_below(choices.len())]
    }

    /// Uniform in [-1, 1].
    pub fn uniform(&mut self) -> f32 {
        self.next_u32() as i32 as f32 / 2147483648.0
    }

    pub fn uniform_vec(&mut self, len: usize, scale: f32) -> Vec<f32> {
        (0..len).map(|_| self.uniform() * scale).collect()
    }

    /// Values that span 30 binades, mixed with each dtype's underflow and overflow edge cases. If
    /// `finite` is set, all values are finite in f16.
    pub fn edge_case_vec(&mut self, len: usize, finite: bool) -> Vec<f32> {
        const SMALL: [f32; 8] = [0.0, 0.0, 1e-45, 1e-38, 1e-22, 3e-8, 6e-5, 1.0];
        const LARGE: [f32; 8] =
            [65504.0, 65519.0, 1e19, 1e30, 3.3895e38, f32::MAX, f32::INFINITY, f32::NAN];
        let sample = |_| match self.next_below(32) {
            0 | 1 => self.choose(&SMALL).copysign(self.uniform()),
            2 if !finite => self.choose(&LARGE).copysign(self.uniform()),
            _ => self.uniform() * f32::from_bits((100 + self.next_below(30) as u32) << 23),
        };
        (0..len).map(sample).collect()
    }
}
