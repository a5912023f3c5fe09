//! Steps combined with candle's operators and autograd graphs.

use std::{iter::zip, thread};

use candle_nn::VarBuilder;
use fused_adam_candle::LossScaler;

use crate::support::*;

crate::tests![
    matches_candle_adamw,
    reads_strided_gradients_by_logical_index,
    reports_variables_disconnected_by_layer_norm,
    backward_step_scales_the_loss,
    rejects_gradient_of_unregistered_variable,
    does_not_deadlock_with_concurrent_reader,
];

/// Relative to the largest magnitude in each tensor. docs/candle.md states this value.
const TOLERANCE: f32 = 1e-5;
const STEP_COUNT: i32 = 100;

/// Each optimizer trains a separate MLP, so any difference is amplified through the gradients.
fn matches_candle_adamw(device: &Device) -> Result<()> {
    let custom = ParamsAdamW { lr: 3e-3, beta1: 0.8, beta2: 0.95, eps: 1e-4, weight_decay: 0.3 };
    for params in [ParamsAdamW::default(), custom] {
        let (vars, mut reference) = train_mlp::<candle_nn::AdamW>(&params, device)?;
        let (_, fused) = train_mlp::<AdamW>(&params, device)?;
        for (index, expected) in extract_candle_state(&mut reference, &vars)?.iter().enumerate() {
            let actual = read_state(&fused, &format!("#{index}"))?;
            for (field, name) in ["weight", "exp_avg", "exp_avg_sq"].into_iter().enumerate() {
                let bound = TOLERANCE * expected[field].iter().fold(0f32, |a, b| a.max(b.abs()));
                assert_eq!(actual[field].len(), expected[field].len());
                for (actual, expected) in actual[field].iter().zip(&expected[field]) {
                    let error = (actual - expected).abs();
                    assert!(
                        error <= bound,
                        "{name} of #{index}: {actual} != {expected}, {params:?}"
                    );
                }
            }
        }
    }
    Ok(())
}

fn train_mlp<O: Optimizer<Config = ParamsAdamW>>(
    params: &ParamsAdamW,
    device: &Device,
) -> Result<(Vec<Var>, O)> {
    let make_matrix = |seed, rows, columns| {
        Tensor::from_vec(sample_uniform(seed, rows * columns), (rows, columns), device)
    };
    let weights = [make_matrix(0, 8, 33)?, make_matrix(1, 1, 33)?, make_matrix(2, 33, 3)?];
    let vars = weights.iter().map(Var::from_tensor).collect::<Result<Vec<_>, _>>()?;
    let mut optimizer = O::new(vars.clone(), params.clone())?;
    for step in 0..STEP_COUNT {
        let x = make_matrix(10 + step as u64, 16, 8)?;
        let y = x.matmul(&vars[0])?.broadcast_add(&vars[1])?.tanh()?.matmul(&vars[2])?;
        optimizer.set_learning_rate(params.lr * (1.0 - f64::from(step) / 200.0));
        optimizer.backward_step(&candle_nn::loss::mse(&y, &x.narrow(1, 0, 3)?)?)?;
    }
    Ok((vars, optimizer))
}

/// Returns the weights and moments of candle's `optimizer`, and invalidates it and `vars`.
///
/// The moments are private, so this derives them from two more steps with zero weights and gradients.
/// With a huge `eps` the update is `exp_avg`, and with `eps = 0` it is `exp_avg / sqrt(exp_avg_sq)`.
fn extract_candle_state(optimizer: &mut candle_nn::AdamW, vars: &[Var]) -> Result<Vec<State>> {
    let ParamsAdamW { beta1, beta2, .. } = *optimizer.params();
    let read_weights = || vars.iter().map(|var| read_values(var)).collect::<Result<Vec<_>>>();
    let weights = read_weights()?;
    let mut run_probe_step = |lr, eps| {
        let zeros = vars.iter().map(|var| Ok((var, var.zeros_like()?)));
        let zeros = zeros.collect::<Result<Vec<_>>>()?;
        zeros.iter().try_for_each(|(var, zeros)| var.set(zeros))?;
        optimizer.set_params(ParamsAdamW { lr, eps, beta1, beta2, weight_decay: 0.0 });
        optimizer.step(&make_grads(zeros))?;
        read_weights()
    };
    let (numerator, quotient) = (run_probe_step(1e12, 1e12)?, run_probe_step(1.0, 0.0)?);

    // The product of a moment's decay and bias correction, `n` steps after training.
    let get_factor = |beta: f64, n| beta.powi(n) / (1.0 - beta.powi(STEP_COUNT + n));
    let derive_moments = |(&numerator, &quotient): (&f32, &f32)| {
        let exp_avg = -f64::from(numerator) / get_factor(beta1, 1);
        let ratio = exp_avg * get_factor(beta1, 2) / f64::from(quotient);
        (exp_avg as f32, (ratio.powi(2) / get_factor(beta2, 2)) as f32)
    };
    Ok(Vec::from_fn(vars.len(), |index| {
        let moments = zip(&numerator[index], &quotient[index]).map(derive_moments);
        let (exp_avg, exp_avg_sq) = moments.unzip();
        [weights[index].clone(), exp_avg, exp_avg_sq]
    }))
}

