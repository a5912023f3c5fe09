//! The memory that a step reads and writes.

use std::thread;

use candle_core::WithDType;
use fused_adam::{Adam, Element, bf16, f16};

use crate::support::*;

crate::tests![
    updates_the_variable_in_place,
    accepts_empty_variables_and_empty_list,
    reads_each_new_gradient,
    reads_gradients_at_an_offset,
    accepts_gradients_that_share_storage,
    skips_variable_without_gradient,
    updates_tied_weights_once,
    skips_integer_variables,
    every_dtype_pair_matches_core_crate_bitwise,
    steps_100_000_variables_on_a_small_stack,
];

fn updates_the_variable_in_place(device: &Device) -> Result<()> {
    let var = make_ones(5, device)?;
    let view = var.narrow(0, 1, 3)?;
    let params = ParamsAdamW { lr: 0.1, weight_decay: 0.0, ..ParamsAdamW::default() };
    let mut optimizer = AdamW::new(vec![var.clone()], params)?;
    let grads = fill_grads(0.5, [&var])?;
    optimizer.step(&grads)?;
    assert_state(&optimizer, "#0", ONE_STEP_STATE);
    assert_close(&read_values(&view)?, &[0.9; 3]);
    assert_eq!(read_values(grads.get(&var).unwrap())?, [0.5; 5]);
    Ok(())
}

fn accepts_empty_variables_and_empty_list(device: &Device) -> Result<()> {
    for lengths in [&[1, 1, 0, 1, 0][..], &[0], &[]] {
        let vars = lengths.iter().map(|&len| make_ones(len, device)).collect::<Result<Vec<_>>>()?;
        let names = (0..).map(|index: u32| index.to_string());
        let mut optimizer = make_builder().build_named(names.zip(vars.clone()))?;
        optimizer.step(&fill_grads(0.5, &vars)?)?;
        assert!(optimizer.report().missing().is_empty());
        for (var, &len) in vars.iter().zip(lengths) {
            assert_close(&read_values(var)?, &vec![0.9; len]);
        }
    }
    Ok(())
}

fn reads_each_new_gradient(device: &Device) -> Result<()> {
    let (var, mut optimizer) = make_fixture(make_config(), 3, device)?;
    let (first, second) = (fill_grads(0.5, [&var])?, fill_grads(-0.5, [&var])?);
    optimizer.step(&first)?;
    optimizer.step(&second)?;
    assert_state(&optimizer, "w", [0.9 + 0.1 * 0.005 / 0.19 / 0.5, -0.005, 0.00049975]);
    Ok(())
}

fn reads_gradients_at_an_offset(device: &Device) -> Result<()> {
    for (offset, len) in (0..8).zip([1, 7, 31, 32, 33, 129, 1025, 5000]) {
        let mut padded = vec![f32::NAN; offset + len + 8];
        padded[offset..][..len].fill(0.5);
        let grad = make_tensor(&padded, DType::F32, device)?.narrow(0, offset, len)?;
        let (var, mut optimizer) = make_fixture(make_config(), len, device)?;
        optimizer.step(&make_grads([(&var, grad)]))?;
        assert_state(&optimizer, "w", ONE_STEP_STATE);
    }
    Ok(())
}

fn accepts_gradients_that_share_storage(device: &Device) -> Result<()> {
    let [a, b, c] = make_vars([2, 2, 2], device);
    let bucket = make_tensor(&[0.5, 0.5, -0.5, -0.5], DType::F32, device)?;
    let (front, back) = (bucket.narrow(0, 0, 2)?, bucket.narrow(0, 2, 2)?);
    let mut optimizer = build_adamw(make_config(), &[("a", &a), ("b", &b), ("c", &c)])?;
    optimizer.step(&make_grads([(&a, front.clone()), (&b, front), (&c, back)]))?;
    assert_state(&optimizer, "a", ONE_STEP_STATE);
    assert_state(&optimizer, "b", ONE_STEP_STATE);
    assert_state(&optimizer, "c", [1.1, -0.05, 0.00025]);
    Ok(())
}

