//! Seeded random steps over raw memory. For any backend, tensor order, thread count and launch
//! configuration, the result is bitwise identical to that of one scalar thread, and no byte outside
//! the outputs is written.

use bytemuck::{cast_slice, cast_slice_mut};
use fused_adam::state::{Slot, codec};

use crate::prelude::*;

crate::tests![
    every_short_length_at_every_offset,
    lengths_around_each_boundary,
    typical_values_with_rare_outliers,
    sqrt_and_division_at_every_exponent,
    random_steps,
];

struct ScopedThreadPool(usize);

impl ThreadPool for ScopedThreadPool {
    fn threads(&self) -> usize {
        self.0
    }

    fn broadcast(&self, threads: usize, work: &(dyn Fn() + Sync)) {
        thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    }
}

/// Consecutive arrays, separated by random guard bytes.
#[derive(Default)]
struct Arena {
    bytes: Vec<u8>,
    /// The byte ranges that a step may write. NaNs are canonicalized in those that have a dtype.
    outputs: Vec<(Range<usize>, Option<DType>)>,
}

impl Arena {
    /// Appends `bytes` and returns their offset, which is `misalignment` modulo 32.
    fn push(&mut self, rng: &mut Rng, misalignment: usize, bytes: &[u8]) -> usize {
        let start = (self.bytes.len() + 1).next_multiple_of(32) + misalignment;
        self.bytes.resize_with(start, || rng.next_u32() as u8);
        self.bytes.extend(bytes);
        start
    }

    fn push_output(
        &mut self,
        rng: &mut Rng,
        misalignment: usize,
        bytes: &[u8],
        dtype: Option<DType>,
    ) -> usize {
        let start = self.push(rng, misalignment, bytes);
        self.outputs.push((start..start + bytes.len(), dtype));
        start
    }

    fn upload(&self, device: &Device) -> Buffer<f32> {
        let mut words = vec![0f32; self.bytes.len() / 4 + 8];
        cast_slice_mut(&mut words)[..self.bytes.len()].copy_from_slice(&self.bytes);
        Buffer::from_slice(device, &words).unwrap()
    }

    /// Reads `buffer` with NaNs canonicalized, and asserts that only `outputs` changed.
    fn download(&self, buffer: &Buffer<f32>) -> Vec<u8> {
        let mut after = cast_slice::<_, u8>(&buffer.to_vec().unwrap()).to_vec();
        let mut expected = self.bytes.clone();
        expected.resize(after.len(), 0);
        for (range, dtype) in &self.outputs {
            if let &Some(dtype) = dtype {
                let bytes = &mut after[range.clone()];
                let values = codec::join(dtype, bytes, None).unwrap();
                let elements = bytes.chunks_mut(dtype.size()).zip(values);
                elements.filter(|(_, x)| x.is_nan()).for_each(|(bytes, _)| bytes.fill(0xff));
            }
            expected[range.clone()].copy_from_slice(&after[range.clone()]);
        }
        assert!(after == expected, "the step wrote outside its output ranges");
        after
    }
}

fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    let values = values.iter().copied();
    match dtype {
        F32 => values.flat_map(f32::to_le_bytes).collect(),
        F16 => values.flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
        Bf16 => values.flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
    }
}

/// A step whose addresses are offsets into two arenas.
#[derive(Default)]
struct Case {
    model: Arena,
    state: Arena,
    tensors: Vec<Tensor>,
    groups: Vec<Group>,
    max_grad_norm: Option<f64>,
    max_tensor_norm: Option<f64>,
    /// Whether edge-case weights and gradients, which send a GPU warp to the slow path, are rare.
    rare_outliers: bool,
}

