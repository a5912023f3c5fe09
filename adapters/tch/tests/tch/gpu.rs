//! GPU-only behavior: streams, offload, and mixed host and device tensors.

use std::{ffi::c_void, ptr};

use fused_adam_tch::{
    Offload,
    fused_adam::{self, Adam},
};
use libloading::Library;
use tch::Cuda;

use crate::support::*;

crate::tests![
    steps_run_on_the_current_stream,
    offload_is_bitwise_identical,
    host_weights_require_offload_and_write_gpu_copy,
];

/// Runs `work` with a stream from libtorch's pool as the current stream.
fn run_on_side_stream(work: impl FnOnce() -> Result<()>) -> Result<()> {
    type FromPool = unsafe extern "C" fn(bool, i32, *mut *mut c_void) -> i32;
    type SetCurrent = unsafe extern "C" fn(*mut c_void, i32) -> i32;
    // SAFETY: the function types match libtorch's stable/c/shim.h, and null denotes the default stream.
    unsafe {
        let library = Library::new(libloading::library_filename("torch_cuda"))?;
        let from_pool = library.get::<FromPool>("torch_get_cuda_stream_from_pool")?;
        let set_current = library.get::<SetCurrent>("torch_set_current_cuda_stream")?;
        let mut stream = ptr::null_mut();
        assert_eq!((from_pool(false, 0, &mut stream), set_current(stream, 0)), (0, 0));
        let result = work();
        Cuda::synchronize(0);
        assert_eq!(set_current(ptr::null_mut(), 0), 0);
        result
    }
}

fn steps_run_on_the_current_stream(device: Device) -> Result<()> {
    let store = VarStore::new(device);
    let weight = store.root().ones("w", &[100_000]);
    let mut optimizer = AdamW::new(&store, make_config())?;
    Cuda::synchronize(0);
    run_on_side_stream(|| {
        // Iterations after the first do not allocate, so no implicit synchronization can hide a race.
        for expected in [0.9, 0.7, 0.5] {
            optimizer.backward_step(&make_linear_loss(&[&weight], 1.0))?;
            assert_close(&weight.max(), expected);
            optimizer.backward_accumulate(&make_linear_loss(&[&weight], 1.0), 1.0)?;
            optimizer.step_accumulated()?;
            assert_close(&weight.max(), expected - 0.1);
        }
        Ok(())
    })
}

fn offload_is_bitwise_identical(device: Device) -> Result<()> {
    let train = |offload: Offload| {
        let model = Model::new(device, Kind::BFloat16, 1);
        let config = make_config().max_grad_norm(1.0).offload(offload);
        let mut optimizer = AdamW::new(&model.store, config)?;
        (0..3).try_for_each(|batch| optimizer.backward_step(&model.loss(batch)).map(drop))?;
        anyhow::Ok(read_store(&model.store))
    };
    let resident = train(Offload::None)?;
    assert_eq!(train(Offload::Cpu)?, resident);
    assert_eq!(train(Offload::Mapped)?, resident);
    Ok(())
}

fn host_weights_require_offload_and_write_gpu_copy(device: Device) -> Result<()> {
    let (store, gpu) = (VarStore::new(Device::Cpu), fused_adam::Device::cuda(0)?);
    let (weight, copy) = (store.root().ones("w", &[2]), Tensor::ones(2, (Kind::Half, device)));
    let error = AdamW::new(&store, make_config())?.set_copy("w", &copy).unwrap_err();
    let expected =
        "variable `w`: the copy must be on the optimizer's device, Cpu, but is on Cuda(0)";
    assert_eq!(error.to_string(), expected);

    let mut resident = AdamW::with_adam(&store, Adam::new(&gpu, make_config())?)?;
    let error = resident.backward_step(&make_linear_loss(&[&weight], 1.0)).unwrap_err();
    assert_eq!(error.to_string(), "tensor `w`: the weight is on the host, not on CUDA device 0");

    let adam = Adam::new(&gpu, make_config().lr(0.25).offload(true))?;
    let mut offloaded = AdamW::with_adam(&store, adam)?;
    offloaded.set_copy("w", &copy)?;
    offloaded.step()?;
    assert_close(&weight, 0.75);
    assert_close(&copy, 0.75);
    Ok(())
}
