//! Graph capture of steps, and the operations that a capture rejects.

use fused_adam::cudarc::driver::{CudaGraph, sys};

use crate::prelude::*;

crate::tests! {
    Gpu(replays_read_lr_and_advance_step_count),
    Gpu(two_graphs_use_separate_tables),
    Gpu(rejected_step_leaves_capture_valid),
    Gpu(replays_equal_eager_steps) on cuda,
    Gpu(reading_captured_outputs_during_capture_is_rejected) on cuda,
    Gpu(drop_optimizer_during_capture_after_reduce_norm) on cuda,
    Gpu(safe_api_rejects_uncapturable_operations) on cuda,
}

const LEN: usize = 3000;

fn make_capturable_step(stream: &Stream) -> Step<'static> {
    Step { capturable: true, ..stream.step_options() }
}

fn replays_read_lr_and_advance_step_count(gpu: &Gpu) -> Result<()> {
    let (device, group) = (&gpu.device, make_base_group());
    let (mut stepper, stream) = (Stepper::new(device)?, Stream::new(gpu)?);
    let mut captured = RawTensor::new(device, LEN, group)?;
    let mut eager = RawTensor::new(device, 7, group)?;
    let mut lr = Buffer::<f32>::zeros(device, 1)?;

    let options = Step { lr_at: &[(0, lr.address())], ..make_capturable_step(&stream) };
    let graph = stream.capture(|| captured.step(&mut stepper, options))?;
    assert_eq!((captured.weight.to_vec()?, captured.read_step_count()?), (vec![1.0; LEN], 0));

    for (lr_value, expected) in [(0.1, 0.9), (0.01, 0.89), (0.001, 0.889)] {
        // Upload enough new tables to wrap around the ring of upload slots.
        for step_index in 0..5 {
            eager.group.lr = f64::from(step_index);
            eager.step(&mut stepper, make_capturable_step(&stream))?;
        }
        lr.write(&[lr_value])?;
        // SAFETY: the stepper, the tensor and `lr` are alive, and no step is queued.
        unsafe { stream.replay(&graph) };
        assert_all_near(&captured.weight.to_vec()?, expected);
    }
    assert_eq!((captured.read_step_count()?, eager.read_step_count()?), (3, 15));
    Ok(())
}

fn two_graphs_use_separate_tables(gpu: &Gpu) -> Result<()> {
    let (mut stepper, stream) = (Stepper::new(&gpu.device)?, Stream::new(gpu)?);
    let mut captured = Vec::new();
    for (lr, expected) in [(0.1, 0.9), (0.01, 0.99)] {
        let mut tensor = RawTensor::new(&gpu.device, LEN, make_base_group().lr(lr))?;
        let options = Step { max_grad_norm: Some(1e3), ..make_capturable_step(&stream) };
        let graph = stream.capture(|| tensor.step(&mut stepper, options))?;
        captured.push((graph, tensor, expected));
    }
    for (graph, tensor, expected) in &captured {
        // SAFETY: the stepper and the tensor are alive, and all replays are on one stream.
        unsafe { stream.replay(graph) };
        let norm = stepper.outcome()?.grad_norm.context("the outcome has no grad_norm")?;
        assert_all_near(&[norm as f32], 0.5 * (LEN as f32).sqrt());
        assert_all_near(&tensor.weight.to_vec()?, *expected);
    }
    Ok(())
}

fn rejected_step_leaves_capture_valid(gpu: &Gpu) -> Result<()> {
    let (mut stepper, stream) = (Stepper::new(&gpu.device)?, Stream::new(gpu)?);
    for (offload, capturable, expected) in [(false, false, "capturable"), (true, true, "offloaded")]
    {
        let mut tensor = RawTensor::new(&gpu.device, LEN, make_base_group().offload(offload))?;
        let options = Step { capturable, ..make_capturable_step(&stream) };
        let graph = stream.capture(|| {
            assert_capture_error(tensor.step(&mut stepper, options), expected);
            anyhow::Ok(())
        })?;

        // SAFETY: the graph should be empty. If it is not, all memory that it could use is alive.
        unsafe { stream.replay(&graph) };
        assert_eq!(tensor.read_step_count()?, 0);
        tensor.step(&mut stepper, options)?;
        assert_all_near(&tensor.weight.to_vec()?, 0.9);
    }
    Ok(())
}

#[track_caller]
fn assert_capture_error<T: std::fmt::Debug>(result: fused_adam::Result<T>, expected_text: &str) {
    assert_matches!(result, Err(Error::Capture(message)) if message.contains(expected_text));
}

/// Returns a stream without event tracking, so that cudarc adds no events to a capture.
fn make_untracked_stream() -> Result<Arc<CudaStream>> {
    let context = CudaContext::new(0)?;
    // SAFETY: the tests use one stream of this context.
    unsafe { context.disable_event_tracking() };
    Ok(context.new_stream()?)
}

fn capture_graph(
    stream: &Arc<CudaStream>,
    operation: impl FnOnce() -> Result<()>,
) -> Result<CudaGraph> {
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let result = operation();
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0));
    result.and(graph?.context("the capture returned no graph"))
}

