//! The pass that applies the Adam update to weights and state.

use std::{array, hint, marker::PhantomData, ops::Range, ptr, slice, sync::Mutex};

use super::executor::{Cpu, Scheduling};
use super::pointers::{get_values, locate_block, to_ptr};
use super::simd::{Isa, Kernel};
use crate::dtype::{DType, Moments};
use crate::kernel_abi::{Coefficients, TensorDescriptor};
use crate::math::moments::{MomentBlock, MomentFormat, with_format};
use crate::math::update::{BlockResult, Operands};
use crate::math::weights::{WeightCopy, Weights};
use crate::math::{BLOCK, simd::SimdBackend};
use crate::{plan::element_ranges, state::Slot};

/// The depth of the software pipeline: the number of blocks that are computed but not yet stored.
const DEPTH: usize = 4;
type Pipeline = [BlockResult; DEPTH];

/// The software prefetch distance. The hardware prefetcher stops at page boundaries.
const PREFETCH_BLOCKS: usize = 16;

/// The number of elements whose update was rejected, and the indices of their tensors.
#[derive(Default)]
pub struct Rejected {
    pub element_count: u64,
    pub tensors: Vec<u32>,
}

impl Cpu {
    /// Updates the elements of `descriptors` that lie in `tiles`, and adds to `rejected`.
    ///
    /// # Safety
    ///
    /// In each array, those elements must be valid host memory that nothing else accesses during the
    /// call. Only gradients may overlap.
    pub unsafe fn update(
        &self,
        descriptors: &[TensorDescriptor],
        coefficients: &[Coefficients],
        tiles: Range<u64>,
        rejected: &mut Rejected,
    ) {
        let rejected = Mutex::new(rejected);
        // Reverse order: the norm pass read the last tiles last, so their gradients are still cached.
        let scheduling = Scheduling { min_elements_per_thread: 1 << 16, is_reversed: true };
        self.parallel_for(descriptors, tiles, scheduling, |tasks| {
            let pipeline = &mut Pipeline::default();
            while let Some(tiles) = tasks.pop() {
                for (index, elements) in element_ranges(descriptors, tiles) {
                    let (tensor, c) = (&descriptors[index], &coefficients[index]);
                    let rejected_count = match c.skip {
                        // SAFETY: the preconditions are the same, and tasks are disjoint and tile-aligned.
                        0 => with_format!(Moments::ALL[tensor.moments as usize], F => unsafe {
                            update_range::<F>(self.isa, pipeline, tensor, c, elements)
                        }),
                        _ => elements.end - elements.start,
                    };
                    if rejected_count != 0 {
                        let mut rejected = rejected.lock().expect("the lock is never poisoned");
                        rejected.element_count += rejected_count;
                        rejected.tensors.push(tensor.index);
                    }
                }
            }
        });
    }
}

/// A tensor's element types and optional arrays, which the loads and stores branch on.
#[derive(Clone, Copy, PartialEq)]
struct TensorTypes {
    weight: DType,
    grad: DType,
    copy: Option<DType>,
    /// Bit `slot` is set if the tensor has that state field.
    field_mask: u32,
}

impl TensorTypes {
    /// Each of these has a specialized loop without those branches.
    const FAST_PATHS: [Self; 8] = [
        Self::minimal(DType::F32),
        Self::minimal(DType::Bf16).with(Slot::Remainder),
        Self::minimal(DType::Bf16),
        Self::minimal(DType::F32).with(Slot::Ema).with(Slot::EmaStep),
        Self::minimal(DType::Bf16).with(Slot::Remainder).with(Slot::Ema).with(Slot::EmaStep),
        Self { grad: DType::F32, ..Self::minimal(DType::Bf16).with(Slot::Remainder) },
        Self::minimal(DType::F16).with(Slot::Remainder),
        Self::minimal(DType::F32).with(Slot::MaxExpAvgSq),
    ];

    #[inline(always)]
    fn from_descriptor(tensor: &TensorDescriptor) -> Self {
        let to_bit = |slot: Slot| u32::from(tensor.state[slot as usize] != 0) << slot as u32;
        Self {
            weight: DType::from_code(tensor.weight_type),
            grad: DType::from_code(tensor.grad_type),
            copy: (tensor.copy != 0).then_some(DType::from_code(tensor.copy_type)),
            field_mask: Slot::ALL.into_iter().map(to_bit).sum(),
        }
    }

