//! The memory-bandwidth roofline: an upper bound on the speed of a step.

use anyhow::Result;
use fused_adam::{Device, Offload};

use crate::bandwidth_loop::BandwidthLoop;
use crate::model::Model;

/// A baseline that only moves bytes.
pub struct Roofline {
    pub run: Box<dyn FnMut() -> Result<()>>,
    /// The bytes that `run` reads and writes.
    pub traffic_bytes: usize,
}

impl Roofline {
    /// The roofline of the memory that holds the optimizer state. Returns `None` for an AMD GPU,
    /// where the crate exposes no device-to-device copy, and for mapped state, which PCIe limits.
    pub fn new(device: &Device, Model { spec, lengths, .. }: &Model) -> Result<Option<Self>> {
        if !device.is_gpu() || spec.config.group.offload == Offload::Cpu {
            let mut bandwidth_loop = BandwidthLoop::new(spec, lengths)?;
            let traffic_bytes = bandwidth_loop.traffic_bytes();
            let run = Box::new(move || {
                bandwidth_loop.run();
                Ok(())
            });
            return Ok(Some(Self { run, traffic_bytes }));
        }
        let is_resident = spec.config.group.offload == Offload::None;
        let Some(stream) = device.cuda_stream().filter(|_| is_resident) else { return Ok(None) };
        // The step's traffic, capped at a size where caches and launch overhead are negligible.
        let mut random_bytes = vec![0; (spec.traffic_bytes(lengths) / 2).min(1 << 30)];
        fastrand::Rng::with_seed(0).fill(&mut random_bytes);
        let src = stream.clone_htod(&random_bytes)?;
        let mut dst = stream.alloc_zeros(src.len())?;
        stream.synchronize()?;
        let run = Box::new(move || Ok(src.stream().memcpy_dtod(&src, &mut dst)?));
        Ok(Some(Self { run, traffic_bytes: 2 * random_bytes.len() }))
    }
}
