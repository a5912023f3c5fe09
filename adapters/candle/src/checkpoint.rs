//! Checkpoints, pretrained weights and exports.

use std::path::Path;

use fused_adam::{LoadOptions, Loaded, Metadata};

use crate::borrow;
use crate::error::{Error, Problem, Result};
use crate::optimizer::AdamW;

/// Files identify variables by name, so these methods require [`builder`](Self::builder).
impl AdamW {
    /// Atomically saves the variables, the optimizer and `metadata` in one file: see
    /// [`Adam::save_model`](fused_adam::Adam::save_model).
    pub fn save_model(&self, path: impl AsRef<Path>, metadata: &Metadata) -> Result<()> {
        self.check_model()?;
        if let Some(name) = &self.variables.skipped_integer {
            return Err(Problem::Integers.with_name(name));
        }
        borrow::with_weights(&self.variables, |weights| {
            self.adam.save_model(path, weights, metadata)
        })
    }

    /// Restores the variables and the optimizer that [`save_model`](Self::save_model) wrote: see
    /// [`Adam::load_model`](fused_adam::Adam::load_model).
    pub fn load_model(&mut self, path: impl AsRef<Path>, options: LoadOptions) -> Result<Loaded> {
        self.variables.check_all_registered()?;
        self.load_checkpoint(path.as_ref(), options)
    }

    /// Sets the variables by name from any safetensors file, such as a pretrained model's: see
    /// [`Adam::load_weights`](fused_adam::Adam::load_weights).
    pub fn load_weights(&mut self, path: impl AsRef<Path>, options: LoadOptions) -> Result<Loaded> {
        self.check_model()?;
        borrow::with_weights_mut(self.variables.iter(), |weights| {
            self.adam.load_weights(path, weights, options)
        })
    }

    /// Writes the f32 master weights to a safetensors file, which `VarBuilder` can read.
    pub fn export_masters(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_model()?;
        borrow::with_weights(&self.variables, |weights| self.adam.export_masters(path, weights))
    }

    /// Like [`export_masters`](Self::export_masters), for the EMA of the weights: see
    /// [`Adam::export_ema`](fused_adam::Adam::export_ema).
    pub fn export_ema(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_model()?;
        borrow::with_weights(&self.variables, |weights| self.adam.export_ema(path, weights))
    }

    /// Atomically saves the optimizer without the variables: see [`Adam::save`](fused_adam::Adam::save).
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, &Metadata::new())
    }

    /// Like [`save`](Self::save), with user-defined `metadata`, such as the position in the data set.
    pub fn save_with(&self, path: impl AsRef<Path>, metadata: &Metadata) -> Result<()> {
        self.check_has_names()?;
        Ok(self.adam.save_with(path, metadata)?)
    }

    /// Restores the optimizer and returns the file's metadata. Restore the variables first: see
    /// [`Adam::load`](fused_adam::Adam::load).
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<Metadata> {
        Ok(self.load_with(path, LoadOptions::new())?.metadata)
    }

    /// Like [`load`](Self::load), with `options`.
    pub fn load_with(&mut self, path: impl AsRef<Path>, options: LoadOptions) -> Result<Loaded> {
        self.load_checkpoint(path.as_ref(), options.keep_weights())
    }

    fn load_checkpoint(&mut self, path: &Path, options: LoadOptions) -> Result<Loaded> {
        self.check_has_names()?;
        let variables = self.variables.iter();
        borrow::with_weights_mut(variables, |weights| self.adam.load_model(path, weights, options))
    }

    fn check_model(&self) -> Result<()> {
        self.check_has_names()?;
        self.variables.check_all_registered()
    }

    fn check_has_names(&self) -> Result<()> {
        self.has_names.ok_or(Error::Unnamed)
    }
}
