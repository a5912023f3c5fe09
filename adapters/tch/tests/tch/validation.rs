//! Tensors with an unsupported dtype or layout, and overlapping tensors.

use crate::support::*;

crate::tests![
    rejects_unsupported_variable_but_skips_buffer,
    rejects_dtype_change_after_construction,
    rejects_overlapping_variables,
    accepts_strided_and_negated_gradients,
    rejects_sparse_gradient,
];

const LAYOUT_ERROR: &str = "must be dense and contiguous, and not a negated view";

fn rejects_unsupported_variable_but_skips_buffer(device: Device) -> Result<()> {
    let make_ones = |kind| Tensor::ones([2, 3], (kind, device));
    for (tensor, problem) in [
        (make_ones(Kind::Double), "must be Float, Half or BFloat16, but is Double"),
        (make_ones(Kind::Float).tr(), LAYOUT_ERROR),
    ] {
        let store = VarStore::new(device);
        let _ = store.root().add("buffer", tensor.detach(), false);
        assert_eq!(AdamW::new(&store, make_config())?.adam().tensors().count(), 0);
        let _ = store.root().add("w", tensor.detach(), true);
        let error = AdamW::new(&store, make_config()).unwrap_err();
        assert_eq!(error.to_string(), format!("variable `w`: the weight {problem}"));
    }
    Ok(())
}

fn rejects_dtype_change_after_construction(device: Device) -> Result<()> {
    let mut store = VarStore::new(device);
    let weight = store.root().ones("w", &[2]);
    let mut optimizer = AdamW::new(&store, make_config())?;
    store.bfloat16();
    let error = optimizer.backward_step(&make_linear_loss(&[&weight], 1.0)).unwrap_err();
    assert_eq!(error.to_string(), "tensor `w`: the weight is bf16, not f32");
    assert_close(&weight, 1.0);
    Ok(())
}

fn rejects_overlapping_variables(device: Device) -> Result<()> {
    let (store, flat) = (VarStore::new(device), Tensor::ones(3, (Kind::Float, device)));
    let [a, b] = [("a", 0), ("b", 1)]
        .map(|(name, start)| store.root().add(name, flat.narrow(0, start, 2).detach(), true));
    let mut optimizer = AdamW::new(&store, make_config())?;
    let error = optimizer.backward_step(&make_linear_loss(&[&a, &b], 1.0)).unwrap_err();
    assert_eq!(error.to_string(), "tensor `b`: the weight overlaps the weight of tensor 0");
    assert_close(&flat, 1.0);
    Ok(())
}

fn accepts_strided_and_negated_gradients(device: Device) -> Result<()> {
    let make_matrix = |values: &[f32]| Tensor::from_slice(values).view([2, 2]).to(device);
    for grad in [
        make_matrix(&[1.0, 1.0, -1.0, 1.0]).tr(),
        make_matrix(&[-1.0, 1.0, -1.0, -1.0]).internal_neg_view(),
    ] {
        let store = VarStore::new(device);
        let weight = store.root().zeros("w", &[2, 2]);
        make_linear_loss(&[&weight], 1.0).backward();
        weight.grad().set_data(&grad);
        AdamW::new(&store, make_config())?.step()?;
        assert_eq!(read_values(&weight.sign()), [-1.0, 1.0, -1.0, -1.0]);
    }
    Ok(())
}

fn rejects_sparse_gradient(_: Device) -> Result<()> {
    let store = VarStore::new(Device::Cpu);
    let weight = store.root().ones("w", &[4, 2]);
    let rows = Tensor::embedding(&weight, &Tensor::from_slice(&[1i64]), -1, false, true);
    let mut optimizer = AdamW::new(&store, make_config())?;
    let error = optimizer.backward_step(&rows.sum(Kind::Float)).unwrap_err();
    assert_eq!(error.to_string(), format!("variable `w`: the gradient {LAYOUT_ERROR}"));
    Ok(())
}
