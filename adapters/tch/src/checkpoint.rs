//! Checkpoints, pretrained weights and exports.

use std::path::Path;

use fused_adam::{LoadOptions, Loaded, Metadata};

use crate::error::Result;
use crate::optimizer::AdamW;
use crate::variables::{Borrowed, Variable};

/// Files contain the trainable variables, frozen or not, and the store's dense f32, f16 and bf16
/// buffers, such as running means. They omit other buffers, such as masks.
impl AdamW {
    /// Atomically saves the variables, the optimizer and `metadata` in one file: see
    /// [`Adam::save_model`](fused_adam::Adam::save_model).
    pub fn save_model(&mut self, path: impl AsRef<Path>, metadata: &Metadata) -> Result<()> {
        let borrowed = self.borrow_all()?;
        Ok(self.adam.save_model(path, borrowed.iter().map(Borrowed::weight), metadata)?)
    }

    /// Restores the variables and the optimizer that [`save_model`](Self::save_model) wrote: see
    /// [`Adam::load_model`](fused_adam::Adam::load_model).
    ///
    /// It also sets `requires_grad` of each trainable variable: false if it is frozen, and true
    /// otherwise.
    pub fn load_model(&mut self, path: impl AsRef<Path>, options: LoadOptions) -> Result<Loaded> {
        let mut borrowed = self.borrow_all()?;
        let weights = borrowed.iter_mut().map(Borrowed::weight_mut);
        let loaded = self.adam.load_model(path, weights, options)?;
        for variable in &mut self.variables {
            variable.last_requires_grad = !self.adam.is_frozen(variable.param)?;
            if variable.is_trainable {
                drop(variable.weight.f_set_requires_grad(variable.last_requires_grad)?);
            }
            variable.increment_version()?;
        }
        Ok(loaded)
    }

    /// Sets the variables by name from any safetensors file, such as a pretrained model's: see
    /// [`Adam::load_weights`](fused_adam::Adam::load_weights).
    pub fn load_weights(&mut self, path: impl AsRef<Path>, options: LoadOptions) -> Result<Loaded> {
        let mut borrowed = self.borrow_all()?;
        let weights = borrowed.iter_mut().map(Borrowed::weight_mut);
        let loaded = self.adam.load_weights(path, weights, options)?;
        self.variables.iter_mut().try_for_each(Variable::increment_version)?;
        Ok(loaded)
    }

    /// Writes the f32 master weights to a safetensors file, which `VarStore::load` can read.
    pub fn export_masters(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let borrowed = self.borrow_all()?;
        Ok(self.adam.export_masters(path, borrowed.iter().map(Borrowed::weight))?)
    }

    /// Like [`export_masters`](Self::export_masters), for the EMA of the weights: see
    /// [`Adam::export_ema`](fused_adam::Adam::export_ema).
    pub fn export_ema(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let borrowed = self.borrow_all()?;
        Ok(self.adam.export_ema(path, borrowed.iter().map(Borrowed::weight))?)
    }

    fn borrow_all(&mut self) -> Result<Vec<Borrowed>> {
        self.sync_with_store()?;
        self.variables.iter().map(|variable| variable.borrow_memory(&self.device)).collect()
    }
}
