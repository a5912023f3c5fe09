//! Which tensor lists a step accepts, and which it rejects.

use crate::prelude::*;

crate::tests![
    empty_tensors_and_lists_are_accepted,
    gradient_address_may_change,
    invalid_last_tensor_leaves_all_unchanged,
    handles_and_names_are_validated,
    host_memory_requires_cpu_or_offload,
    overlap_is_rejected_and_adjacency_accepted,
    raw_addresses_are_validated,
    a_copy_is_the_nearest_16_bit_value,
    many_tensors_and_groups,
    huge_tensor,
];

fn empty_tensors_and_lists_are_accepted(backend: &Backend) {
    for lengths in [&[1, 1, 0, 1, 0][..], &[0], &[]] {
        for config in [backend.config(), backend.config().max_grad_norm(10.0)] {
            let mut model = Model::ones(backend, config, lengths);
            let grads: Vec<_> = lengths.iter().map(|&len| &[0.5][..len]).collect();
            assert!(!model.step(&grads).skipped().unwrap());
            (0..lengths.len()).for_each(|index| model.state(index).assert_first_step());
        }
    }
}

fn gradient_address_may_change(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config(), &[1]);
    let grads = [0.5, -0.5].map(|g| model.upload(F32, &[g]));
    for grad in &grads {
        model.try_step(Controls::new(), &[Some(grad)]).unwrap();
    }
    assert_all_near(&model.state(0).m, -0.005, 1e-8);
}

fn invalid_last_tensor_leaves_all_unchanged(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config(), &[2; 100]);
    let valid = model.upload(F32, &[0.5; 2]);
    let mut invalid_cases = vec![
        (F32, 2, model.upload(F32, &[0.5; 3]), "the gradient has 3 elements, not 2"),
        (F32, 1, model.upload(F32, &[0.5; 2]), "the weight has 1 elements, not 2"),
        (F16, 2, model.upload(F32, &[0.5; 2]), "the weight is f16, not f32"),
    ];
    if backend.device.is_gpu() && !backend.uses_cpu_offload() {
        let on_host = DynBuffer::new(&Device::cpu(), F32, &[0.5; 2]).unwrap();
        invalid_cases.push((F32, 2, on_host, "the gradient is on the host, not on "));
    }
    for (dtype, len, grad, expected) in invalid_cases {
        model.weights[99] = model.upload(dtype, &vec![1.0; len]);
        let mut grads = [Some(&valid); 100];
        grads[99] = Some(&grad);
        let message = model.try_step(Controls::new(), &grads).unwrap_err().to_string();
        assert!(message.starts_with(&format!("tensor `t99`: {expected}")), "{message}");
        for index in 0..99 {
            model.state(index).assert_near(1.0, 0.0, 0.0);
            assert_eq!(model.state(index).step_count, 0);
        }
    }
}

fn get_problem(error: Error) -> Problem {
    match error {
        Error::Tensor { problem, .. } | Error::Argument(problem) => problem,
        other => panic!("expected a tensor or argument error, got: {other}"),
    }
}

fn handles_and_names_are_validated(backend: &Backend) {
    let [mut model, other] = [(); 2].map(|()| Model::ones(backend, backend.config(), &[1]));
    let (param, foreign, grad) = (model.params[0], other.params[0], model.upload(F32, &[0.5]));
    let [mut a, mut b] = [(); 2].map(|()| model.upload(F32, &[1.0]));
    let adam = &mut model.adam;

    let duplicate_error = adam.step([a.update(param, &grad), b.update(param, &grad)]).unwrap_err();
    assert_eq!(get_problem(duplicate_error), Problem::Repeated);
    let foreign_error = adam.step([a.update(param, &grad), b.update(foreign, &grad)]).unwrap_err();
    assert_eq!(get_problem(foreign_error), Problem::Foreign("parameter"));
    assert_eq!(get_problem(adam.exp_avg(foreign).unwrap_err()), Problem::Foreign("parameter"));
    let group = other.adam.default_group();
    let group_error = adam.add_to::<f32>(group, "x", 1).unwrap_err();
    assert_eq!(get_problem(group_error), Problem::Foreign("group"));
    assert_eq!(get_problem(adam.add::<f32>("t0", 1).unwrap_err()), Problem::NameTaken);
    let size_error = adam.add::<f32>("x", usize::MAX).unwrap_err();
    assert!(matches!(get_problem(size_error), Problem::TooLarge { .. }));
    assert_eq!((adam.param("t0"), adam.param("x")), (Some(param), None));

    assert_eq!([a.to_vec(), b.to_vec()], [[1.0]; 2]);
    model.step(&[&[0.5]]);
    model.state(0).assert_first_step();
}

