//! The test fixture: an optimizer and its weights, with dtypes chosen at run time.

use crate::prelude::*;

pub const DTYPES: [DType; 3] = [F32, F16, Bf16];
pub const MOMENT_FORMATS: [Moments; 3] = [Moments::F32, Moments::Bf16, Moments::Int8];

/// Each weight storage format, as `(dtype, master_weights)`.
pub const WEIGHT_FORMATS: [(DType, bool); 5] =
    [(F32, true), (F16, true), (F16, false), (Bf16, true), (Bf16, false)];

impl DynBuffer {
    pub fn to_vec(&self) -> Vec<f32> {
        fn widen<T: Into<f32>>(values: Vec<T>) -> Vec<f32> {
            values.into_iter().map(T::into).collect()
        }
        with_buffer!(self, buffer => widen(buffer.to_vec().unwrap()))
    }

    pub fn grad(&self, param: Param) -> Grad<'_> {
        with_buffer!(self, grad => param.grad(grad))
    }
}

pub struct Model {
    pub adam: Adam,
    pub params: Vec<Param>,
    pub weights: Vec<DynBuffer>,
}

/// A tensor's weight and state in f32. `p` is the master weight, and `m` and `v` are the moments.
#[derive(Debug, Clone)]
pub struct TensorState {
    pub weight: Vec<f32>,
    pub p: Vec<f32>,
    pub m: Vec<f32>,
    pub v: Vec<f32>,
    pub v_max: Vec<f32>,
    /// Empty if the tensor has no EMA.
    pub ema: Vec<f32>,
    pub step_count: u64,
}

impl TensorState {
    /// The bit patterns, with NaNs canonicalized because backends may differ in NaN payloads.
    pub fn bits(&self) -> Vec<u32> {
        let canonical = |x: &f32| if x.is_nan() { f32::NAN } else { *x }.to_bits();
        // An uninitialized EMA reads as the master weights, and is not part of the state.
        let ema_is_uninitialized = self.ema.iter().map(canonical).eq(self.p.iter().map(canonical));
        let ema = (!ema_is_uninitialized).then_some(&self.ema);
        let values = [&self.weight, &self.p, &self.m, &self.v, &self.v_max].into_iter().chain(ema);
        let bits = values.flatten().map(canonical);
        bits.chain([self.step_count as u32]).collect()
    }

    /// Asserts that every element has these values, to a relative 1e-6.
    #[track_caller]
    pub fn assert_near(&self, p: f32, m: f32, v: f32) {
        assert_all_near(&self.p, p, 1e-6 * p.abs());
        assert_all_near(&self.m, m, 1e-6 * m.abs());
        assert_all_near(&self.v, v, 1e-6 * v.abs());
    }

    /// Asserts the state that [`Backend::config`] documents.
    #[track_caller]
    pub fn assert_first_step(&self) {
        self.assert_near(0.9, 0.05, 0.00025);
        assert_eq!(self.step_count, 1);
    }
}

impl Model {
    pub fn new(backend: &Backend, config: Config) -> Self {
        let adam = Adam::new(&backend.device, config).unwrap();
        Self { adam, params: Vec::new(), weights: Vec::new() }
    }

    /// A model of f32 tensors filled with 1.
    pub fn ones(backend: &Backend, config: Config, lengths: &[usize]) -> Self {
        let mut model = Self::new(backend, config);
        lengths.iter().for_each(|&len| model.add(F32, &vec![1.0; len]));
        model
    }

    pub fn from_values(backend: &Backend, config: Config, dtype: DType, values: &[f32]) -> Self {
        let mut model = Self::new(backend, config);
        model.add(dtype, values);
        model
    }

    pub fn add(&mut self, dtype: DType, values: &[f32]) {
        let name = format!("t{}", self.params.len());
        self.add_to(self.adam.default_group(), &name, dtype, values);
    }

    pub fn add_to(&mut self, group: GroupId, name: &str, dtype: DType, values: &[f32]) {
        self.params.push(self.adam.add_typed(group, name, dtype, values.len()).unwrap());
        self.weights.push(self.upload(dtype, values));
    }

    pub fn set_default_group(&mut self, update: impl FnOnce(Group) -> Group) {
        self.adam.set_group(self.adam.default_group(), update).unwrap();
    }

    pub fn upload(&self, dtype: DType, values: &[f32]) -> DynBuffer {
        DynBuffer::new(self.adam.device(), dtype, values).unwrap()
    }

