//! Offload for a device that the crate accesses only through a user's `Transfers` implementation.

use std::ptr;

use fused_adam::{
    Device, Error, Group, Result,
    multi_tensor::{
        Address, Array, Step, Stepper, Tensor,
        transfers::{BUFFERS, Direction, Piece, Transfers, Waiter},
    },
};

/// Flipped in device addresses, so that dereferencing one on the host crashes.
const DEVICE_BIT: Address = 1 << (Address::BITS - 2);
const LEN: usize = 19 * 2048 + 7;

/// Copies synchronously. The tests of the GPU implementation verify that each wait is necessary.
#[derive(Default)]
struct MockTransfers {
    buffers: [Vec<f32>; BUFFERS],
    uploads_fail: bool,
}

// SAFETY: a buffer lives until `pin` replaces it, and every copy completes before `copy` returns.
unsafe impl Transfers for MockTransfers {
    fn pin(&mut self, buffer: usize, bytes: usize) -> Result<Address> {
        assert!(bytes.is_power_of_two());
        self.buffers[buffer] = vec![f32::NAN; bytes / 4];
        Ok(self.buffers[buffer].as_mut_ptr().expose_provenance())
    }

    fn copy(&mut self, direction: Direction, regions: &[Piece], _event: usize) -> Result<()> {
        for &Piece { device, host, bytes } in regions {
            let [device, host] =
                [device ^ DEVICE_BIT, host].map(ptr::with_exposed_provenance_mut::<u8>);
            let (to, from) = match direction {
                Direction::Download => (host, device),
                Direction::Upload if self.uploads_fail => {
                    return Err(Error::Transfer("injected failure".into()));
                }
                Direction::Upload => (device, host),
            };
            // SAFETY: each region is in bounds of both its array and a pinned buffer.
            unsafe { to.copy_from(from, bytes) };
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    fn wait(&mut self, _waiter: Waiter, _event: usize) -> Result<()> {
        Ok(())
    }

    fn drain(&mut self) {}
}

/// The weight, the gradient and both moments, then the gradient norm.
type StepOutput = ([Vec<f32>; 4], Option<f64>);

/// Runs a clipped step, with the weight and gradient addresses XORed with `address_mask`.
fn run_step(stepper: &mut Stepper, address_mask: Address, group: Group) -> Result<StepOutput> {
    let ramp = |slope: f32| (0..LEN).map(|index| slope * index as f32).collect::<Vec<_>>();
    let (mut arrays, mut step_count) = ([1e-4, -1e-3, 0.0, 0.0].map(ramp), 0u64);
    let [weight, grad, exp_avg, exp_avg_sq] =
        arrays.each_mut().map(|array| array.as_mut_ptr().expose_provenance());
    let mask = |address| Array { address: address ^ address_mask, ..Array::default() };
    let [weight, grad] = [weight, grad].map(mask);
    let step = (&raw mut step_count).expose_provenance();
    let tensors =
        &[Tensor { len: LEN, weight, grad, exp_avg, exp_avg_sq, step, ..Tensor::default() }];
    let step = Step { tensors, groups: &[group], max_grad_norm: Some(1.0), ..Step::default() };
    // SAFETY: after unmasking, each address points to a local of the required type and length.
    unsafe { stepper.begin(&step) }?.apply()?;
    Ok((arrays, stepper.outcome()?.grad_norm))
}

#[test]
fn step_is_bitwise_identical_to_cpu() -> Result<()> {
    let (host, group) = (Device::cpu(), Group::default().offload(true));
    let mut stepper = Stepper::with_transfers(&host, MockTransfers::default())?;
    let actual = run_step(&mut stepper, DEVICE_BIT, group)?;
    assert_eq!(actual, run_step(&mut Stepper::new(&host)?, 0, group)?);
    assert!(actual.1 > Some(1.0));
    Ok(())
}

#[test]
fn resident_group_is_rejected_and_failed_copy_poisons_stepper() -> Result<()> {
    let transfers = MockTransfers { uploads_fail: true, ..MockTransfers::default() };
    let mut stepper = Stepper::with_transfers(&Device::cpu(), transfers)?;
    let error = run_step(&mut stepper, DEVICE_BIT, Group::default()).unwrap_err();
    assert!(error.to_string().contains("`Offload::Cpu`"), "{error}");

    let group = Group::default().offload(true);
    assert!(matches!(run_step(&mut stepper, DEVICE_BIT, group), Err(Error::Interrupted(_))));
    assert!(matches!(run_step(&mut stepper, DEVICE_BIT, group), Err(Error::Broken)));
    Ok(())
}