fn host_memory_requires_cpu_or_offload(backend: &Backend) {
    let mut adam = Adam::new(&backend.device, backend.config().max_grad_norm(10.0)).unwrap();
    let [a, b] = ["a", "b"].map(|name| adam.add::<f32>(name, 2).unwrap());
    let mut weights = vec![1.0f32; 4];
    let (front, back) = weights.split_at_mut(2);
    let grad = [bf16::from_f32(0.5); 2];
    let norm =
        adam.step([a.with(front, &grad), b.with(back, &grad[..])]).and_then(|r| r.grad_norm());
    if backend.device.is_gpu() && !backend.uses_cpu_offload() {
        let problem = get_problem(norm.unwrap_err());
        assert!(matches!(problem, Problem::Device { operand: "weight", .. }));
        assert_eq!(weights, [1.0; 4]);
    } else {
        assert_eq!(norm.unwrap(), Some(1.0));
        assert_all_near(&weights, 0.9, 1e-6);
    }
}

/// Two 8-element tensors with adjacent weights, described by raw addresses that a test can modify.
struct RawFixture {
    backend: Backend,
    stepper: Stepper,
    /// 16 weights of 1.0, then 16 gradients of 0.5.
    model: Buffer<f32>,
    state: Buffer<f32>,
    tensors: [Tensor; 2],
}

impl RawFixture {
    fn new(backend: &Backend) -> Self {
        let mut model = backend.upload([[1.0; 16], [0.5; 16]].as_flattened());
        let state_device =
            if backend.uses_cpu_offload() { Device::cpu() } else { backend.device.clone() };
        let mut state = Buffer::zeros(&state_device, 64).unwrap();
        let tensors = [0, 1].map(|i| Tensor {
            len: 8,
            weight: Array { address: model.address() + 32 * i, ..Array::default() },
            grad: Array { address: model.address() + 64, ..Array::default() },
            exp_avg: state.address() + 128 * i,
            exp_avg_sq: state.address() + 128 * i + 32,
            step: state.address() + 128 * i + 64,
            ..Tensor::default()
        });
        let stepper = Stepper::new(&backend.device).unwrap();
        Self { backend: backend.clone(), stepper, model, state, tensors }
    }

    fn step(&mut self, modify: impl FnOnce(&mut [Tensor; 2])) -> Result<()> {
        let mut tensors = self.tensors;
        modify(&mut tensors);
        let step =
            Step { tensors: &tensors, groups: &[self.backend.config().group], ..Step::default() };
        // SAFETY: each address is either in `model` or `state`, or is one that `begin` rejects.
        unsafe { self.stepper.begin(&step) }?.apply()
    }

    /// Asserts that the step fails without modifying any buffer, and returns the error message.
    fn expect_rejection(&mut self, modify: impl FnOnce(&mut [Tensor; 2]) + Copy) -> String {
        let read_buffers = |this: &Self| [&this.model, &this.state].map(|b| b.to_vec().unwrap());
        let before = read_buffers(self);
        let message = self.step(modify).unwrap_err().to_string();
        // Validation results are cached between steps, which must not make a retry succeed.
        assert_eq!(self.step(modify).unwrap_err().to_string(), message);
        assert_eq!(read_buffers(self), before);
        message
    }
}

fn overlap_is_rejected_and_adjacency_accepted(backend: &Backend) {
    let mut fixture = RawFixture::new(backend);
    for expected in [0.9, 0.8] {
        let message = fixture.expect_rejection(|[a, b]| b.grad.address = a.weight.address + 28);
        assert_eq!(message, "tensor 1: the gradient overlaps the weight of tensor 0");
        let message = fixture.expect_rejection(|[a, b]| *b = *a);
        assert!(message.starts_with("tensor 1: the ") && message.ends_with(" of tensor 0"));
        let message = fixture.expect_rejection(|[a, b]| b.weight.address = a.weight.address + 16);
        assert_eq!(message, "tensor 1: the weight overlaps the weight of tensor 0");
        let message = fixture.expect_rejection(|[a, _]| a.grad = a.weight);
        assert_eq!(message, "tensor 0: the gradient overlaps the weight of tensor 0");
        let message = fixture.expect_rejection(|[a, b]| b.step = a.step);
        assert_eq!(message, "tensor 1: the step overlaps the step of tensor 0");

        fixture.step(|_| {}).unwrap();
        assert_all_near(&fixture.model.to_vec().unwrap()[..16], expected, 1e-6);
    }
}

