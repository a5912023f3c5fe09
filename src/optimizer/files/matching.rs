//! Matches a file's tensors to an optimizer's, by name.

use crate::optimizer::{adam::Adam, checkpoint::Metadata, entry::Entry};

/// How a load treats a file that differs from the optimizer. By default the tensors must be the same,
/// and the file's options replace the optimizer's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[must_use]
pub struct LoadOptions {
    pub(super) partial: bool,
    pub(super) skip_other_shapes: bool,
    pub(super) keep_options: bool,
    pub(super) keep_weights: bool,
}

impl LoadOptions {
    /// The defaults.
    pub const fn new() -> Self {
        Self { partial: false, skip_other_shapes: false, keep_options: false, keep_weights: false }
    }

    /// Allows tensors that only the file has, or only the optimizer. [`Loaded`] lists them.
    pub fn partial(self) -> Self {
        Self { partial: true, ..self }
    }

    /// Skips a tensor that has a different shape in the file, such as a classifier head for another
    /// number of classes. [`Loaded`] lists it in both `fresh` and `unused`.
    pub fn skip_other_shapes(self) -> Self {
        Self { skip_other_shapes: true, ..self }
    }

    /// Keeps the optimizer's groups, maximum norms, loss scale, seed and set of frozen tensors.
    pub fn keep_options(self) -> Self {
        Self { keep_options: true, ..self }
    }

    /// For [`Adam::load_model`]: you have restored the weights yourself, so the file needs none.
    ///
    /// An f32 weight that was 16-bit in the run that saved still gains the bits of its remainder.
    pub fn keep_weights(self) -> Self {
        Self { keep_weights: true, ..self }
    }
}

/// The result of a load.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loaded {
    /// The strings that were saved with the file.
    pub metadata: Metadata,
    /// The optimizer's tensors that were not loaded from the file.
    pub fresh: Vec<String>,
    /// The file's tensors that were not loaded. Of tied weights, those are all but the first.
    pub unused: Vec<String>,
}

/// A tensor in a file: its name, its length and, if recorded, its shape.
pub(super) type FileTensor<'a> = (&'a str, usize, Option<&'a [usize]>);

pub(super) struct Matching {
    /// For each of the file's tensors, the index of the entry that it is loaded into.
    pub indices: Vec<Option<usize>>,
    /// Its `metadata` is still empty.
    pub loaded: Loaded,
}

impl Adam {
    /// Matches `file_tensors` to the entries whose index `is_selected` accepts, or describes the
    /// mismatch.
    pub(super) fn match_names<'a>(
        &self,
        file_tensors: impl Iterator<Item = FileTensor<'a>>,
        is_selected: impl Fn(usize) -> bool,
        options: LoadOptions,
    ) -> Result<Matching, String> {
        const HINT: &str = "`LoadOptions::partial` allows that";
        let (mut indices, mut loaded) = (Vec::new(), Loaded::default());
        // For each entry that the file names, whether it is loaded.
        let mut is_loaded: Vec<Option<bool>> = vec![None; self.entries.len()];
        for (name, len, shape) in file_tensors {
            let Some(&index) = self.index_by_name.get(name).filter(|&&index| is_selected(index))
            else {
                if !options.partial {
                    let cause = match self.index_by_name.contains_key(name) {
                        true => "whose weights were not passed to this call",
                        false => "which the optimizer lacks",
                    };
                    return Err(format!("the file has a tensor `{name}`, {cause}; {HINT}"));
                }
                loaded.unused.push(name.into());
                indices.push(None);
                continue;
            };
            let difference = describe_shape_mismatch(&self.entries[index], (name, len, shape));
            if let Some(difference) = &difference
                && !options.skip_other_shapes
            {
                return Err(difference.clone());
            }
            // Of tied weights, the first in the file is loaded.
            let was_matched = is_loaded[index] == Some(true);
            let is_match = difference.is_none() && !was_matched;
            loaded.unused.extend((!is_match).then(|| name.into()));
            indices.push(is_match.then_some(index));
            is_loaded[index] = Some(was_matched || is_match);
        }
        for (index, entry) in self.live_entries().filter(|&(index, _)| is_selected(index)) {
            match is_loaded[index] {
                Some(true) => {}
                None if !options.partial => {
                    return Err(format!("the file has no tensor `{}`; {HINT}", entry.name()));
                }
                _ => loaded.fresh.push(entry.name().into()),
            }
        }
        Ok(Matching { indices, loaded })
    }
}

/// Describes how the shapes differ, if they do. If either is unknown, only the lengths are compared.
fn describe_shape_mismatch(entry: &Entry, (name, len, shape): FileTensor<'_>) -> Option<String> {
    match shape.zip(entry.details.shape.as_deref()) {
        Some((actual, expected)) if actual != expected => Some(format!(
            "`{name}` has the shape {actual:?} in the file, but {expected:?} in the optimizer"
        )),
        _ if len != entry.len => Some(format!(
            "`{name}` has {len} elements in the file, but {} in the optimizer",
            entry.len
        )),
        _ => None,
    }
}