    pub fn borrow_weights(&self) -> impl Iterator<Item = Weight<'_>> {
        let pairs = self.params.iter().zip(&self.weights);
        pairs.map(|(param, w)| with_buffer!(w, w => param.weight(w)))
    }

    pub fn borrow_weights_mut(&mut self) -> (&mut Adam, impl Iterator<Item = WeightMut<'_>>) {
        let pairs = self.params.iter().zip(&mut self.weights);
        (&mut self.adam, pairs.map(|(param, w)| with_buffer!(w, w => param.weight_mut(w))))
    }

    /// Steps the tensors that have a gradient.
    pub fn try_step(
        &mut self,
        controls: Controls,
        grads: &[Option<&DynBuffer>],
    ) -> Result<Report<'_>> {
        let tensors = self.params.iter().zip(&mut self.weights).zip(grads);
        let updates = tensors.filter_map(|((&param, w), grad)| Some(w.update(param, (*grad)?)));
        self.adam.step_with(controls, updates)
    }

    /// Steps the first `grads.len()` tensors with f32 gradients.
    pub fn step(&mut self, grads: &[&[f32]]) -> Report<'_> {
        self.step_with(Controls::new(), grads)
    }

    pub fn step_with(&mut self, controls: Controls, grads: &[&[f32]]) -> Report<'_> {
        let grads: Vec<_> = grads.iter().map(|grad| self.upload(F32, grad)).collect();
        self.try_step(controls, &grads.iter().map(Some).collect::<Vec<_>>()).unwrap()
    }

    /// Steps the first tensor with a gradient of `dtype`.
    pub fn step_typed(&mut self, dtype: DType, grad: &[f32]) -> Report<'_> {
        self.try_step(Controls::new(), &[Some(&self.upload(dtype, grad))]).unwrap()
    }

    /// Steps the first tensor `step_count` times with `grad`.
    pub fn run_steps(&mut self, step_count: usize, grad: &[f32]) {
        let grad = self.upload(F32, grad);
        for _ in 0..step_count {
            self.try_step(Controls::new(), &[Some(&grad)]).unwrap();
        }
    }

    pub fn set_master(&mut self, index: usize, values: &[f32]) -> Result<()> {
        let (param, weight) = (self.params[index], &mut self.weights[index]);
        with_buffer!(weight, w => self.adam.set_master_weights(param, w, values))
    }

    pub fn state(&self, index: usize) -> TensorState {
        let (adam, param, weight) = (&self.adam, self.params[index], &self.weights[index]);
        TensorState {
            weight: weight.to_vec(),
            p: with_buffer!(weight, w => adam.master_weights(param, w).unwrap()),
            m: adam.exp_avg(param).unwrap(),
            v: adam.exp_avg_sq(param).unwrap(),
            v_max: adam.max_exp_avg_sq(param).unwrap(),
            ema: with_buffer!(weight, w => adam.ema(param, w).unwrap_or_default()),
            step_count: adam.step_count(param).unwrap(),
        }
    }

    pub fn bits(&self) -> Vec<Vec<u32>> {
        (0..self.params.len()).map(|index| self.state(index).bits()).collect()
    }
}

#[track_caller]
pub fn assert_all_near(values: &[f32], expected: f32, tolerance: f32) {
    for (index, x) in values.iter().enumerate() {
        let is_near = (x - expected).abs() <= tolerance;
        assert!(is_near, "element {index} is {x:e}, expected {expected:e} within {tolerance:e}");
    }
}

#[track_caller]
pub fn assert_error_contains<T: Debug>(result: Result<T>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "expected {expected:?} in {message:?}");
}

#[track_caller]
pub fn assert_error_eq<T: Debug>(result: Result<T>, expected: &str) {
    assert_eq!(result.unwrap_err().to_string(), expected);
}

/// Saves the optimizer state, without weights, to a temporary file.
pub fn save_state(adam: &Adam) -> NamedTempFile {
    let file = create_temp_file();
    adam.save(&file).unwrap();
    file
}

pub fn create_temp_file() -> NamedTempFile {
    NamedTempFile::new().unwrap()
}

pub fn write_temp_file(bytes: &[u8]) -> NamedTempFile {
    let file = create_temp_file();
    fs::write(&file, bytes).unwrap();
    file
}

/// The Cartesian product of `outer` and `inner`.
pub fn product<A: Copy, B: Copy, const M: usize, const N: usize>(
    outer: [A; M],
    inner: [B; N],
) -> impl Iterator<Item = (A, B)> {
    outer.into_iter().flat_map(move |a| inner.map(|b| (a, b)))
}

pub fn mean(values: &[f32]) -> f32 {
    (values.iter().map(|&x| f64::from(x)).sum::<f64>() / values.len() as f64) as f32
}
