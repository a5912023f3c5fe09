//! Reads and writes f32 master weights, and reads their EMA.

use candle_core::{DType, Device, Tensor};
use fused_adam::Param;

use crate::borrow;
use crate::elements::{Elements, ElementsMut, dispatch};
use crate::error::Result;
use crate::optimizer::AdamW;

impl AdamW {
    /// Returns the master weights of the variable `name`, as an f32 tensor on the CPU.
    pub fn master_weights(&self, name: &str) -> Result<Tensor> {
        self.read_tensor(name, |param, w| dispatch!(&w => self.adam.master_weights(param, w)))
    }

    /// Returns the EMA of the variable `name`, as an f32 CPU tensor: see [`fused_adam::Adam::ema`].
    pub fn ema(&self, name: &str) -> Result<Tensor> {
        self.read_tensor(name, |param, w| dispatch!(&w => self.adam.ema(param, w)))
    }

    /// Sets the variable `name` and its optional copy to `values`. The optimizer keeps the low bits that
    /// the variable's dtype cannot represent: see [`fused_adam::Adam::set_master_weights`].
    pub fn set_master_weights(&mut self, name: &str, values: &Tensor) -> Result<()> {
        let variable = self.variables.get(&self.adam, name)?;
        variable.check_shape("master weight", values).map_err(|e| e.with_name(name))?;
        let values = values.detach().to_device(&Device::Cpu)?.to_dtype(DType::F32)?;
        {
            let values = values.flatten_all()?.to_vec1()?;
            let mut guards = borrow::acquire_write_locks(&[&variable.weight]);
            let weight = &mut ElementsMut::new(&mut guards[0], variable.weight.layout())?;
            dispatch!(&mut weight => self.adam.set_master_weights(variable.param, weight, &values))?;
        }
        if let Some(copy) = &variable.copy {
            copy.set(&values.to_dtype(copy.dtype())?.to_device(copy.device())?)?;
        }
        Ok(())
    }

    fn read_tensor(
        &self,
        name: &str,
        read_values: impl FnOnce(Param, &Elements<'_>) -> fused_adam::Result<Vec<f32>>,
    ) -> Result<Tensor> {
        let variable = self.get_variable(name)?;
        let (storage, layout) = variable.weight.storage_and_layout();
        let values = read_values(variable.param, &Elements::new(&storage, layout)?)?;
        Ok(Tensor::from_vec(values, layout.shape(), &Device::Cpu)?)
    }
}
