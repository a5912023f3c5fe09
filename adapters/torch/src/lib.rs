//! The native module of the `fused_adam` package: everything that runs once per tensor and step.
//!
//! Python fills a `TensorList`, calls `begin`, reduces the gradient norm, stores new state, and calls
//! `PendingStep.apply`. The module reads tensors through DLPack's C exchange API, so it neither links
//! nor imports torch. `python/fused_adam/_native.pyi` declares it for type checkers.

// Each group of modules imports only from the groups below it.
mod accumulation;
mod step;

mod stepper;
mod tensor_list;

mod descriptor;

mod mapped;
mod sharding;
mod state_spec;

mod device;
mod options;
mod reader;

mod foreign;
mod libtorch;

mod error;
mod inspector;
mod prefetch;
mod thread_pool;
mod view;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        accumulation::AccumulationBatch,
        descriptor::AddResult,
        device::{DeviceGroup, PyDevice, get_gpu_backends},
        error::{DriverOutOfMemory, describe_param},
        foreign::ForeignTensor,
        libtorch::load_libtorch,
        mapped::MappedMemory,
        options::{parse_moments, validate_group, validate_initial_group},
        state_spec::{StateRequirements, StateSpec, StorageKind, list_state_specs},
        step::{PendingStep, begin, get_unscale_factor},
        stepper::PyStepper,
        tensor_list::{ScanCache, TensorList},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const SUM_WORDS: usize = fused_adam::multi_tensor::SUM_WORDS;
}
