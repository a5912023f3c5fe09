//! Adding, removing and freezing variables, and gradient accumulation.

use fused_adam_candle::Rules;

use crate::support::*;

crate::tests![
    frozen_variables_are_not_reported_missing,
    replaces_variable_under_same_name,
    rejects_partial_removal_of_tied_weights,
    file_operations_reject_unregistered_variable,
    accepts_rule_and_group_without_matches,
    accumulates_bf16_gradients_in_f32,
];

fn frozen_variables_are_not_reported_missing(device: &Device) -> Result<()> {
    let [body, head, unused] = make_vars([2, 1, 1], device);
    let vars = [("body", &body), ("head", &head), ("tied", &body), ("unused", &unused)];
    let mut optimizer = build_adamw(make_config(), &vars)?;
    assert_eq!(optimizer.freeze(|tensor| tensor.name == "tied")?, 1);
    optimizer.step(&fill_grads(0.5, [&body, &head])?)?;
    assert_eq!(optimizer.report().missing(), ["unused"]);
    assert!(optimizer.is_frozen("body")?);
    assert_state(&optimizer, "body", INITIAL_STATE);

    optimizer.unfreeze(|_| true)?;
    optimizer.reset(|tensor| tensor.name == "head")?;
    optimizer.step(&fill_grads(0.5, [&body, &head])?)?;
    assert_state(&optimizer, "body", ONE_STEP_STATE);
    assert_state(&optimizer, "head", [0.8, 0.05, 0.00025]);
    Ok(())
}

fn replaces_variable_under_same_name(device: &Device) -> Result<()> {
    let (map, [body, old_head, new_head]) = (VarMap::new(), make_vars([1, 2, 3], device));
    map.data().lock().unwrap().extend(clone_vars(&[("a_head", &old_head), ("body", &body)]));
    let rules = Rules::new().when(|tensor| tensor.shape == [3], |group| group.lr(0.5));
    let mut optimizer = make_builder().rules(rules).build(&map)?;
    optimizer.step(&fill_grads(0.5, [&old_head])?)?;
    optimizer.remove(|tensor| tensor.name == "a_head")?;
    assert!(optimizer.add_new()?.is_empty());

    map.data().lock().unwrap().extend(clone_vars(&[("a_head", &new_head), ("tied", &body)]));
    let grads = fill_grads(0.5, [&body, &new_head])?;
    assert_error(optimizer.step(&grads), "`a_head`: inserted into the `VarMap`");
    assert_eq!(optimizer.add_new()?, ["a_head", "tied"]);
    optimizer.step(&grads)?;
    assert_state(&optimizer, "tied", ONE_STEP_STATE);
    let rounded: Vec<_> = read_values(&new_head)?.iter().map(|x| (x * 1e4).round()).collect();
    assert_eq!(rounded, [5000.0; 3]);
    Ok(())
}

fn rejects_partial_removal_of_tied_weights(device: &Device) -> Result<()> {
    let var = make_ones(2, device)?;
    let mut optimizer = build_adamw(make_config(), &[("embed", &var), ("head", &var)])?;
    let result = optimizer.remove(|tensor| tensor.name == "head");
    assert_error(result, "`embed`: the predicate matches only some names");
    optimizer.step(&fill_grads(0.5, [&var])?)?;
    assert_state(&optimizer, "embed", ONE_STEP_STATE);
    assert_eq!(optimizer.remove(|_| true)?, 1);
    Ok(())
}

fn file_operations_reject_unregistered_variable(device: &Device) -> Result<()> {
    let (map, [body, old_head, new_head]) = (VarMap::new(), make_vars([1, 2, 2], device));
    map.data().lock().unwrap().extend(clone_vars(&[("body", &body), ("head", &old_head)]));
    let mut optimizer = make_builder().build(&map)?;
    optimizer.step(&fill_grads(0.5, [&body])?)?;
    let (file, options) = (tempfile::NamedTempFile::new()?, Default::default());
    optimizer.export_masters(&file)?;

    map.data().lock().unwrap().extend(clone_vars(&[("head", &new_head)]));
    let expected = "`head`: inserted into the `VarMap`";
    assert_error(optimizer.save_model(&file, &Default::default()), expected);
    assert_error(optimizer.export_masters(&file), expected);
    assert_error(optimizer.load_weights(&file, options), expected);
    optimizer.remove(|tensor| tensor.name == "head")?;
    optimizer.add_new()?;
    assert!(optimizer.load_weights(&file, options)?.fresh.is_empty());
    Ok(())
}

fn accepts_rule_and_group_without_matches(device: &Device) -> Result<()> {
    let var = make_ones(1, device)?;
    let mut optimizer = make_builder()
        .group(|name, _| name == "body", |group| group.lr(0.0))
        .rules(Rules::new().when(|tensor| tensor.layer().is_some(), |group| group.lr(0.0)))
        .build_named(clone_vars(&[("head", &var)]))?;
    optimizer.step(&fill_grads(0.5, [&var])?)?;
    assert_state(&optimizer, "head", ONE_STEP_STATE);
    Ok(())
}

fn accumulates_bf16_gradients_in_f32(device: &Device) -> Result<()> {
    let [weight, frozen] = make_vars([2, 1], device);
    let copy = make_var(&[1.0; 2], DType::BF16, device)?;
    let builder = make_builder().copy("w", &copy);
    let mut optimizer = builder.build_named(clone_vars(&[("w", &weight), ("frozen", &frozen)]))?;
    optimizer.freeze(|tensor| tensor.name == "frozen")?;
    let bf16_grad = make_tensor(&[0.5; 2], DType::BF16, device)?;
    let grads = make_grads([(&copy, bf16_grad), (&frozen, make_full(0.5, 1, device)?)]);
    (0..512).try_for_each(|_| optimizer.accumulate(&grads, 1.0 / 512.0))?;
    assert_error(optimizer.step(&grads), "call `step_accumulated`");
    assert!(optimizer.step_accumulated()?.missing().is_empty());
    assert_state(&optimizer, "w", ONE_STEP_STATE);
    assert_state(&optimizer, "frozen", INITIAL_STATE);
    assert_eq!(read_values(&copy)?, [0.8984375; 2]);
    Ok(())
}
