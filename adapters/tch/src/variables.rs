//! A store's variables, their validation, and their memory as [`Raw`] buffers.

use fused_adam::{DType, Param, Raw, Update, Weight, WeightMut};
use tch::{Kind, Tensor};

use crate::error::{Problem, Result};
use crate::libtorch::Device;

#[derive(Debug)]
pub struct Variable {
    pub name: String,
    pub param: Param,
    pub weight: Tensor,
    pub copy: Option<Tensor>,
    /// False for a buffer, such as a running mean, which is only saved and loaded.
    pub is_trainable: bool,
    /// The value of [`requires_grad`](Self::requires_grad) at the last synchronization with the store.
    pub last_requires_grad: bool,
}

/// The memory of a variable's weight and copy.
pub struct Borrowed {
    param: Param,
    pub weight: Raw,
    copy: Option<Raw>,
}

/// The memory of a gradient, with the tensor that keeps it alive.
pub struct Gradient {
    pub raw: Raw,
    _tensor: Tensor,
}

impl Variable {
    pub fn requires_grad(&self) -> bool {
        self.is_trainable && self.weight.requires_grad()
    }

    /// Returns the current addresses, which any later call into tch may invalidate.
    pub fn borrow_memory(&self, device: &Device) -> Result<Borrowed> {
        let borrow = |operand, tensor| self.borrow_raw(device, operand, tensor);
        let copy = self.copy.as_ref().map(|copy| borrow("copy", copy)).transpose()?;
        Ok(Borrowed { param: self.param, weight: borrow("weight", &self.weight)?, copy })
    }

    /// Returns the gradient of the weight or of the copy. Copies it only if it is strided or negated.
    pub fn borrow_grad(&self, device: &Device) -> Result<Option<Gradient>> {
        let get_grad = |tensor: &Tensor| Some(tensor.grad()).filter(Tensor::defined);
        let mut tensor = match (get_grad(&self.weight), self.copy.as_ref().and_then(get_grad)) {
            (None, None) => return Ok(None),
            (Some(grad), None) | (None, Some(grad)) => grad,
            (Some(_), Some(_)) => return Err(Problem::TwoGradients.with_name(&self.name)),
        };
        if is_dense(&tensor) && !is_materialized(&tensor) {
            tensor = tensor.f_resolve_neg()?.f_contiguous()?;
        }
        let raw = self.borrow_raw(device, "gradient", &tensor)?;
        Ok(Some(Gradient { raw, _tensor: tensor }))
    }

    /// Increments autograd's version counters, so that a backward pass that saved the old values fails.
    pub fn increment_version(&mut self) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        for tensor in [&mut self.weight].into_iter().chain(&mut self.copy) {
            // tch increments the version only through an in-place operator, and this one is a no-op.
            drop(tensor.f_transpose_(0, 0)?);
        }
        Ok(())
    }

    pub fn check_shape(&self, operand: &'static str, tensor: &Tensor) -> Result<()> {
        let (expected, actual) = (self.weight.size(), tensor.size());
        if expected == actual {
            return Ok(());
        }
        Err(Problem::Shape { operand, expected, found: actual }.with_name(&self.name))
    }

    fn borrow_raw(&self, device: &Device, operand: &'static str, tensor: &Tensor) -> Result<Raw> {
        let dtype = device.check_tensor(operand, tensor).map_err(|e| e.with_name(&self.name))?;
        let location = if tensor.device() == device.tch { &device.adam } else { &device.host };
        let address = tensor.data_ptr().expose_provenance();
        // SAFETY: a dense, contiguous tensor has `numel` elements at `address`. Each caller keeps the
        // tensor alive until it returns, and enqueues work only on libtorch's current stream or after
        // synchronizing the GPU, so it accesses the memory as a libtorch operator would.
        Ok(unsafe { Raw::untyped(location, address, dtype, tensor.numel()) })
    }
}

impl Borrowed {
    pub fn bind_update<'a>(&'a mut self, grad: &'a Gradient) -> Update<'a> {
        let update = self.param.with(&mut self.weight, &grad.raw);
        match &mut self.copy {
            Some(copy) => update.copy_to(copy),
            None => update,
        }
    }

    pub fn weight(&self) -> Weight<'_> {
        self.param.weight(&self.weight)
    }

    pub fn weight_mut(&mut self) -> WeightMut<'_> {
        let weight = self.param.weight_mut(&mut self.weight);
        match &mut self.copy {
            Some(copy) => weight.copy_to(copy),
            None => weight,
        }
    }
}

impl Device {
    /// Validates the device, layout and dtype of `tensor`, and returns the dtype. Whether a CPU tensor is
    /// valid depends on the group's offload option, so the step checks that.
    pub fn check_tensor(&self, operand: &'static str, tensor: &Tensor) -> Result<DType, Problem> {
        let (expected, actual) = (self.tch, tensor.device());
        if actual != expected && actual != tch::Device::Cpu {
            return Err(Problem::Device { operand, expected, found: actual });
        }
        if !is_dense(tensor) || !is_materialized(tensor) {
            return Err(Problem::Layout { operand });
        }
        match tensor.kind() {
            Kind::Float => Ok(DType::F32),
            Kind::Half => Ok(DType::F16),
            Kind::BFloat16 => Ok(DType::Bf16),
            actual => Err(Problem::Kind { operand, found: actual }),
        }
    }
}

fn is_dense(tensor: &Tensor) -> bool {
    !tensor.is_sparse() && !tensor.is_mkldnn()
}

/// Whether the memory holds the logical values in order. libtorch can negate a view lazily, by a flag.
fn is_materialized(tensor: &Tensor) -> bool {
    tensor.is_contiguous() && !tensor.is_neg()
}

/// Equal for handles of the same `TensorImpl`, such as tied weights, which also share their gradient.
pub fn get_tensor_id(tensor: &Tensor) -> usize {
    // SAFETY: `as_ptr` points to an `at::Tensor`, whose only field is the pointer to its `TensorImpl`.
    unsafe { *tensor.as_ptr().cast() }
}