fn skips_variable_without_gradient(device: &Device) -> Result<()> {
    let [a, b, unregistered] = make_vars([2, 2, 2], device);
    let mut optimizer = build_adamw(make_config().weight_decay(0.1), &[("b", &b), ("a", &a)])?;
    optimizer.step(&GradStore::default())?;
    assert_eq!(optimizer.report().missing(), ["a", "b"]);
    for _ in 0..2 {
        optimizer.step(&fill_grads(0.5, [&a, &unregistered])?)?;
        assert_eq!(optimizer.report().missing(), ["b"]);
        assert_state(&optimizer, "b", INITIAL_STATE);
    }
    optimizer.step(&fill_grads(0.5, [&a, &b])?)?;
    assert!(optimizer.report().missing().is_empty());
    assert_state(&optimizer, "b", [0.89, 0.05, 0.00025]);
    assert_eq!(read_values(&unregistered)?, [1.0; 2]);
    Ok(())
}

fn updates_tied_weights_once(device: &Device) -> Result<()> {
    let (var, map) = (make_ones(4, device)?, VarMap::new());
    map.data().lock().unwrap().extend(clone_vars(&[("head", &var), ("embedding", &var)]));
    let mut optimizer = AdamW::builder(make_config().max_grad_norm(2.0)).build(&map)?;
    optimizer.step(&fill_grads(0.5, [&var])?)?;
    assert_state(&optimizer, "embedding", ONE_STEP_STATE);
    assert_eq!(optimizer.report().grad_norm()?, Some(1.0));
    assert_close(&read_values(&optimizer.master_weights("head")?)?, &[0.9; 4]);
    Ok(())
}

fn skips_integer_variables(device: &Device) -> Result<()> {
    let (counter, var) = (Var::new(&[7u32], device)?, make_ones(1, device)?);
    let mut optimizer = AdamW::new_lr(vec![counter, var], 0.1)?;
    optimizer.step(&GradStore::default())?;
    assert_eq!(optimizer.report().missing(), ["#1"]);
    Ok(())
}

fn every_dtype_pair_matches_core_crate_bitwise(device: &Device) -> Result<()> {
    fn check_pair<W: Element + WithDType, G: Element + WithDType>(device: &Device) -> Result<()> {
        fn sample_typed<T: WithDType>(seed: u64) -> Vec<T> {
            sample_uniform(seed, 1001).into_iter().map(|value| T::from_f64(value.into())).collect()
        }
        let config = Config::adamw(1e-3).max_grad_norm(1.0);
        let mut weights = sample_typed::<W>(0);
        let var = Var::new(&weights[..], device)?;
        let mut optimizer = build_adamw(config, &[("w", &var)])?;
        let mut adam = Adam::new(&fused_adam::Device::cpu(), config)?;
        let param = adam.add::<W>("w", weights.len())?;
        for seed in 1..4 {
            let grad = sample_typed::<G>(seed);
            optimizer.step(&make_grads([(&var, Tensor::new(&grad[..], device)?)]))?;
            let norm = adam.step([param.with(&mut weights, &grad)])?.grad_norm()?;
            assert_eq!(optimizer.report().grad_norm()?, norm);
        }
        let expected =
            [adam.master_weights(param, &weights)?, adam.exp_avg(param)?, adam.exp_avg_sq(param)?];
        assert_eq!(to_bits(read_state(&optimizer, "w")?), to_bits(expected));
        Ok(())
    }
    fn check_grad_dtypes<W: Element + WithDType>(device: &Device) -> Result<()> {
        check_pair::<W, f32>(device)?;
        check_pair::<W, f16>(device)?;
        check_pair::<W, bf16>(device)
    }
    check_grad_dtypes::<f32>(device)?;
    check_grad_dtypes::<f16>(device)?;
    check_grad_dtypes::<bf16>(device)
}

fn steps_100_000_variables_on_a_small_stack(device: &Device) -> Result<()> {
    let device = device.clone();
    // The whole test runs on the spawned thread, because candle's default CUDA stream is per-thread.
    let test = move || {
        let vars = Vec::from_fn(100_000, |_| Var::new(&[1f32], &device).unwrap());
        let grad = make_full(0.5, 1, &device)?;
        let params = ParamsAdamW { lr: 0.1, weight_decay: 0.0, ..ParamsAdamW::default() };
        let mut optimizer = AdamW::new(vars.clone(), params)?;
        optimizer.step(&make_grads(vars.iter().map(|var| (var, grad.clone()))))?;
        assert_state(&optimizer, "#99999", ONE_STEP_STATE);
        for var in &vars {
            assert_close(&var.to_vec1::<f32>()?, &[0.9]);
        }
        Ok(())
    };
    thread::Builder::new().stack_size(512 << 10).spawn(test)?.join().unwrap()
}