impl Case {
    fn add_group(&mut self, rng: &mut Rng) -> &mut Group {
        let group = Group::default()
            .lr(rng.choose(&[0.0, 1e-4, 0.1, 100.0]))
            .betas((rng.choose(&[0.0, 0.5, 0.9]), rng.choose(&[0.0, 0.95, 0.999])))
            .eps(rng.choose(&[0.0, 1e-8, 1e-3]))
            .weight_decay(rng.choose(&[0.0, 0.1]))
            .decoupled_weight_decay(rng.next_bool())
            .bias_correction(rng.next_bool())
            .maximize(rng.next_bool())
            .amsgrad(rng.next_below(4) == 0)
            .ema(rng.choose(&[None, None, Some(0.0), Some(0.999)]))
            .master_weights(rng.next_below(4) != 0)
            .moments(rng.choose(&MOMENT_FORMATS));
        self.groups.push_mut(group)
    }

    /// Adds a tensor with random state. `offset` returns each array's misalignment in elements.
    fn add_tensor(
        &mut self,
        rng: &mut Rng,
        (group, len): (usize, usize),
        [weight, grad]: [DType; 2],
        mut offset: impl FnMut(&mut Rng) -> usize,
    ) {
        let finite = self.max_grad_norm.is_some();
        let mut push_array = |rng: &mut Rng, dtype: DType, is_output: bool| {
            let mut values = rng.edge_case_vec(len, finite && !is_output);
            for value in values.iter_mut().filter(|_| self.rare_outliers) {
                *value = if rng.next_below(64) == 0 { *value } else { rng.uniform() };
            }
            let bytes = encode(dtype, &values);
            let misalignment = offset(rng) * dtype.size();
            let address = match is_output {
                true => self.model.push_output(rng, misalignment, &bytes, Some(dtype)),
                false => self.model.push(rng, misalignment, &bytes),
            };
            Array { address, dtype, on_host: false }
        };
        let (weight, grad) = (push_array(rng, weight, true), push_array(rng, grad, false));
        let copy_type = rng.choose(&DTYPES[1..]);
        let has_copy = weight.dtype == F32 && rng.next_below(4) == 0;
        let copy = has_copy.then(|| push_array(rng, copy_type, true));

        let index = self.tensors.len();
        let mut tensor = Tensor { len, group, index, weight, grad, copy, ..Tensor::default() };
        let format = self.groups[group].moments;
        let mut push_state = |rng: &mut Rng, bytes: &[u8], alignment: usize| {
            let misalignment = offset(rng) * alignment;
            self.state.push_output(rng, misalignment, bytes, None)
        };
        for slot in [Slot::ExpAvg, Slot::ExpAvgSq, Slot::MaxExpAvgSq] {
            let mut values = rng.edge_case_vec(len, true);
            if slot != Slot::ExpAvg {
                values.iter_mut().for_each(|x| *x *= *x);
            }
            let bytes = slot.format(format, weight.dtype).encode(&values).unwrap();
            *tensor.address_mut(slot) = push_state(rng, &bytes, format.alignment());
        }
        let remainder: Vec<_> = (0..2 * len).map(|_| rng.next_u32() as u8).collect();
        tensor.remainder = push_state(rng, &remainder, 2);
        let ema = encode(F32, &rng.edge_case_vec(len, false));
        let ema_count: u64 = rng.choose(&[0, 7]);
        tensor.ema_step = push_state(rng, &ema_count.to_le_bytes(), 8);
        let count: u64 = rng.choose(&[0, 0, 1, 999, 1 << 40]);
        tensor.step = push_state(rng, &count.to_le_bytes(), 8);
        tensor.key = rng.next_u32().into();
        let misalignment = offset(rng) * 4;
        tensor.ema = self.state.push_output(rng, misalignment, &ema, Some(F32));
        self.tensors.push(tensor);
    }

