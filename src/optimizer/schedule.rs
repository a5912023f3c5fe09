//! Learning rate schedules.

use std::f64::consts::PI;

/// A learning rate that warms up linearly to its peak, and then stays constant or decays.
///
/// It is stateless, so a resumed run needs only [`Adam::steps`](crate::Adam::steps): call
/// `adam.set_lr(schedule.at(adam.steps()))` before each step.
///
/// ```
/// use fused_adam::Schedule;
///
/// let schedule = Schedule::linear(1.0, 6).warmup(2);
/// let rates = [0, 1, 2, 3, 4, 5, 6].map(|step| schedule.at(step));
/// assert_eq!(rates, [0.5, 1.0, 1.0, 0.75, 0.5, 0.25, 0.0]);
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct Schedule {
    peak: f64,
    floor: f64,
    warmup: u64,
    hold: u64,
    steps: u64,
    decay: Decay,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Decay {
    None,
    Linear,
    Cosine,
}

impl Schedule {
    /// A constant `lr`.
    pub fn constant(lr: f64) -> Self {
        Self { peak: lr, floor: 0.0, warmup: 0, hold: 0, steps: 0, decay: Decay::None }
    }

    /// Decays linearly from `peak`, and reaches the floor after `steps` steps in total.
    pub fn linear(peak: f64, steps: u64) -> Self {
        Self { steps, decay: Decay::Linear, ..Self::constant(peak) }
    }

    /// As [`linear`](Self::linear), along half a cosine.
    pub fn cosine(peak: f64, steps: u64) -> Self {
        Self { steps, decay: Decay::Cosine, ..Self::constant(peak) }
    }

    /// Warms up over the first `steps` steps. The first has `peak / steps`, and the last has `peak`.
    pub fn warmup(self, steps: u64) -> Self {
        Self { warmup: steps, ..self }
    }

    /// Stays at the peak for `steps` steps after the warm-up.
    pub fn hold(self, steps: u64) -> Self {
        Self { hold: steps, ..self }
    }

    /// Decays to `lr` instead of 0.
    pub fn floor(self, lr: f64) -> Self {
        Self { floor: lr, ..self }
    }

    /// The learning rate of the next step, after `step` completed steps.
    pub fn at(&self, step: u64) -> f64 {
        if step < self.warmup {
            return self.peak * ((step + 1) as f64 / self.warmup as f64);
        }
        let start = self.warmup.saturating_add(self.hold);
        let progress = || (step - start) as f64 / (self.steps - start) as f64;
        let fraction = match self.decay {
            Decay::None => return self.peak,
            _ if step >= self.steps => return self.floor,
            _ if step <= start => return self.peak,
            Decay::Linear => 1.0 - progress(),
            Decay::Cosine => 0.5 + 0.5 * (PI * progress()).cos(),
        };
        self.floor + (self.peak - self.floor) * fraction
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cosine_warms_up_holds_and_decays_to_floor() {
        let schedule = Schedule::cosine(4.0, 10).warmup(2).hold(2).floor(2.0);
        for (step, expected) in
            [(0, 2.0), (1, 4.0), (4, 4.0), (6, 3.5), (7, 3.0), (10, 2.0), (99, 2.0)]
        {
            assert!((schedule.at(step) - expected).abs() < 1e-12, "after {step} steps");
        }
    }

    #[test]
    fn total_steps_may_be_fewer_than_warmup_steps() {
        let short = Schedule::linear(1.0, 2).warmup(4).hold(u64::MAX);
        assert_eq!([0, 3, 4, u64::MAX].map(|step| short.at(step)), [0.25, 1.0, 0.0, 0.0]);
        assert_eq!(Schedule::constant(0.3).warmup(1).at(u64::MAX), 0.3);
    }
}
