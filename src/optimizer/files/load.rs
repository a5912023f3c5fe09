//! Restores a checkpoint, converting it to the optimizer's formats and types.

use std::{collections::HashMap, path::Path};

use super::matching::{LoadOptions, Loaded, Matching};
use crate::error::{Problem, Result};
use crate::optimizer::{
    adam::Adam,
    checkpoint::{Checkpoint, Contents, Field, Metadata, Progress, mismatch_error},
    handles::WeightMut,
    settings::GroupSource,
    weights::IdleWeight,
};
use crate::state::{Layout, Slot, codec};
use crate::{dtype::DType, kernel_abi::Status};

/// The load target of one of the file's tensors.
struct Target<'a> {
    /// Its index in the file, and the index of its entry.
    tensor: usize,
    index: usize,
    /// Its weights, if the load writes them.
    weight: Option<IdleWeight<'a>>,
    /// Whether `weight` is loaded from the file. If not, it only absorbs the saved remainder.
    loads_weights: bool,
    /// Whether the entry's type equals the saved type.
    is_same_type: bool,
}

/// Arrays of one tensor, converted to the optimizer's formats.
type Converted = Vec<(Field, Vec<u8>)>;

impl Adam {
    /// Restores everything that [`save`](Self::save) wrote, on any device, and returns the metadata.
    ///
    /// First add tensors of the same names and shapes, in any order. They keep their types and
    /// their groups' `moments`, `master_weights` and `offload`, and the state is converted to
    /// match. Each group adopts the other options that its tensors were saved with, unless it is a
    /// new group that was split from a saved one. Clipping and loss scaling that the file lacks are
    /// unchanged. The entire file is validated before anything changes.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<Metadata> {
        Ok(self.load_with(path, LoadOptions::new())?.metadata)
    }

    /// As [`load`](Self::load), with `options`. A tensor that is not loaded from the file is left
    /// as after [`reset`](Self::reset).
    pub fn load_with(&mut self, path: impl AsRef<Path>, options: LoadOptions) -> Result<Loaded> {
        self.load_model(path, [], options.keep_weights())
    }

    /// Restores the weights and the optimizer that [`save_model`](Self::save_model) wrote.
    ///
    /// Pass the weights of every tensor that the file has weights for.
    ///
    /// Weights that are converted to another type keep the precision of their master weights. This
    /// synchronizes the GPU.
    pub fn load_model<'a>(
        &mut self,
        path: impl AsRef<Path>,
        weights: impl IntoIterator<Item = WeightMut<'a>>,
        options: LoadOptions,
    ) -> Result<Loaded> {
        let (path, weights) = (path.as_ref(), self.acquire_weights_mut(weights)?);
        let mut file = Checkpoint::open(path)?;
        let tensors = file.contents.tensors.iter();
        let file_tensors =
            tensors.map(|tensor| (&*tensor.name, tensor.len, tensor.shape.as_deref()));
        let Matching { indices, loaded } = self
            .match_names(file_tensors, |_| true, options)
            .map_err(|cause| mismatch_error(path, cause))?;
        let sources = (!options.keep_options).then(|| self.match_groups(&file.contents, &indices));
        let sources = sources.transpose().map_err(|cause| mismatch_error(path, cause))?;
        let mut targets = self.build_targets(&file, path, &indices, weights, options)?;
        self.stepper.wait()?;
        // A value may overflow its new format, which must be detected before anything changes.
        for target in targets.iter().flatten() {
            self.convert(&mut file, target)?;
        }
        let layout = |target: &Target<'_>| (target.index, self.loaded_layout(&file, target));
        self.store.allocate(targets.iter().flatten().map(layout).collect::<Vec<_>>())?;

        self.poison_on_error(|adam| {
            // SAFETY: all steps have completed.
            unsafe { adam.restore(&mut file, &mut targets) }?;
            adam.restore_progress(&file.contents.progress, options)
        })?;
        if let Some(sources) = sources {
            self.settings.inherit(&file.contents.settings, &sources);
            for Target { tensor, index, .. } in targets.into_iter().flatten() {
                if let Some(frozen) = file.contents.tensors[tensor].frozen {
                    self.set_frozen(index, frozen);
                }
            }
        }
        self.stepper.resume();
        Ok(Loaded { metadata: file.contents.metadata, ..loaded })
    }

    /// For each of the optimizer's groups, finds the saved group that holds its tensors.
    fn match_groups(
        &self,
        saved: &Contents,
        indices: &[Option<usize>],
    ) -> Result<Vec<GroupSource>, String> {
        let mut sources = vec![GroupSource::NoTensors; self.settings.groups.len()];
        self.live_entries().for_each(|(_, entry)| sources[entry.group] = GroupSource::NewTensors);
        let mut first_names = vec![None; sources.len()];
        for (tensor, index) in saved.tensors.iter().zip(indices) {
            let Some(group) = index.map(|index| self.entries[index].group) else { continue };
            let first = first_names[group].get_or_insert(&tensor.name);
            if matches!(sources[group], GroupSource::Group(other) if other != tensor.group) {
                return Err(format!(
                    "`{first}` and `{}` are in two groups in the file, but share one in the \
                     optimizer; `LoadOptions::keep_options` allows that",
                    tensor.name
                ));
            }
            sources[group] = GroupSource::Group(tensor.group);
        }
        Ok(sources)
    }

    /// Builds a target for each of the file's tensors that matches an entry.
    fn build_targets<'a>(
        &self,
        file: &Checkpoint,
        path: &Path,
        indices: &[Option<usize>],
        weights: Vec<(usize, IdleWeight<'a>)>,
        options: LoadOptions,
    ) -> Result<Vec<Option<Target<'a>>>> {
        let mut weights: HashMap<_, _> = weights.into_iter().collect();
        let mut build = |tensor: usize, index: usize| {
            let (saved, dtype) = (&file.contents.tensors[tensor], self.entries[index].dtype);
            let loads_weights = !options.keep_weights && file.contains((tensor, Field::Weights));
            if !options.keep_weights && !loads_weights && saved.frozen != Some(true) {
                let cause = format!(
                    "the file has no weights of `{}`; save them with `save_model`, or load the \
                     optimizer alone with `load`",
                    saved.name
                );
                return Err(mismatch_error(path, cause));
            }
            let absorbs_remainder =
                dtype == DType::F32 && file.contains((tensor, Slot::Remainder.into()));
            let weight = weights.remove(&index).filter(|_| loads_weights || absorbs_remainder);
            if loads_weights && weight.is_none() {
                let problem = Problem::WeightsLeftOut("the file has values for them");
                return Err(self.tensor_error(index, index, problem));
            }
            Ok(Target { tensor, index, weight, loads_weights, is_same_type: saved.dtype == dtype })
        };
        let indices = indices.iter().enumerate();
        indices.map(|(tensor, index)| index.map(|index| build(tensor, index)).transpose()).collect()
    }

    /// The layout that a tensor needs to hold its saved state.
    fn loaded_layout(&self, file: &Checkpoint, target: &Target<'_>) -> Layout {
        let entry = &self.entries[target.index];
        let saved = &file.layouts[target.tensor];
        let layout = saved.converted(&self.settings.groups[entry.group], entry.dtype);
        match target.loads_weights && !target.is_same_type {
            true => layout.union(&self.remainder_layout(target.index)),
            false => layout,
        }
    }

    /// Whether the saved bytes of `field` can be copied without conversion.
    fn is_verbatim(&self, file: &Checkpoint, target: &Target<'_>, field: Field) -> bool {
        let entry = &self.entries[target.index];
        let moments = self.settings.groups[entry.group].moments;
        match field {
            Field::Weights => target.loads_weights && target.is_same_type,
            Field::State(Slot::Remainder) if !target.is_same_type => false,
            Field::State(slot) => {
                file.layouts[target.tensor].format(slot) == Some(slot.format(moments, entry.dtype))
            }
        }
    }

    /// Reads and converts the arrays of a tensor that the file holds in another format or type.
    fn convert(&self, file: &mut Checkpoint, target: &Target<'_>) -> Result<Converted> {
        let (entry, tensor) = (&self.entries[target.index], target.tensor);
        let mut converted = Vec::new();
        for (slot, format) in file.layouts[tensor].slots() {
            if slot != Slot::Remainder && !self.is_verbatim(file, target, slot.into()) {
                let stored = file.read((tensor, slot.into()))?.unwrap_or_default();
                let values = format.decode(&stored, entry.len)?;
                let encoded = slot.encode(self.settings.groups[entry.group].moments, &values);
                let encoded = encoded.map_err(|error| file.conversion_error(tensor, error))?;
                converted.push((slot.into(), encoded));
            }
        }
        if let Some(borrowed) = &target.weight
            && !target.is_same_type
        {
            let saved_type = file.contents.tensors[tensor].dtype;
            let high = match target.loads_weights {
                true => file.read((tensor, Field::Weights))?.unwrap_or_default(),
                false => {
                    let masters = self.read_masters(target.index, &borrowed.weight)?;
                    let parts = codec::split(saved_type, &masters);
                    parts.map_err(|error| file.conversion_error(tensor, error))?.0
                }
            };
            let remainder = file.read((tensor, Slot::Remainder.into()))?;
            let masters = codec::join(saved_type, &high, remainder.as_deref())?;
            let (high, low) = codec::split(entry.dtype, &masters)
                .map_err(|error| file.conversion_error(tensor, error))?;
            converted.extend([(Field::Weights, high), (Slot::Remainder.into(), low)]);
        }
        Ok(converted)
    }

    /// Writes every array. One that the file lacks is zeroed, which is its value in the saved run.
    /// State keeps its addresses, which a graph may hold.
    ///
    /// # Safety
    ///
    /// All steps must have completed.
    unsafe fn restore(
        &mut self,
        file: &mut Checkpoint,
        targets: &mut [Option<Target<'_>>],
    ) -> Result<()> {
        let mut by_index = vec![None; self.entries.len()];
        targets.iter().flatten().for_each(|target| by_index[target.index] = Some(target));
        for (index, target) in by_index.into_iter().enumerate() {
            for (slot, _) in self.store.layout(index).slots() {
                // Unless the file has the tensor in the same type, the existing remainder still
                // matches its weights.
                let is_kept =
                    slot == Slot::Remainder && !target.is_some_and(|target| target.is_same_type);
                let is_saved = |target: &Target<'_>| file.contains((target.tensor, slot.into()));
                if !is_kept && !target.is_some_and(is_saved) {
                    // SAFETY: the caller guarantees that no step is running.
                    unsafe { self.store.zero(index, slot) }?;
                }
            }
        }

        let write = |adam: &mut Self, to: &mut Target<'_>, field, offset, bytes: &[u8]| match field
        {
            // SAFETY: the caller guarantees that no step is running.
            Field::State(slot) => unsafe { adam.write_field(to.index, slot, offset, bytes) },
            Field::Weights => to.weight.as_mut().expect("checked earlier").write(offset, bytes),
        };
        for target in targets.iter_mut().flatten() {
            for (field, bytes) in self.convert(file, target)? {
                write(self, target, field, 0, &bytes)?;
            }
        }
        // This comes last, since it verifies that the file has not changed during the load.
        file.stream(|file, (tensor, field), offset, bytes| match &mut targets[tensor] {
            Some(target) if self.is_verbatim(file, target, field) => {
                write(self, target, field, offset, bytes)
            }
            _ => Ok(()),
        })
    }

    fn restore_progress(&mut self, progress: &Progress, options: LoadOptions) -> Result<()> {
        let Progress { steps, skipped_steps, mut loss_scale, mut growth_tracker } = *progress;
        if options.keep_options {
            Status { loss_scale, growth_tracker, .. } = self.stepper.read_status()?;
        }
        let status = Status { skipped_steps, loss_scale, growth_tracker, ..Status::default() };
        self.stepper.write_status(status)?;
        self.steps = match steps {
            Some(steps) => steps,
            None => {
                let mut max_count = 0;
                for (index, _) in self.live_entries() {
                    max_count = self.read_count(index, Slot::Step)?.max(max_count);
                }
                max_count.saturating_add(skipped_steps)
            }
        };
        (self.norm_buffers.last_used, self.last_step) = Default::default();
        self.grad_sums.clear();
        Ok(())
    }
}