    /// Runs two steps with the tensors in `order`.
    fn run(&self, device: &Device, offload: Offload, order: &[usize]) -> ([Vec<u8>; 3], Outcome) {
        let state_device = if offload == Offload::Cpu { Device::cpu() } else { device.clone() };
        let (mut model, mut state) = (self.model.upload(device), self.state.upload(&state_device));
        let mut tensors: Vec<_> = order.iter().map(|&index| self.tensors[index]).collect();
        for tensor in &mut tensors {
            let arrays = [&mut tensor.weight, &mut tensor.grad].into_iter().chain(&mut tensor.copy);
            arrays.for_each(|array| array.address += model.address());
            Slot::ALL.into_iter().for_each(|slot| *tensor.address_mut(slot) += state.address());
        }
        let groups: Vec<_> = self.groups.iter().map(|group| group.offload(offload)).collect();
        let count = tensors.len();
        let mut norms = Buffer::<f32>::zeros(device, count * (2 * SUM_WORDS + 1)).unwrap();
        let (sums_at, norms_at) = (norms.address(), norms.address() + count * SUM_WORDS * 8);
        let tensor_norms =
            self.max_tensor_norm.map(|limit| TensorNorms { limit, count, sums_at, norms_at });
        let (tensors, groups, max_grad_norm) = (&tensors, &groups, self.max_grad_norm);
        let step =
            Step { tensors, groups, max_grad_norm, tensor_norms, seed: 3, ..Step::default() };
        let mut stepper = Stepper::new(device).unwrap();
        for _ in 0..2 {
            // SAFETY: every address is in an arena on the required device, which outlives the step.
            unsafe { stepper.begin(&step) }.unwrap().apply().unwrap();
        }
        let outcome = stepper.outcome().unwrap();
        let norms = cast_slice(&norms.to_vec().unwrap()).to_vec();
        ([self.model.download(&model), self.state.download(&state), norms], outcome)
    }

    fn compare_with_scalar(&self, backend: &Backend, rng: &mut Rng, label: &str) {
        let mut order: Vec<_> = (0..self.tensors.len()).collect();
        let one_thread = Backend::scalar().device.with_thread_pool(ScopedThreadPool(1));
        let (expected, expected_outcome) = self.run(&one_thread, Offload::None, &order);
        assert!(!expected_outcome.skipped);

        (1..order.len()).for_each(|index| order.swap(index, rng.next_below(index + 1)));
        let mut tuning = Tuning::default();
        tuning.block_threads = rng.choose(&[64, 128, 256]);
        tuning.blocks_per_multiprocessor = rng.choose(&[1, 3, 64]);
        tuning.offload_tiles = rng.choose(&[1, 3, 2048]);
        let pool = ScopedThreadPool(1 + rng.next_below(7));
        let device = backend.device.clone().with_thread_pool(pool).with_tuning(tuning).unwrap();
        let (actual, outcome) = self.run(&device, backend.offload, &order);
        assert_eq!(outcome, expected_outcome, "{label}");
        for (actual, expected) in actual.iter().zip(&expected) {
            let first_mismatch = actual.iter().zip(expected).position(|(a, b)| a != b);
            assert_eq!(first_mismatch, None, "offset of the first mismatch in {label}");
        }
    }
}

/// Checks each of `lengths` at element offsets 0 to 7, in every weight and moment format.
fn check_all_formats(backend: &Backend, lengths: &[usize]) {
    let mut rng = Rng(3);
    for ((dtype, master_weights), moments) in product(WEIGHT_FORMATS, MOMENT_FORMATS) {
        let mut case = Case { max_grad_norm: rng.next_bool().then_some(1.0), ..Case::default() };
        case.max_tensor_norm = rng.next_bool().then_some(0.5);
        let group = case.add_group(&mut rng);
        *group = group.lr(0.01).amsgrad(false).master_weights(master_weights).moments(moments);
        for (len, offset) in lengths.iter().flat_map(|&len| (0..8).map(move |i| (len, i))) {
            let grad = if offset == 0 { dtype } else { rng.choose(&DTYPES) };
            case.add_tensor(&mut rng, (0, len), [dtype, grad], |_| offset);
        }
        case.compare_with_scalar(backend, &mut rng, &format!("{dtype} {master_weights} {moments}"));
    }
}

fn every_short_length_at_every_offset(backend: &Backend) {
    check_all_formats(backend, &Vec::from_iter(0..=130));
}