/// The captured step is the optimizer's first, so it also allocates the state.
fn replays_equal_eager_steps(_: &Gpu) -> Result<()> {
    let scaler = LossScaler { init_scale: 4.0, growth_interval: 3, ..LossScaler::default() };
    let config = Config::adamw(0.01).max_grad_norm(1.0).loss_scale(scaler);
    let config = config.max_tensor_norm(0.1).ema(Some(0.9));
    let (stream, specs) = (make_untracked_stream()?, TensorSpec::mixed(Resident));
    let mut eager = Model::new(&Device::cpu(), config, &specs, 1)?;
    let mut captured = Model::new(&Device::from(stream.clone()), config, &specs, 1)?;
    let mut skip_flag = stream.clone_htod(&[0f32])?;
    let graph = capture_graph(&stream, || {
        let (adam, updates) = captured.make_updates(0);
        // SAFETY: the model and the flag outlive the replays, which are all on the model's stream.
        Ok(unsafe { adam.capture(Controls::new().skip_if(&skip_flag), updates) }?)
    })?;

    for step_index in 0..12 {
        let skip = [f32::from(step_index == 4)];
        stream.memcpy_htod(&skip, &mut skip_flag)?;
        graph.launch()?;
        let (adam, updates) = eager.make_updates(0);
        adam.step_with(Controls::new().skip_if(&skip), updates)?;
    }
    let read_summary = |adam: &Adam| -> Result<_> {
        Ok((adam.report().grad_norm()?, adam.report().skipped_steps()?, adam.loss_scale()?))
    };
    assert_eq!(read_summary(&captured.adam)?, read_summary(&eager.adam)?);
    assert_eq!(captured.adam.report().skipped_steps()?, 1);
    assert_eq!(captured.read_state()?, eager.read_state()?);
    Ok(())
}

/// No `Device` uses the stream, so the crate knows it only from the captured step.
fn reading_captured_outputs_during_capture_is_rejected(gpu: &Gpu) -> Result<()> {
    let stream = make_untracked_stream()?;
    let ScalarModel { mut adam, param, mut weight, grad } =
        ScalarModel::new(&gpu.device, Config::adam(0.1))?;
    let graph = capture_graph(&stream, || {
        // SAFETY: the optimizer and both buffers outlive the one replay.
        unsafe { adam.capture(Controls::new().stream(&stream), [param.with(&mut weight, &grad)]) }?;
        assert_capture_error(weight.to_vec(), "end the capture");
        assert_capture_error(adam.step_count(param), "end the capture");
        assert_capture_error(adam.report().skipped(), "end the capture");
        Ok(())
    })?;
    graph.launch()?;
    assert_all_near(&weight.to_vec()?, 0.9);
    Ok(())
}

/// Dropping a cudarc slice makes its stream wait for its events, which a capture prohibits.
fn drop_optimizer_during_capture_after_reduce_norm(_: &Gpu) -> Result<()> {
    let stream = CudaContext::new(0)?.new_stream()?;
    let specs = [TensorSpec::f32(9, Resident)];
    let mut model = Model::new(&Device::from(stream.clone()), make_clip_config(), &specs, 1)?;
    let controls = Controls::new().reduce_norm(|sums| match sums {
        Sums::Cuda(mut words) => Ok(stream.memset_zeros(&mut words)?),
        _ => Err("expected Sums::Cuda".into()),
    });
    let (adam, updates) = model.make_updates(0);
    assert_eq!(adam.step_with(controls, updates)?.grad_norm()?, Some(0.0));
    let graph = capture_graph(&stream, || {
        drop(model);
        Ok(())
    })?;
    Ok(graph.launch()?)
}

fn safe_api_rejects_uncapturable_operations(gpu: &Gpu) -> Result<()> {
    let stream = make_untracked_stream()?;
    let make_model = |placement| {
        let specs = [TensorSpec::f32(9, placement)];
        Model::new(&Device::from(stream.clone()), Config::default(), &specs, 1)
    };
    let (mut resident, mut offloaded) = (make_model(Resident)?, make_model(Offloaded)?);
    let before = [resident.read_state()?, offloaded.read_state()?];
    let capture_step = |model: &mut Model| {
        let (adam, updates) = model.make_updates(0);
        // SAFETY: each call is rejected, and in any case the models outlive the single replay.
        unsafe { adam.capture(Controls::new(), updates) }
    };

    // `gpu.device` has a different stream, and detects the capture through the shared context.
    let mut exposed = Buffer::<f32>::zeros(&gpu.device, 1)?;
    exposed.address();
    let mut other_adam =
        Adam::new(&Device::from(stream.context().new_stream()?), Config::default())?;
    assert_capture_error(capture_step(&mut resident), "has begun a capture");
    let graph = capture_graph(&stream, || {
        assert_capture_error(resident.step(0), "borrows");
        assert_capture_error(capture_step(&mut offloaded), "offloaded");
        assert_capture_error(resident.adam.device().synchronize(), "end the capture");
        assert_capture_error(exposed.to_vec(), "end the capture");
        assert_capture_error(other_adam.step_on(&stream, []), "borrows");
        Ok(())
    })?;
    graph.launch()?;
    assert_eq!([resident.read_state()?, offloaded.read_state()?], before);
    Ok(())
}