fn reads_strided_gradients_by_logical_index(device: &Device) -> Result<()> {
    let source = Tensor::new(&[[1f32, 2.0, 3.0], [4.0, 5.0, 6.0], [7.0, 8.0, 9.0]], device)?;
    for (grad, logical) in [
        (source.narrow(0, 1, 2)?.t()?, [4.0, 7.0, 5.0, 8.0, 6.0, 9.0]),
        (source.narrow(1, 1, 2)?, [2.0, 3.0, 5.0, 6.0, 8.0, 9.0]),
        (source.narrow(1, 2, 1)?.broadcast_as((3, 2))?, [3.0, 3.0, 6.0, 6.0, 9.0, 9.0]),
    ] {
        assert!(!grad.is_contiguous());
        let var = Var::ones((3, 2), DType::F32, device)?;
        let mut optimizer = build_adamw(make_config().betas((0.0, 0.0)), &[("w", &var)])?;
        optimizer.step(&make_grads([(&var, grad)]))?;
        let expected = [[0.9; 6], logical, logical.map(|g| g * g)];
        assert_close(&read_state(&optimizer, "w")?.concat(), &expected.concat());
    }
    Ok(())
}

fn reports_variables_disconnected_by_layer_norm(device: &Device) -> Result<()> {
    let vars = VarMap::new();
    let vb = VarBuilder::from_varmap(&vars, DType::F32, device);
    let y = Tensor::ones((2, 4), DType::F32, device)?
        .apply(&candle_nn::linear_no_bias(4, 4, vb.pp("before"))?)?
        .apply(&candle_nn::layer_norm(4, 1e-5, vb.pp("norm"))?)?
        .apply(&candle_nn::linear_no_bias(4, 4, vb.pp("after"))?)?;
    let mut optimizer = make_builder().build(&vars)?;
    optimizer.backward_step(&y.sum_all()?)?;
    assert_eq!(optimizer.report().missing(), ["before.weight", "norm.bias", "norm.weight"]);
    Ok(())
}

fn backward_step_scales_the_loss(device: &Device) -> Result<()> {
    let scaler = LossScaler { init_scale: 1024.0, ..LossScaler::default() };
    let unscaled = make_config();
    for config in [unscaled, unscaled.loss_scale(1024.0), unscaled.loss_scale(scaler)] {
        let var = make_var(&[1.0; 400], DType::F16, device)?;
        let mut optimizer = build_adamw(config, &[("w", &var)])?;
        // The scaled loss overflows f16, but its gradients do not.
        optimizer.backward_step(&(var.sum_all()? * 0.5)?)?;
        assert_state(&optimizer, "w", ONE_STEP_STATE);

        let var = make_var(&[1.0; 400], DType::F16, device)?;
        let mut optimizer = build_adamw(config, &[("w", &var)])?;
        for slope in [0.25, 0.75] {
            optimizer.backward_accumulate(&(var.sum_all()? * slope)?, 0.5)?;
        }
        optimizer.step_accumulated()?;
        assert_state(&optimizer, "w", ONE_STEP_STATE);
    }
    Ok(())
}

fn rejects_gradient_of_unregistered_variable(device: &Device) -> Result<()> {
    let map = VarMap::new();
    assert_error(make_builder().build(&map), "build the model before its optimizer");
    let add_var = |name| map.get(1, name, candle_nn::Init::Const(1.0), DType::F32, device);
    let early = add_var("early")?;
    let mut optimizer = make_builder().build(&map)?;
    let late = add_var("late")?;
    assert_error(optimizer.backward_step(&(&early * late)?), "`late`: inserted into the `VarMap`");
    assert_state(&optimizer, "early", INITIAL_STATE);
    optimizer.backward_step(&(early * 0.5)?)?;
    assert_state(&optimizer, "early", ONE_STEP_STATE);
    Ok(())
}

/// Half of the time, the reader acquires the two locks in the opposite order to the step.
fn does_not_deadlock_with_concurrent_reader(device: &Device) -> Result<()> {
    let [a, b] = make_vars([1, 1], device);
    let mut optimizer = build_adamw(make_config(), &[("a", &a), ("b", &b)])?;
    let grads = fill_grads(0.5, [&a, &b])?;
    thread::scope(|scope| {
        let steps = scope.spawn(|| (0..2000).try_for_each(|_| optimizer.step(&grads)));
        while !steps.is_finished() {
            for [first, second] in [[&a, &b], [&b, &a]] {
                let _guards = (first.storage_and_layout(), second.storage_and_layout());
            }
        }
        steps.join().unwrap()
    })?;
    assert_eq!(optimizer.adam().step_count(optimizer.adam().param("b").unwrap())?, 2000);
    Ok(())
}