/// The boundaries are a warp tile at both warp widths, a tile, and the CPU's minimum task size.
fn lengths_around_each_boundary(backend: &Backend) {
    let lengths = [256, 512, 2048, 8192].map(|boundary| [boundary - 1, boundary, boundary + 1]);
    check_all_formats(backend, lengths.as_flattened());
}

fn typical_values_with_rare_outliers(backend: &Backend) {
    let rng = &mut Rng(4);
    // Each round draws new options and a new launch configuration.
    for (round, moments) in MOMENT_FORMATS.repeat(6).into_iter().enumerate() {
        let mut case = Case { rare_outliers: true, ..Case::default() };
        for (index, (dtype, master_weights)) in WEIGHT_FORMATS.into_iter().enumerate() {
            let group = case.add_group(rng);
            *group = group.lr(0.01).amsgrad(false).master_weights(master_weights).moments(moments);
            for grad in [dtype, F32, F32] {
                let len = 4096 + rng.next_below(4096);
                case.add_tensor(rng, (index, len), [dtype, grad], |_| 0);
            }
        }
        case.compare_with_scalar(backend, rng, &format!("round {round}"));
    }
}

/// A GPU refines hardware estimates of sqrt and division, and a few results per million need the
/// slow path. With these options the moments are constant, and each step subtracts their quotient
/// from a weight that starts at zero.
fn sqrt_and_division_at_every_exponent(backend: &Backend) {
    const LEN: usize = 1 << 18;
    let (rng, beta) = (&mut Rng(5), 1.0 - 2f64.powi(-30));
    let mut case = Case { rare_outliers: true, ..Case::default() };
    for (index, eps) in [0.0, 1e-8, 1.0, 1e19, 1e23, 1e38].into_iter().enumerate() {
        let group = Group::default().lr(1.0).betas((beta, beta)).eps(eps).weight_decay(0.0);
        case.groups.push(group.bias_correction(false));
        case.add_tensor(rng, (index, LEN), [F32; 2], |_| 0);
        let Tensor { weight, grad, exp_avg, exp_avg_sq, .. } = case.tensors[index];
        for array in [weight, grad] {
            case.model.bytes[array.address..][..4 * LEN].fill(0);
        }
        for (moment, sign_count) in [(exp_avg, 2), (exp_avg_sq, 1)] {
            for chunk in case.state.bytes[moment..][..4 * LEN].chunks_mut(4 * 512) {
                let sign_and_exponent =
                    (rng.next_below(sign_count) << 8 | rng.next_below(255)) as u32;
                // Just below a power of two, square roots and reciprocals are near a rounding tie.
                let mantissa_mask = rng.choose(&[0, 0, 0, 0x7f_ffc0]);
                for bytes in chunk.chunks_mut(4) {
                    let bits = sign_and_exponent << 23 | rng.next_u32() >> 9 | mantissa_mask;
                    bytes.copy_from_slice(&bits.to_le_bytes());
                }
            }
        }
    }
    case.compare_with_scalar(backend, rng, "sqrt and division");
}

fn random_steps(backend: &Backend) {
    for seed in 0..40 {
        let rng = &mut Rng(seed);
        let max_grad_norm = rng.choose(&[None, Some(0.5), Some(f64::INFINITY)]);
        let mut case = Case { max_grad_norm, rare_outliers: rng.next_bool(), ..Case::default() };
        let group_count = 1 + rng.next_below(5);
        for _ in 0..group_count {
            case.add_group(rng);
        }
        for _ in 0..rng.next_below(30) {
            let max_len = rng.choose(&[1, 100, 100, 5000, 5000, 70_000]);
            let (group, len) = (rng.next_below(group_count), rng.next_below(max_len));
            let weight = rng.choose(&DTYPES);
            let grad = if rng.next_bool() { weight } else { rng.choose(&DTYPES) };
            let aligned = rng.next_bool();
            let offset =
                |rng: &mut Rng| if aligned || rng.next_bool() { 0 } else { rng.next_below(8) };
            case.add_tensor(rng, (group, len), [weight, grad], offset);
        }
        case.compare_with_scalar(backend, rng, &format!("seed {seed}"));
    }
}
