//! Views of a buffer, and raw addresses.

use crate::prelude::*;

crate::tests![
    views_of_flat_buffer_match_host_slices,
    views_access_only_their_range,
    out_of_bounds_view_is_rejected,
    raw_addresses_match_host_slices,
    invalid_raw_addresses_are_rejected,
];

/// Only the first tensor is aligned for a pack. The fourth is padding and is not stepped.
const LENGTHS: [usize; 6] = [3, 4099, 0, 5, 33, 1];

fn create_optimizer(backend: &Backend) -> (Adam, Vec<Param>) {
    let mut adam = Adam::new(&backend.device, backend.config().max_grad_norm(1.0)).unwrap();
    let add = |(index, &len)| adam.add::<bf16>(&format!("t{index}"), len).unwrap();
    let params = LENGTHS.iter().enumerate().map(add).collect();
    (adam, params)
}

fn generate_inputs() -> (Vec<bf16>, Vec<f32>) {
    let (rng, len) = (&mut Rng(1), LENGTHS.iter().sum());
    (rng.uniform_vec(len, 1.0).into_iter().map(bf16::from_f32).collect(), rng.uniform_vec(len, 1.0))
}

/// Runs three steps on every tensor except the padding.
macro_rules! train {
    ($backend:expr, $weights:expr, $grads:expr) => {
        let (mut adam, params) = create_optimizer($backend);
        for _ in 0..3 {
            let tensors = params.iter().zip(&mut $weights).zip(&$grads);
            let trained = tensors.filter(|((param, _), _)| **param != params[3]);
            adam.step(trained.map(|((param, weight), grad)| param.with(weight, grad))).unwrap();
        }
    };
}

fn compute_expected() -> Vec<bf16> {
    let (mut weights, grads) = generate_inputs();
    let (mut weight_tail, mut grad_tail) = (&mut weights[..], &grads[..]);
    let mut slices = LENGTHS.map(|len| weight_tail.split_off_mut(..len).unwrap());
    let grads = LENGTHS.map(|len| grad_tail.split_off(..len).unwrap());
    train!(&Backend::scalar(), slices, grads);
    assert_ne!(weights, generate_inputs().0);
    weights
}

fn upload_inputs(device: &Device) -> (Buffer<bf16>, Buffer<f32>) {
    let (weights, grads) = generate_inputs();
    (Buffer::from_slice(device, &weights).unwrap(), Buffer::from_slice(device, &grads).unwrap())
}

fn views_of_flat_buffer_match_host_slices(backend: &Backend) {
    let (mut weights, grads) = upload_inputs(&backend.device);
    let (mut views, grads) = (weights.split_mut(LENGTHS).unwrap(), grads.split(LENGTHS).unwrap());
    train!(backend, views, grads);
    assert_eq!(views[1].to_vec().unwrap(), compute_expected()[3..4102]);
    assert_eq!(weights.to_vec().unwrap(), compute_expected());
}

fn views_access_only_their_range(backend: &Backend) {
    let mut buffer = Buffer::<f32>::zeros(&backend.device, 8).unwrap();
    let start = buffer.address();
    let mut views = buffer.view_mut(1..=6).unwrap().into_split([2, 4]).unwrap();
    let [first, second] = &mut views[..] else { panic!("{views:?}") };
    assert_eq!((first.address(), second.address()), (start + 4, start + 12));
    thread::scope(|scope| {
        scope.spawn(|| first.write(&[1.0, 2.0]).unwrap());
        second.view_mut(2..).unwrap().write(&[5.0, 6.0]).unwrap();
    });
    assert_eq!(buffer.to_vec().unwrap(), [0.0, 1.0, 2.0, 0.0, 0.0, 5.0, 6.0, 0.0]);
    assert_eq!(buffer.view(2..).unwrap().view(3..5).unwrap().to_vec().unwrap(), [5.0, 6.0]);
    assert!(buffer.view(8..).unwrap().to_vec().unwrap().is_empty());
}

fn out_of_bounds_view_is_rejected(backend: &Backend) {
    let mut buffer = Buffer::<f32>::zeros(&backend.device, 8).unwrap();
    assert_error_eq(buffer.view(4..9), "the range 4..9 is out of bounds for length 8");
    assert_error_eq(buffer.view_mut(9..), "the range 9..8 is out of bounds for length 8");
    assert!(buffer.view(..=usize::MAX).is_err());
    assert!(buffer.view(..4).unwrap().view(..5).is_err());
    assert!(buffer.view_mut(..4).unwrap().write(&[0.0; 5]).is_err());
    assert_error_eq(buffer.split_mut([4, 3]), "the split has 7 elements, not 8");
    assert!(buffer.split_mut([usize::MAX, 9]).is_err());
}

fn raw_addresses_match_host_slices(backend: &Backend) {
    let host = (backend.offload == Offload::Cpu).then(Device::cpu);
    for device in host.iter().chain([&backend.device]) {
        let (mut weights, grads) = upload_inputs(device);
        let (views, grads) = (weights.split_mut(LENGTHS).unwrap(), grads.split(LENGTHS).unwrap());
        // SAFETY: the buffers outlive the steps, and `to_vec` synchronizes with the steps.
        let (mut raw, grads): (Vec<_>, Vec<_>) = zip(views, grads)
            .map(|(mut weight, grad)| unsafe {
                let weight = Raw::untyped(device, weight.address(), Bf16, weight.len());
                (weight, Raw::<f32>::new(device, grad.address(), grad.len()))
            })
            .unzip();
        train!(backend, raw, grads);
        assert_eq!(weights.to_vec().unwrap(), compute_expected());
    }
}

fn invalid_raw_addresses_are_rejected(backend: &Backend) {
    let device = &backend.device;
    let mut adam = Adam::new(device, backend.config()).unwrap();
    let [a, b] = ["a", "b"].map(|name| adam.add::<f32>(name, 4).unwrap());
    let mut buffer = Buffer::from_slice(device, &[1.0f32; 13]).unwrap();
    let start = buffer.address();
    // SAFETY: each range that a step accepts is inside `buffer`, which outlives the step.
    let raw_at = |address, len| unsafe { Raw::<f32>::new(device, address, len) };
    let (grad, skip_flag) = (raw_at(start + 32, 4), raw_at(start + 48, 1));
    let mut step = |second| {
        let (mut first, mut second) = (raw_at(start, 4), raw_at(second, 4));
        let updates = [a.with(&mut first, &grad), b.with(&mut second, &grad)];
        let report = adam.step_with(Controls::new().skip_if(&skip_flag), updates);
        report.and_then(|report| report.skipped()).map_err(|error| error.to_string())
    };
    assert_eq!(step(start + 16), Ok(true));
    for (address, expected) in [
        (start + 12, "tensor `b`: the weight overlaps the weight of tensor 0"),
        (start + 20, "tensor `a`: the gradient overlaps the weight of tensor 1"),
        (start + 17, "tensor `b`: the weight is not aligned to 4 bytes"),
        (0, "tensor `b`: the weight has a null address"),
    ] {
        assert_eq!(step(address), Err(expected.into()));
    }
    assert_eq!(buffer.to_vec().unwrap(), [1.0; 13]);
}

/// Checks at compile time that the public types can be sent and shared between threads.
const _: fn() = || {
    fn assert_send_sync<T: Send + Sync>() {}
    assert_send_sync::<(Adam, Device, Param, GroupId, Error, Config, Rules, Stepper)>();
    assert_send_sync::<(Buffer<f32>, View<f32>, ViewMut<f32>, Raw)>();
};