    /// Weights and gradients of `dtype`, with no optional arrays.
    const fn minimal(dtype: DType) -> Self {
        let stateless = Self { weight: dtype, grad: dtype, copy: None, field_mask: 0 };
        stateless.with(Slot::Step).with(Slot::ExpAvg).with(Slot::ExpAvgSq)
    }

    const fn with(self, slot: Slot) -> Self {
        Self { field_mask: self.field_mask | 1 << slot as u32, ..self }
    }

    #[inline(always)]
    fn has(self, slot: Slot) -> bool {
        self.field_mask >> slot as u32 & 1 == 1
    }

    /// The element stride of each array in bytes, or 0 for an absent array.
    #[inline(always)]
    fn strides<F: MomentFormat>(self) -> [usize; ARRAYS] {
        let mut strides = [0; ARRAYS];
        for slot in Slot::ALL {
            let stride = slot.format(F::MOMENTS, self.weight).stride();
            strides[slot as usize] = usize::from(self.has(slot)) * stride;
        }
        strides[WEIGHT] = self.weight.size();
        strides[COPY] = self.copy.map_or(0, DType::size);
        strides[GRAD] = self.grad.size();
        strides
    }
}

// The indices of a tensor's arrays: its state fields, followed by these. Only `GRAD` is read-only.
const WEIGHT: usize = Slot::COUNT;
const COPY: usize = WEIGHT + 1;
const GRAD: usize = COPY + 1;
const ARRAYS: usize = GRAD + 1;

/// The index of a block's first element, and its address in each of a tensor's arrays.
#[derive(Clone, Copy)]
struct Cursor {
    index: u64,
    addresses: [u64; ARRAYS],
    /// For each state field, the address of the block's scale. It is unused unless quantized.
    scales: [u64; Slot::COUNT],
}

impl Cursor {
    #[inline(always)]
    fn new<F: MomentFormat>(tensor: &TensorDescriptor, types: TensorTypes, index: u64) -> Self {
        let mut addresses = [0; ARRAYS];
        addresses[..Slot::COUNT].copy_from_slice(&tensor.state);
        addresses[WEIGHT..].copy_from_slice(&[tensor.weight, tensor.copy, tensor.grad]);
        for (address, stride) in addresses.iter_mut().zip(types.strides::<F>()) {
            // For an array in offload's staging buffer, the address of element 0 may have wrapped.
            *address = address.wrapping_add(index * stride as u64);
        }
        let scale_offset = tensor.len.next_multiple_of(BLOCK as u64) + index / BLOCK as u64 * 2;
        Self { index, addresses, scales: tensor.state.map(|field| field + scale_offset) }
    }

    #[inline(always)]
    fn prefetch<F: MomentFormat>(&self, simd: impl SimdBackend, types: TensorTypes, block: usize) {
        let mut strides = types.strides::<F>();
        strides[COPY] = 0;
        // This loop must be unrolled, which an iterator adapter such as `filter` can prevent.
        for array in 0..ARRAYS {
            let start = self.addresses[array].wrapping_add((block * BLOCK * strides[array]) as u64);
            if strides[array] > 0 {
                simd.prefetch(start);
            }
            if strides[array] * BLOCK > 64 {
                simd.prefetch(start.wrapping_add(64));
            }
        }
    }

    /// Borrows the operands that are `block` blocks after this cursor.
    ///
    /// # Safety
    ///
    /// That block of each array in `types` must be valid, and nothing else may access it during `'a`.
    #[inline(always)]
    unsafe fn get_operands<'a, F: MomentFormat>(
        &self,
        types: TensorTypes,
        block: usize,
        [m_scratch, v_scratch, max_scratch]: &'a mut [[u16; BLOCK]; 3],
    ) -> Operands<'a, F> {
        let Self { index, addresses, scales } = self;
        // SAFETY: the caller guarantees that the blocks are valid, which also covers the closures. An
        // unquantized format gets an empty slice of scales, whose address is even and not null.
        unsafe {
            let get_u16s = |array: usize| borrow_block(addresses[array], block);
            let remainder = types.has(Slot::Remainder).then(|| get_u16s(Slot::Remainder as usize));
            let get_moment = |slot: Slot, scratch| {
                let scale = to_ptr::<u16>(scales[slot as usize]).wrapping_add(block);
                let scales = slice::from_raw_parts_mut(scale, F::SCALES);
                let codes = &mut *locate_block(addresses[slot as usize], block);
                MomentBlock { codes, scales, is_signed: slot == Slot::ExpAvg, scratch }
            };
            let (amsgrad, has_ema) = (types.has(Slot::MaxExpAvgSq), types.has(Slot::Ema));
            Operands {
                first: index + (block * BLOCK) as u64,
                grad: get_values(addresses[GRAD], types.grad, block),
                weights: match types.weight {
                    DType::F32 => Weights::F32(&mut *locate_block(addresses[WEIGHT], block)),
                    DType::F16 => Weights::F16(get_u16s(WEIGHT), remainder),
                    DType::Bf16 => Weights::Bf16(get_u16s(WEIGHT), remainder),
                },
                exp_avg: get_moment(Slot::ExpAvg, m_scratch),
                exp_avg_sq: get_moment(Slot::ExpAvgSq, v_scratch),
                max_exp_avg_sq: amsgrad.then(|| get_moment(Slot::MaxExpAvgSq, max_scratch)),
                ema: has_ema.then(|| borrow_block(addresses[Slot::Ema as usize], block)),
                copy: types.copy.map(|dtype| match dtype {
                    DType::F16 => WeightCopy::F16(get_u16s(COPY)),
                    _ => WeightCopy::Bf16(get_u16s(COPY)),
                }),
            }
        }
    }
}

