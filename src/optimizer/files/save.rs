//! Saves an optimizer, with or without its weights.

use std::{collections::HashMap, path::Path};

use crate::error::{Problem, Result};
use crate::kernel_abi::Status;
use crate::optimizer::{
    adam::Adam,
    checkpoint::{self, Contents, Field, Metadata, Progress, TensorRecord},
    handles::Weight,
    weights::IdleArray,
};

impl Adam {
    /// Writes the state, groups, step counts, seed, clipping and loss scale to one safetensors file.
    /// [`save_model`](Self::save_model) also writes the weights.
    ///
    /// The file replaces any old one atomically, keeps its permissions, and is on disk when this
    /// returns. A symbolic link is followed. On a GPU this first waits for this optimizer's steps.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, &Metadata::new())
    }

    /// As [`save`](Self::save), with `metadata` that [`load`](Self::load) returns.
    pub fn save_with(&self, path: impl AsRef<Path>, metadata: &Metadata) -> Result<()> {
        self.write_checkpoint(path.as_ref(), &HashMap::new(), metadata)
    }

    /// As [`save_with`](Self::save_with), with the weights in the same file, so that weights and
    /// state always belong to the same step. [`load_model`](Self::load_model) restores both.
    ///
    /// Only frozen tensors may be omitted from `weights`. If an omitted tensor trained before it
    /// was frozen, the file lacks that training. This synchronizes the GPU.
    pub fn save_model<'a>(
        &self,
        path: impl AsRef<Path>,
        weights: impl IntoIterator<Item = Weight<'a>>,
        metadata: &Metadata,
    ) -> Result<()> {
        let weights: HashMap<_, _> = self.acquire_weights(weights)?.into_iter().collect();
        let mut trainable = self.live_entries().filter(|(_, entry)| entry.is_trainable());
        if let Some((index, _)) = trainable.find(|(index, _)| !weights.contains_key(index)) {
            let problem = Problem::WeightsLeftOut("it is not frozen");
            return Err(self.tensor_error(index, index, problem));
        }
        self.write_checkpoint(path.as_ref(), &weights, metadata)
    }

    fn write_checkpoint(
        &self,
        path: &Path,
        weights: &HashMap<usize, IdleArray<'_>>,
        metadata: &Metadata,
    ) -> Result<()> {
        self.stepper.check_whole()?;
        let Status { skipped_steps, loss_scale, growth_tracker, .. } =
            self.stepper.read_status()?;
        let (mut indices, mut tensors, mut arrays) = (Vec::new(), Vec::new(), Vec::new());
        for (tensor, (index, entry)) in self.live_entries().enumerate() {
            let state = self.store.layout(index).slots().map(|(slot, _)| Field::State(slot));
            let fields = state.chain(weights.contains_key(&index).then_some(Field::Weights));
            arrays.extend(fields.map(|field| (tensor, field)));
            indices.push(index);
            tensors.push(TensorRecord {
                name: entry.name().into(),
                dtype: entry.dtype,
                len: entry.len,
                shape: entry.details.shape.clone(),
                group: entry.group,
                frozen: Some(!entry.is_trainable()),
            });
        }
        let progress =
            Progress { steps: Some(self.steps), skipped_steps, loss_scale, growth_tracker };
        let (settings, metadata) = (self.settings.clone(), metadata.clone());
        let contents = Contents { settings, tensors, progress, metadata };
        let read = |(tensor, field): (usize, _), offset, chunk: &mut [u8]| match field {
            // SAFETY: reading the status has waited for every step.
            Field::State(slot) => unsafe { self.store.read(indices[tensor], slot, offset, chunk) },
            Field::Weights => weights[&indices[tensor]].read(offset, chunk),
        };
        checkpoint::save(path, &contents, arrays, read).map_err(|error| error.with_path(path))
    }
}
