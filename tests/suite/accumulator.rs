//! `multi_tensor::Accumulator`, which adds gradients to f32 accumulation buffers.

use crate::prelude::*;

crate::tests![accumulates_with_one_f32_rounding, rejected_call_leaves_buffers_unchanged];

/// The tensors share one buffer with one element between them, so most are unaligned and an
/// out-of-bounds store is detected.
fn accumulates_with_one_f32_rounding(backend: &Backend) {
    const LENGTHS: [usize; 9] = [4096, 1, 0, 3, 31, 33, 2047, 2049, 70_001];
    let total_len = LENGTHS.iter().map(|len| len + 1).sum();
    let device = &backend.device;
    let mut accumulator = Accumulator::new(device).unwrap();
    let mut rng = Rng(1);
    let mut expected = vec![f32::NAN; total_len];
    let mut accumulated = Buffer::from_slice(device, &expected).unwrap();

    for (first, dtype, factor) in [(true, Bf16, 1.0), (false, F16, 0.3), (false, F32, 1e-40f32)] {
        // These values are exact in every dtype.
        let mut grads: Vec<_> =
            (0..total_len).map(|_| rng.next_below(255) as f32 / 64.0 - 2.0).collect();
        grads[0] = -0.0;
        let mut grad_buffer = DynBuffer::new(device, dtype, &grads).unwrap();
        let grad_address = with_buffer!(&mut grad_buffer, buffer => buffer.address());
        let (mut addends, mut start) = (Vec::new(), 0);
        for len in LENGTHS {
            let address = grad_address + start * dtype.size();
            let grad = Array { address, dtype, on_host: false };
            addends.push(Addend { len, grad, sum: accumulated.address() + start * 4, first });
            for (sum, g) in expected.iter_mut().zip(&grads).skip(start).take(len) {
                *sum = if first { g * factor } else { g.mul_add(factor, *sum) };
            }
            start += len + 1;
        }
        let accumulation = Accumulation { addends: &addends, factor, ..Default::default() };
        // SAFETY: the arrays are disjoint ranges of two device buffers, which outlive `to_vec`.
        unsafe { accumulator.add(&accumulation) }.unwrap();
        let actual = accumulated.to_vec().unwrap();
        let first_mismatch = zip(actual, &expected).position(|(a, b)| a.to_bits() != b.to_bits());
        assert_eq!(first_mismatch, None, "{dtype}");
    }
}

fn rejected_call_leaves_buffers_unchanged(backend: &Backend) {
    let [mut sum, mut grad] = [1f32, 2.0].map(|x| backend.upload(&[x]));
    let grad = Array { address: grad.address(), ..Array::default() };
    let valid = Addend { len: 1, grad, sum: sum.address(), first: false };
    let mut accumulator = Accumulator::new(&backend.device).unwrap();
    for (addends, factor, expected) in
        [(&[valid, Addend { sum: 0, ..valid }][..], 1.0, "sum"), (&[valid], f32::NAN, "factor")]
    {
        let accumulation = Accumulation { addends, factor, ..Default::default() };
        // SAFETY: each address is either in a live buffer or null, which `add` rejects.
        assert_error_contains(unsafe { accumulator.add(&accumulation) }, expected);
    }
    assert_eq!(sum.to_vec().unwrap(), [1.0]);
}
