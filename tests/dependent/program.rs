//! A downstream crate that, like candle, configures cudarc to link libcuda instead of loading it.

use fused_adam::{Adam, Buffer, Config, Device, Result};

const _: () = assert!(cfg!(panic = "abort"));

fn main() -> Result<()> {
    let device = Device::auto();
    let mut adam = Adam::new(&device, Config::adam(0.1))?;
    let param = adam.add::<f32>("w", 1)?;
    let mut weight = Buffer::from_slice(&device, &[1.0f32])?;
    adam.step([param.with(&mut weight, &Buffer::from_slice(&device, &[0.5f32])?)])?;
    assert!((weight.to_vec()?[0] - 0.9).abs() < 1e-6);

    // Compiles only if both crates resolve to the same cudarc version.
    let _: Option<&std::sync::Arc<cudarc::driver::CudaStream>> = device.cuda_stream();
    println!("{device} {}", device.fallback_reason().unwrap_or_default());
    Ok(())
}
