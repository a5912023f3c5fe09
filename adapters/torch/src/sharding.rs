//! Identifies the shardings of `DTensor`s, and finds their local tensors.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use rustc_hash::FxHashMap;

use crate::prefetch::Prefetcher;

/// Pairs of placement tuples that compared equal, keyed by their addresses. One comparison takes as long
/// as the rest of a `DTensor`'s scan. Tuples are immutable, and the references keep the addresses unique.
#[derive(Default)]
pub struct PlacementCache(FxHashMap<[usize; 2], [Py<PyAny>; 2]>);

impl PlacementCache {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    fn are_equal(&mut self, placements: [&Bound<'_, PyAny>; 2]) -> PyResult<bool> {
        let key = placements.map(|tuple| tuple.as_ptr().addr());
        if self.0.contains_key(&key) {
            return Ok(true);
        }
        let is_equal = placements[0].eq(placements[1])?;
        if is_equal && placements.iter().all(|tuple| tuple.is_exact_instance_of::<PyTuple>()) {
            self.0.insert(key, placements.map(|tuple| tuple.clone().unbind()));
        }
        Ok(is_equal)
    }
}

struct Sharding {
    mesh: Py<PyAny>,
    placements: Py<PyAny>,
    /// The last `DTensorSpec` that matched. A parameter and its state often share that object.
    last_spec: Py<PyAny>,
}

/// The distinct pairs of a mesh and placements in one batch, in order of first appearance.
pub struct ShardingTable {
    /// `None` if the program has not imported `DTensor`.
    dtensor_class: Option<Py<PyType>>,
    shardings: Vec<Sharding>,
    pub placement_cache: PlacementCache,
}

impl ShardingTable {
    pub fn new(dtensor_class: Option<Py<PyType>>) -> Self {
        Self { dtensor_class, shardings: Vec::new(), placement_cache: PlacementCache::default() }
    }

    /// The mesh and placements of each sharding.
    pub fn to_vec(&self, py: Python<'_>) -> Vec<(Py<PyAny>, Py<PyAny>)> {
        let to_pair = |entry: &Sharding| (entry.mesh.clone_ref(py), entry.placements.clone_ref(py));
        self.shardings.iter().map(to_pair).collect()
    }

    /// The index of `param`'s sharding, or `None` if `param` is not a `DTensor`.
    pub fn find_or_insert(
        &mut self,
        param: &Bound<'_, PyAny>,
        prefetcher: &mut Prefetcher,
    ) -> PyResult<Option<usize>> {
        let py = param.py();
        match &self.dtensor_class {
            Some(class) if param.is_instance(class.bind(py))? => {}
            _ => return Ok(None),
        }
        let spec = param.getattr(intern!(py, "_spec"))?;
        for index in 0..self.shardings.len() {
            if self.matches_spec(index, &spec, prefetcher)? {
                return Ok(Some(index));
            }
        }
        self.shardings.push(Sharding {
            mesh: spec.getattr(intern!(py, "mesh"))?.unbind(),
            placements: spec.getattr(intern!(py, "placements"))?.unbind(),
            last_spec: spec.unbind(),
        });
        Ok(Some(self.shardings.len() - 1))
    }

    /// The local tensor of `tensor`, if that is a `DTensor` with the sharding at `index`.
    pub fn get_local_tensor<'py>(
        &mut self,
        index: usize,
        tensor: &Bound<'py, PyAny>,
        prefetcher: &mut Prefetcher,
    ) -> Option<Bound<'py, PyAny>> {
        prefetcher.record::<1>(tensor.as_ptr().addr());
        let spec = tensor.getattr_opt(intern!(tensor.py(), "_spec")).ok()??;
        self.matches_spec(index, &spec, prefetcher).ok()?.then_some(())?;
        tensor.getattr(intern!(tensor.py(), "_local_tensor")).ok()
    }

    /// Compares identities first, since equal shardings mostly share their objects and `==` is slow.
    fn matches_spec(
        &mut self,
        index: usize,
        spec: &Bound<'_, PyAny>,
        prefetcher: &mut Prefetcher,
    ) -> PyResult<bool> {
        let (py, sharding) = (spec.py(), &mut self.shardings[index]);
        if sharding.last_spec.is(spec) {
            return Ok(true);
        }
        let mesh = spec.getattr(intern!(py, "mesh"))?;
        let placements = spec.getattr(intern!(py, "placements"))?;
        prefetcher.record_instance(spec);
        let matches = (mesh.is(&sharding.mesh) || mesh.eq(&sharding.mesh)?)
            && self.placement_cache.are_equal([&placements, sharding.placements.bind(py)])?;
        if matches {
            std::mem::replace(&mut sharding.last_spec, spec.clone().unbind()).drop_ref(py);
        }
        Ok(matches)
    }
}