fn raw_addresses_are_validated(backend: &Backend) {
    let mut fixture = RawFixture::new(backend);
    let message = fixture.expect_rejection(|[_, b]| b.exp_avg = 0);
    assert_eq!(message, "tensor 1: the exp_avg has a null address");
    let message = fixture.expect_rejection(|[_, b]| b.weight.dtype = F16);
    assert_eq!(message, "tensor 1: the remainder has a null address");
    let message = fixture.expect_rejection(|[_, b]| b.grad.address += 2);
    assert_eq!(message, "tensor 1: the gradient is not aligned to 4 bytes");
    let message = fixture.expect_rejection(|[a, _]| a.len = usize::MAX);
    assert_eq!(message, "tensor 0: the weight does not fit in the address space");
    assert_eq!(fixture.expect_rejection(|[_, b]| b.group = 1), "tensor 1: there is no group 1");
    let message = fixture.expect_rejection(|[a, _]| a.copy = Some(a.grad));
    let expected =
        "tensor 0: a copy must be f16 or bf16, and the weight that it copies must be f32";
    assert_eq!(message, expected);
}

fn a_copy_is_the_nearest_16_bit_value(backend: &Backend) {
    fn check_copy<T: Element + Into<f32>>(backend: &Backend, device: &Device, cast: fn(f32) -> T) {
        let mut values = Rng(5).edge_case_vec(5000, false);
        // Rounding ties. Their gradients are zero, so the step does not change them.
        values[..4].copy_from_slice(&[1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0, 2049.0, 2051.0]);
        let grad: Vec<_> = (0..5000).map(|i| (i / 4) as f32).collect();
        let mut adam = Adam::new(&backend.device, backend.config()).unwrap();
        let param = adam.add::<f32>("w", 5000).unwrap();
        let [mut weight, grad] = [values, grad].map(|x| Buffer::from_slice(device, &x).unwrap());
        let mut copy = Buffer::<T>::zeros(&backend.device, 5000).unwrap();
        adam.step([param.with(&mut weight, &grad).copy_to(&mut copy)]).unwrap();

        for (p, copy) in weight.to_vec().unwrap().into_iter().zip(copy.to_vec().unwrap()) {
            let (copy, nearest): (f32, f32) = (copy.into(), cast(p).into());
            let is_nearest = copy.to_bits() == nearest.to_bits() || copy.is_nan() && p.is_nan();
            assert!(is_nearest, "the copy of {p} is {copy}, expected {nearest}");
        }
        assert_eq!(adam.exp_avg(param).unwrap()[4], 0.1);
    }
    let host = backend.uses_cpu_offload().then(Device::cpu);
    for device in [&backend.device].into_iter().chain(&host) {
        check_copy(backend, device, f16::from_f32);
        check_copy(backend, device, bf16::from_f32);
    }
}

/// Covers several thread blocks of `prepare`, growth of the descriptor tables, and partial offload.
fn many_tensors_and_groups(backend: &Backend) {
    let mut model = Model::new(backend, backend.config().max_grad_norm(100.0));
    let grad = model.upload(Bf16, &[0.5]);
    let lr = |index: usize| index as f32 / 1024.0;
    for count in [3, 700] {
        let previous_count = model.params.len();
        for index in previous_count..count {
            let offload = if index % 2 == 0 { backend.offload } else { false.into() };
            let group = model.adam.add_group(|g| g.lr(lr(index).into()).offload(offload)).unwrap();
            model.add_to(group, &index.to_string(), F32, &[1.0]);
        }
        let grads: Vec<_> =
            (0..count).map(|index| (index >= previous_count).then_some(&grad)).collect();
        let norm = model.try_step(Controls::new(), &grads).unwrap().grad_norm().unwrap();
        assert_eq!(norm, Some(((count - previous_count) as f64 * 0.25).sqrt()));
    }
    (0..700).for_each(|index| model.state(index).assert_near(1.0 - lr(index), 0.05, 0.00025));
}

/// Longer than `i32::MAX`. Needs 17 GiB of GPU memory and 17 GiB of host memory.
fn huge_tensor(backend: &Backend) {
    const LEN: usize = (1 << 31) + 17;
    let config = backend.config().moments(Moments::Int8).max_grad_norm(f64::INFINITY);
    let mut adam = Adam::new(&backend.device, config).unwrap();
    let param = adam.add::<f32>("huge", LEN).unwrap();
    let mut weight = backend.upload(&vec![1.0f32; LEN]);
    let grad = backend.upload(&vec![bf16::from_f32(0.5); LEN]);
    let norm = adam.step([param.with(&mut weight, &grad)]).unwrap().grad_norm().unwrap();
    assert_eq!(norm, Some((LEN as f64 * 0.25).sqrt()));
    assert_all_near(&weight.to_vec().unwrap(), 0.9, 1e-6);
}