/// Borrows block `index` of `array`. `Option<&mut _>` represents `None` as null, so without the
/// assertion the loop would test each block's address.
///
/// # Safety
///
/// The block must be valid, and nothing else may access it during `'a`.
#[inline(always)]
unsafe fn borrow_block<'a, T>(array: u64, index: usize) -> &'a mut [T; BLOCK] {
    let block = locate_block(array, index);
    // SAFETY: the caller guarantees that the block is valid, so its address is not null.
    unsafe {
        hint::assert_unchecked(!block.is_null());
        &mut *block
    }
}

/// Updates `elements` of `tensor`, and returns the number of rejected elements.
///
/// # Safety
///
/// As for [`Cpu::update`], and `elements` must be block-aligned.
#[inline(always)]
unsafe fn update_range<F: MomentFormat>(
    isa: Isa,
    pipeline: &mut Pipeline,
    tensor: &TensorDescriptor,
    c: &Coefficients,
    elements: Range<u64>,
) -> u64 {
    let len = (elements.end - elements.start) as usize;
    let cursor = Cursor::new::<F>(tensor, TensorTypes::from_descriptor(tensor), elements.start);
    let item = WorkItem { tensor, cursor, c, block_count: len / BLOCK, tail_mask: u32::MAX };
    let mut rejected_count = item.dispatch::<F>(isa, pipeline);
    if !len.is_multiple_of(BLOCK) {
        // SAFETY: the preconditions are the same, and a partial block is the tensor's last.
        rejected_count += unsafe { update_tail::<F>(isa, pipeline, tensor, c, len % BLOCK) };
    }
    rejected_count
}

/// Updates the last `len` elements of `tensor` with the same kernel, in copies padded to a block.
///
/// # Safety
///
/// As for [`Cpu::update`], and those elements must be block-aligned.
#[inline(never)]
unsafe fn update_tail<F: MomentFormat>(
    isa: Isa,
    pipeline: &mut Pipeline,
    tensor: &TensorDescriptor,
    c: &Coefficients,
    len: usize,
) -> u64 {
    let types = TensorTypes::from_descriptor(tensor);
    let mut cursor = Cursor::new::<F>(tensor, types, tensor.len - len as u64);
    let mut padded = [[0u32; BLOCK]; ARRAYS];
    let padded = (&raw mut padded).expose_provenance();
    let mut strides = types.strides::<F>();
    for slot in
        Slot::ALL.into_iter().filter(|slot| slot.format(F::MOMENTS, types.weight).has_blocks())
    {
        // A quantized field is already padded, so it is updated in place.
        strides[slot as usize] = 0;
    }
    let copies: [_; ARRAYS] = array::from_fn(|array| {
        let original = cursor.addresses[array];
        let copy = (padded + array * size_of::<[u32; BLOCK]>()) as u64;
        if strides[array] != 0 {
            cursor.addresses[array] = copy;
        }
        (to_ptr::<u8>(original), to_ptr::<u8>(copy), len * strides[array])
    });
    for (original, copy, bytes) in copies {
        // SAFETY: `original` holds the last `len` elements, and `copy` can hold a block of any type.
        unsafe { ptr::copy_nonoverlapping(original, copy, bytes) };
    }
    let item = WorkItem { tensor, cursor, c, block_count: 1, tail_mask: (1 << len) - 1 };
    let rejected_count = item.dispatch::<F>(isa, pipeline);
    for &(original, copy, bytes) in &copies[..GRAD] {
        // SAFETY: as above, and every array except the gradient is writable.
        unsafe { ptr::copy_nonoverlapping(copy, original, bytes) };
    }
    rejected_count
}

