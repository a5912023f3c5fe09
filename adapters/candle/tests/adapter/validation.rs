//! Invalid input returns an error that names the cause, and leaves the state unchanged.

use fused_adam_candle::{Error, Problem};

use crate::support::*;

crate::tests![
    rejects_invalid_gradient_of_last_variable,
    rejects_duplicate_variable,
    rejects_duplicate_name,
    rejects_tied_weights_in_two_groups,
    rejects_f64_weights,
    rejects_invalid_options,
    defers_setter_error_to_next_step,
    rejects_invalid_copies,
    rejects_unknown_name,
];

fn rejects_invalid_gradient_of_last_variable(device: &Device) -> Result<()> {
    let vars = (0..100).map(|_| make_ones(6, device)).collect::<Result<Vec<_>>>()?;
    let names: Vec<_> = (0..100).map(|index| format!("w{index:02}")).collect();
    let mut optimizer = make_builder().build_named(names.iter().zip(vars.clone()))?;
    let valid_grad = make_full(0.5, 6, device)?;
    for (grad, expected) in [
        (make_full(0.5, 5, device)?, "must have shape [6], but has [5]"),
        (valid_grad.reshape((2, 3))?, "must have shape [6], but has [2, 3]"),
        (make_tensor(&[0.5; 6], DType::F64, device)?, "must be f32, f16 or bf16, but is f64"),
        (vars[99].as_detached_tensor(), "shares storage with `w99`"),
        (vars[0].reshape((2, 3))?.flatten_all()?, "shares storage with `w00`"),
    ] {
        let mut grads = fill_grads(0.5, &vars[1..])?;
        grads.insert(&vars[99], grad);
        assert_error(optimizer.step(&grads), &format!("variable `w99`: the gradient {expected}"));
        assert!(optimizer.report().missing().is_empty());
    }
    names.iter().for_each(|name| assert_state(&optimizer, name, INITIAL_STATE));
    optimizer.step(&fill_grads(0.5, &vars)?)?;
    names.iter().for_each(|name| assert_state(&optimizer, name, ONE_STEP_STATE));
    Ok(())
}

fn rejects_duplicate_variable(device: &Device) -> Result<()> {
    let var = make_ones(1, device)?;
    let vars = vec![var.clone(), make_ones(1, device)?, Var::from_tensor(&var)?];
    assert_error(AdamW::new_lr(vars, 0.1), "`#2`: the weight shares storage with `#0`");
    Ok(())
}

fn rejects_duplicate_name(device: &Device) -> Result<()> {
    let vars = [("w", &make_ones(1, device)?), ("w", &make_ones(1, device)?)];
    assert_error(build_adamw(make_config(), &vars), "`w`: another variable has the same name");
    Ok(())
}

fn rejects_tied_weights_in_two_groups(device: &Device) -> Result<()> {
    let var = make_ones(1, device)?;
    let builder = make_builder().group(|name, _| name == "head", |group| group.lr(0.0));
    let result = builder.build_named(clone_vars(&[("head", &var), ("embedding", &var)]));
    let expected = "`head`: tied weights must be in one group, but `embedding` is in another";
    assert_error(result, expected);
    Ok(())
}

fn rejects_f64_weights(device: &Device) -> Result<()> {
    let result = build_adamw(make_config(), &[("w", &Var::new(1f64, device)?)]);
    assert_error(result, "`w`: the weight must be f32, f16 or bf16, but is f64");
    Ok(())
}

fn rejects_invalid_options(device: &Device) -> Result<()> {
    let var = make_ones(1, device)?;
    let params = ParamsAdamW { beta2: 1.0, ..ParamsAdamW::default() };
    assert_error(AdamW::new(vec![var.clone()], params), "betas must be");
    let builder = make_builder().group(|_, _| true, |group| group.eps(-1.0));
    assert_error(builder.build_named(clone_vars(&[("w", &var)])), "eps must be");
    Ok(())
}

fn defers_setter_error_to_next_step(device: &Device) -> Result<()> {
    let (var, mut optimizer) = make_fixture(make_config(), 1, device)?;
    let grads = fill_grads(0.5, [&var])?;
    optimizer.set_learning_rate(f64::NAN);
    assert_error(optimizer.step(&grads), "lr must be finite, not NaN");
    optimizer.set_params(ParamsAdamW { eps: -1.0, ..ParamsAdamW::default() });
    optimizer.set_learning_rate(optimizer.learning_rate());
    assert_error(optimizer.step(&grads), "eps must be");
    assert_state(&optimizer, "w", INITIAL_STATE);
    optimizer.step(&grads)?;
    assert_state(&optimizer, "w", ONE_STEP_STATE);
    Ok(())
}

fn rejects_invalid_copies(device: &Device) -> Result<()> {
    let make_bf16 = |len| make_var(&vec![1.0; len], DType::BF16, device);
    let (a, b, copy) = (make_ones(2, device)?, make_bf16(2)?, make_bf16(2)?);
    let build_with = |copies: &[(&str, &Var)]| {
        let builder = make_builder();
        let builder = copies.iter().fold(builder, |builder, (name, copy)| builder.copy(name, copy));
        builder.build_named(clone_vars(&[("a", &a), ("b", &b)]))
    };
    for (copies, expected) in [
        (&[("c", &copy)][..], "`c`: the optimizer has no variable with this name"),
        (&[("a", &make_bf16(3)?)], "`a`: the copy must have shape [2], but has [3]"),
        (&[("a", &b)], "`a`: the copy shares storage with `b`"),
        (&[("a", &copy), ("a", &make_bf16(2)?)], "`a`: a copy is already registered"),
    ] {
        assert_error(build_with(copies), expected);
    }
    let grads = fill_grads(0.5, [&a, &b])?;
    assert_error(build_with(&[("b", &copy)])?.step(&grads), "`b`: a copy must be f16 or bf16");

    let mut optimizer = build_with(&[("a", &copy)])?;
    assert_error(optimizer.step(&fill_grads(0.5, [&a, &copy])?), "its copy have a gradient");
    let aliasing_grads = make_grads([(&a, copy.as_detached_tensor())]);
    assert_error(optimizer.step(&aliasing_grads), "shares storage with `a`");
    assert_state(&optimizer, "a", INITIAL_STATE);
    assert_state(&optimizer, "b", INITIAL_STATE);
    Ok(())
}

fn rejects_unknown_name(device: &Device) -> Result<()> {
    let error = make_fixture(make_config(), 1, device)?.1.group_of("v").unwrap_err();
    assert!(matches!(error, Error::Variable { name, problem: Problem::Unknown } if name == "v"));
    Ok(())
}
