//! The all-reduce of the sum of squares across ranks, between a step's norm and update passes.

use fused_adam::cudarc::driver::{DevicePtrMut, DeviceSlice};

use crate::prelude::*;

crate::tests! {
    Gpu(two_ranks_clip_by_global_norm),
    MockDriver(two_ranks_do_not_sync_with_host),
    Gpu(failed_reduction_leaves_state_unchanged),
}

fn make_rank(gpu: &Gpu, gradient: f32) -> Result<ScalarModel> {
    let mut rank = ScalarModel::new(&gpu.device, Config::adam(0.1).max_grad_norm(1.0))?;
    rank.grad.write(&[gradient])?;
    Ok(rank)
}

/// Steps on the device's default stream, and passes the address of the sum of squares to `reduce`.
fn step_rank(
    rank: &mut ScalarModel,
    reduce: impl FnOnce(Address) -> Result<()>,
) -> fused_adam::Result<()> {
    rank.step_with(Controls::new().reduce_norm(|sums| Ok(reduce(get_accumulator_address(sums))?)))
}

fn get_accumulator_address(sums: Sums<'_>) -> Address {
    match sums {
        Sums::Cuda(mut words) => {
            assert_eq!(words.len(), SUM_WORDS);
            let stream = words.stream().clone();
            words.device_ptr_mut(&stream).0 as Address
        }
        Sums::Hip(address) => address,
        _ => panic!("expected Sums::Cuda or Sums::Hip"),
    }
}

/// The global norm is 41. In the accumulator, 9^2 is in word 16 and 40^2 is in word 17, so two
/// device-to-device copies are equivalent to an all-reduce.
fn make_ranks(gpu: &Gpu) -> Result<[ScalarModel; 2]> {
    Ok([make_rank(gpu, 9.0)?, make_rank(gpu, 40.0)?])
}

fn step_both_ranks(gpu: &Gpu, [low, high]: &mut [ScalarModel; 2]) -> Result<()> {
    const LOW_BYTES: usize = 17 * size_of::<u64>();
    const HIGH_BYTES: usize = SUM_WORDS * size_of::<u64>() - LOW_BYTES;
    let all_reduce = |low: Address, high: Address| {
        // SAFETY: both addresses are accumulators of pending steps on the default stream.
        unsafe {
            gpu.backend.copy_async(high, low, LOW_BYTES, 0);
            gpu.backend.copy_async(low + LOW_BYTES, high + LOW_BYTES, HIGH_BYTES, 0);
        }
        Ok(())
    };
    Ok(step_rank(low, |low_sums| {
        Ok(step_rank(high, |high_sums| all_reduce(low_sums, high_sums))?)
    })?)
}

fn two_ranks_clip_by_global_norm(gpu: &Gpu) -> Result<()> {
    let mut ranks = make_ranks(gpu)?;
    step_both_ranks(gpu, &mut ranks)?;
    for (rank, gradient) in ranks.iter().zip([9.0, 40.0]) {
        assert_eq!(rank.adam.report().grad_norm()?, Some(41.0));
        assert_all_near(&rank.adam.exp_avg(rank.param)?, 0.1 * gradient / 41.0);
    }

    ranks[1].grad.write(&[f32::INFINITY])?;
    step_both_ranks(gpu, &mut ranks)?;
    for rank in &ranks {
        assert!(rank.adam.report().skipped()?, "an overflow on one rank must skip both steps");
        assert_eq!(rank.adam.step_count(rank.param)?, 1);
    }
    Ok(())
}

fn two_ranks_do_not_sync_with_host(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let mut ranks = make_ranks(gpu)?;
    step_both_ranks(gpu, &mut ranks)?;
    let counts = mock.count_calls(|| step_both_ranks(gpu, &mut ranks))?;
    assert_eq!((counts.syncs, counts.downloads, counts.launches), (0, 0, 6));
    assert_eq!(ranks[0].adam.report().grad_norm()?, Some(41.0));
    Ok(())
}

fn failed_reduction_leaves_state_unchanged(gpu: &Gpu) -> Result<()> {
    let mut rank = make_rank(gpu, 0.5)?;
    let error = step_rank(&mut rank, |_| anyhow::bail!("all-reduce failed")).unwrap_err();
    assert!(matches!(error, Error::Reduce(_)) && error.to_string().contains("all-reduce failed"));
    assert_eq!((rank.weight.to_vec()?, rank.adam.step_count(rank.param)?), (vec![1.0], 0));

    step_rank(&mut rank, |_| Ok(()))?;
    assert_all_near(&rank.weight.to_vec()?, 0.9);
    assert_all_near(&rank.adam.exp_avg(rank.param)?, 0.05);
    Ok(())
}