/// Invariant: each array of `tensor` has `block_count` valid blocks at `cursor`, which nothing else
/// accesses.
struct WorkItem<'a> {
    tensor: &'a TensorDescriptor,
    cursor: Cursor,
    c: &'a Coefficients,
    block_count: usize,
    /// Bit i is set if element i of a block is not padding.
    tail_mask: u32,
}

impl WorkItem<'_> {
    /// Runs the kernel for the tensor's types, and returns the number of rejected elements.
    #[inline(always)]
    fn dispatch<F: MomentFormat>(&self, isa: Isa, pipeline: &mut Pipeline) -> u64 {
        let types = TensorTypes::from_descriptor(self.tensor);
        let is_match = |path: &TensorTypes| *path == types && self.c.grad_prescale == 1.0;
        match TensorTypes::FAST_PATHS.iter().position(is_match) {
            Some(0) => isa.run(UpdateKernel::<F, 0>(self, pipeline, PhantomData)),
            Some(1) => isa.run(UpdateKernel::<F, 1>(self, pipeline, PhantomData)),
            Some(2) => isa.run(UpdateKernel::<F, 2>(self, pipeline, PhantomData)),
            Some(3) => isa.run(UpdateKernel::<F, 3>(self, pipeline, PhantomData)),
            Some(4) => isa.run(UpdateKernel::<F, 4>(self, pipeline, PhantomData)),
            Some(5) => isa.run(UpdateKernel::<F, 5>(self, pipeline, PhantomData)),
            Some(6) => isa.run(UpdateKernel::<F, 6>(self, pipeline, PhantomData)),
            Some(7) => isa.run(UpdateKernel::<F, 7>(self, pipeline, PhantomData)),
            _ => isa.run(UpdateKernel::<F, SLOW_PATH>(self, pipeline, PhantomData)),
        }
    }
}

const SLOW_PATH: usize = usize::MAX;

/// The update loop for the moment format `F`. Unless `PATH` is [`SLOW_PATH`], it is specialized for
/// `TensorTypes::FAST_PATHS[PATH]` and a `grad_prescale` of 1.
struct UpdateKernel<'a, F, const PATH: usize>(&'a WorkItem<'a>, &'a mut Pipeline, PhantomData<F>);

impl<F: MomentFormat, const PATH: usize> Kernel for UpdateKernel<'_, F, PATH> {
    type Output = u64;

    #[inline(always)]
    fn run<S: SimdBackend>(self, simd: S) -> u64 {
        // Specializing the scalar backend gains little, and would lengthen every build.
        if const { S::WIDTH == 1 && PATH != SLOW_PATH } {
            return Isa::Scalar.run(UpdateKernel::<F, SLOW_PATH>(self.0, self.1, PhantomData));
        }
        let WorkItem { tensor, cursor, c, block_count, tail_mask } = *self.0;
        let grad_prescale = if PATH == SLOW_PATH { c.grad_prescale } else { 1.0 };
        let c = Coefficients { grad_prescale, ..*c };
        let fast_path = TensorTypes::FAST_PATHS.get(PATH).copied();
        let types = fast_path.unwrap_or(TensorTypes::from_descriptor(tensor));
        let (pipeline, mut scratch, mut rejected_count) = (self.1, [[0; BLOCK]; 3], 0);
        for block in 0..block_count + DEPTH - 1 {
            if block < block_count {
                cursor.prefetch::<F>(simd, types, block + PREFETCH_BLOCKS);
                // SAFETY: `block` is below `block_count`, so the invariant of `WorkItem` covers it.
                let operands = unsafe { cursor.get_operands::<F>(types, block, &mut scratch) };
                operands.compute(simd, &c, &mut pipeline[block % DEPTH]);
            }
            if let Some(block) = block.checked_sub(DEPTH - 1) {
                // SAFETY: as above.
                let operands = unsafe { cursor.get_operands::<F>(types, block, &mut scratch) };
                let rejected_mask = operands.store(simd, &c, &pipeline[block % DEPTH]) & tail_mask;
                rejected_count += u64::from(rejected_mask.count_ones());
            }
        }
        rejected_count
    }
}
