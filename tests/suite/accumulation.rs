//! Gradient accumulation over micro-batches, through `Adam::accumulate`.

use crate::prelude::*;

crate::tests![
    step_matches_manual_f32_accumulation,
    small_bf16_gradients_are_not_lost,
    overflow_skips_step_and_clears_gradients,
    tensor_may_be_absent_from_micro_batches,
    rejected_call_preserves_accumulated_gradients,
    host_gradients_accumulate_on_host,
];

fn accumulate(model: &mut Model, factor: f64, dtype: DType, grads: &[&[f32]]) -> Result<()> {
    let grads: Vec<_> = grads.iter().map(|grad| model.upload(dtype, grad)).collect();
    accumulate_buffers(model, factor, &grads)
}

fn accumulate_buffers(model: &mut Model, factor: f64, grads: &[DynBuffer]) -> Result<()> {
    model.adam.accumulate(factor, grads.iter().zip(&model.params).map(|(g, &param)| g.grad(param)))
}

/// Returns whether the step was skipped.
fn step_accumulated(model: &mut Model) -> bool {
    let (adam, weights) = model.borrow_weights_mut();
    adam.step_accumulated(weights).unwrap().skipped().unwrap()
}

fn step_matches_manual_f32_accumulation(backend: &Backend) {
    const LENGTHS: [usize; 3] = [2100, 0, 5];
    let (rng, config) = (&mut Rng(3), backend.config().max_grad_norm(1.0).loss_scale(8.0));
    let [mut model, mut reference] = [(); 2].map(|()| Model::ones(backend, config, &LENGTHS));
    for _ in 0..3 {
        let mut accumulated = LENGTHS.map(|len| vec![0.0; len]);
        for dtype in DTYPES {
            let grads = LENGTHS.map(|len| model.upload(dtype, &rng.uniform_vec(len, 8.0)));
            accumulate_buffers(&mut model, 0.25, &grads).unwrap();
            for (sum, grad) in accumulated.iter_mut().zip(&grads) {
                sum.iter_mut().zip(grad.to_vec()).for_each(|(sum, x)| *sum += 0.25 * x);
            }
        }
        step_accumulated(&mut model);
        reference.step(&accumulated.each_ref().map(Vec::as_slice));
        assert!(model.bits() == reference.bits());
    }
    assert_eq!(model.adam.steps(), 3);
}

fn small_bf16_gradients_are_not_lost(backend: &Backend) {
    let mut model = Model::from_values(backend, backend.config(), Bf16, &[1.0]);
    let grad = [model.upload(Bf16, &[1.0 / 1024.0])];
    (0..512).for_each(|_| accumulate_buffers(&mut model, 1.0, &grad).unwrap());
    step_accumulated(&mut model);
    model.state(0).assert_first_step();
}

fn overflow_skips_step_and_clears_gradients(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config().loss_scale(LossScaler::default()), &[1]);
    for expect_skip in [true, false] {
        let scale = model.adam.loss_scale().unwrap() as f32;
        accumulate(&mut model, 0.5, F16, &[&[scale]]).unwrap();
        accumulate(&mut model, 0.5, F16, &[&[0.0]]).unwrap();
        assert_eq!(step_accumulated(&mut model), expect_skip);
    }
    model.state(0).assert_first_step();
}

fn tensor_may_be_absent_from_micro_batches(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config(), &[1, 1, 1]);
    accumulate(&mut model, 1.0, F32, &[&[0.25]]).unwrap();
    accumulate(&mut model, 1.0, F32, &[&[0.25], &[0.5], &[7.0]]).unwrap();
    model.adam.freeze([model.params[2]]).unwrap();
    step_accumulated(&mut model);
    (0..2).for_each(|index| model.state(index).assert_first_step());
    assert_eq!(model.state(2).step_count, 0);

    accumulate(&mut model, 1.0, F32, &[&[0.5]]).unwrap();
    step_accumulated(&mut model);
    model.state(1).assert_first_step();
    assert_eq!(model.adam.report().missing(), ["t1"]);

    accumulate(&mut model, 1.0, F32, &[&[0.5]]).unwrap();
    let before = model.adam.allocated_bytes();
    model.adam.discard_accumulated();
    assert_eq!((model.adam.has_accumulated(), model.adam.allocated_bytes()), (false, before - 8));
}

fn rejected_call_preserves_accumulated_gradients(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config(), &[1, 1]);
    accumulate(&mut model, 1.0, F32, &[&[0.5], &[0.5]]).unwrap();
    let (grad, first) = (model.upload(F32, &[1.0]), model.params[0]);
    for (result, expected) in [
        (accumulate(&mut model, 1.0, F32, &[&[1.0], &[1.0; 2]]), "`t1`: the gradient has 2"),
        (accumulate(&mut model, f64::NAN, F32, &[&[1.0]]), "factor must be finite"),
        (model.adam.accumulate(1.0, [grad.grad(first), grad.grad(first)]), "appears twice"),
        (model.try_step(Controls::new(), &[Some(&grad)]).map(drop), "call `step_accumulated`"),
        (model.adam.set_loss_scale(Some(2.0.into())), "call `step_accumulated`"),
        (model.adam.step_accumulated([]).map(drop), "`t0`: its weights were not passed"),
    ] {
        assert_error_contains(result, expected);
    }
    step_accumulated(&mut model);
    (0..2).for_each(|index| model.state(index).assert_first_step());
}

fn host_gradients_accumulate_on_host(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config().offload(Offload::Cpu), &[3, 3]);
    let create_on_host = |value| DynBuffer::new(&Device::cpu(), F32, &[value; 3]).unwrap();
    model.weights[1] = create_on_host(1.0);
    let grads = [model.upload(F32, &[0.25; 3]), create_on_host(0.25)];
    (0..2).for_each(|_| accumulate_buffers(&mut model, 1.0, &grads).unwrap());
    // SAFETY: `accumulate` rejects a null address without dereferencing it.
    let null = unsafe { Raw::<f32>::new(&Device::cpu(), 0, 3) };
    let with_null = [grads[0].grad(model.params[0]), model.params[1].grad(&null)];
    let result = model.adam.accumulate(1.0, with_null);
    assert_error_eq(result, "tensor `t1`: the gradient has a null address");
    let result = accumulate_buffers(&mut model, 1.0, &[create_on_host(0.0)]);
    assert_eq!(result.is_err(), backend.device.is_gpu());
    step_accumulated(&mut model);
    (0..2).for_each(|index| model.state(index).assert_first_step());
}
