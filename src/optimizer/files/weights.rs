//! Loads and exports safetensors files that hold only weights, as models are published.

use std::{collections::HashMap, path::Path};

use super::matching::{LoadOptions, Loaded, Matching};
use crate::optimizer::{
    adam::Adam,
    checkpoint::{WeightsFile, mismatch_error, write_weights},
    handles::{Weight, WeightMut},
    weights::IdleArray,
};
use crate::{error::Result, state::codec};

/// Files that hold only weights. Each of these methods synchronizes the GPU.
impl Adam {
    /// Loads `weights` by name from any safetensors file, such as a pretrained model's. The moments
    /// are unchanged.
    ///
    /// The file's types may differ: 16-bit weights keep the low-order bits of f32 values in their
    /// remainders. Of `options`, only `partial` and `skip_other_shapes` apply. Even with `partial`,
    /// it is an error if no name in the file matches one of `weights`.
    pub fn load_weights<'a>(
        &mut self,
        path: impl AsRef<Path>,
        weights: impl IntoIterator<Item = WeightMut<'a>>,
        options: LoadOptions,
    ) -> Result<Loaded> {
        let mut weights: HashMap<_, _> = self.acquire_weights_mut(weights)?.into_iter().collect();
        let (path, mut file) = (path.as_ref(), WeightsFile::open(path.as_ref())?);
        let is_passed = |index| weights.contains_key(&index);
        let matched = self
            .check_any_name_matches(&file, is_passed)
            .and_then(|()| self.match_names(file.tensors(), is_passed, options));
        let Matching { indices, loaded } = matched.map_err(|cause| mismatch_error(path, cause))?;
        let pairs = (0..).zip(&indices).filter_map(|(source, index)| Some((source, (*index)?)));
        let read_split = |adam: &Self, file: &mut WeightsFile, (source, index): (usize, usize)| {
            let split = codec::split(adam.entries[index].dtype, &file.read_values(source)?);
            split.map_err(|error| file.conversion_error(source, error))
        };

        // A value may overflow its new type, which must be detected before anything changes.
        let mut layouts = Vec::new();
        for (source, index) in pairs.clone() {
            if file.dtype(source)? != self.entries[index].dtype {
                read_split(self, &mut file, (source, index))?;
                layouts.push((index, self.remainder_layout(index)));
            }
        }
        self.store.allocate(layouts)?;
        self.poison_on_error(|adam| {
            pairs.into_iter().try_for_each(|(source, index)| {
                let parts = read_split(adam, &mut file, (source, index))?;
                let weight = weights.get_mut(&index).expect("only passed weights are matched");
                adam.write_masters(index, weight, &parts)
            })
        })?;
        Ok(Loaded { metadata: file.metadata(), ..loaded })
    }

    /// Writes the f32 master weights to a safetensors file, under their names and with their shapes.
    /// The file replaces any old one atomically.
    pub fn export_masters<'a>(
        &self,
        path: impl AsRef<Path>,
        weights: impl IntoIterator<Item = Weight<'a>>,
    ) -> Result<()> {
        self.export(path.as_ref(), &self.acquire_weights(weights)?, Self::read_masters)
    }

    /// As [`export_masters`](Self::export_masters), with the EMAs. A tensor without an EMA exports
    /// its master weights, and it is an error if no tensor has one.
    pub fn export_ema<'a>(
        &self,
        path: impl AsRef<Path>,
        weights: impl IntoIterator<Item = Weight<'a>>,
    ) -> Result<()> {
        let weights = self.acquire_weights(weights)?;
        self.check_has_ema(weights.iter().map(|&(index, _)| index))?;
        self.export(path.as_ref(), &weights, Self::read_ema)
    }

    /// Rejects a file that names none of the passed weights, since a partial load would do nothing.
    fn check_any_name_matches(
        &self,
        file: &WeightsFile,
        is_passed: impl Fn(usize) -> bool,
    ) -> Result<(), String> {
        let names = || file.tensors().map(|(name, ..)| name);
        if names().any(|name| self.index_by_name.get(name).is_some_and(|&index| is_passed(index))) {
            return Ok(());
        }
        let passed = self.live_entries().filter(|&(index, _)| is_passed(index));
        match (names().min(), passed.map(|(_, entry)| entry.name()).min()) {
            (_, None) => Ok(()),
            (None, _) => Err("the file has no tensors".into()),
            (Some(file_name), Some(optimizer_name)) => Err(format!(
                "no tensor name matches a weight to load; the file has names such as \
                 `{file_name}`, and the optimizer has names such as `{optimizer_name}`"
            )),
        }
    }

    fn export(
        &self,
        path: &Path,
        weights: &[(usize, IdleArray<'_>)],
        read_values: fn(&Self, usize, &IdleArray<'_>) -> Result<Vec<f32>>,
    ) -> Result<()> {
        self.stepper.check_whole()?;
        let named = weights.iter().flat_map(|(index, weight)| {
            let read = move || read_values(self, *index, weight);
            self.entries[*index].infos().map(move |info| (info.name, info.shape, read))
        });
        write_weights(path, named.collect()).map_err(|error| error.with_path(path))
    }
}
