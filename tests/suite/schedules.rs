//! `set_lr`, which scales the learning rates of all groups and preserves their ratios.

use crate::prelude::*;

crate::tests![
    lr_ratios_survive_zero_lr,
    setting_group_lr_updates_its_ratio,
    undefined_lr_ratio_is_rejected,
    negative_lr_and_weight_decay_are_applied,
    checkpoint_preserves_lr_ratios,
];

/// A model with one single-tensor group for each of `lrs`.
fn create_model(backend: &Backend, lrs: &[f64]) -> Model {
    let mut model = Model::ones(backend, backend.config().lr(lrs[0]), &[1]);
    for (index, &lr) in lrs.iter().enumerate().skip(1) {
        let group = model.adam.add_group(|group| group.lr(lr)).unwrap();
        model.add_to(group, &format!("t{index}"), F32, &[1.0]);
    }
    model
}

/// Calls `set_lr` and returns each group's learning rate.
fn apply_lr(adam: &mut Adam, lr: f64) -> Vec<f64> {
    adam.set_lr(lr).unwrap();
    adam.groups().map(|group| adam.group(group).unwrap().lr).collect()
}

fn get_group(adam: &Adam, index: usize) -> GroupId {
    adam.groups().nth(index).unwrap()
}

fn lr_ratios_survive_zero_lr(backend: &Backend) {
    let lrs = [1e-3, 1e-5, 0.0, 1e-3];
    let adam = &mut create_model(backend, &lrs).adam;
    assert_eq!(apply_lr(adam, 1e-3), lrs);
    assert_eq!(apply_lr(adam, 5e-4), [5e-4, 5e-6, 0.0, 5e-4]);
    assert_eq!(apply_lr(adam, 0.0), [0.0; 4]);
    adam.set_group(get_group(adam, 1), |group| group.weight_decay(0.5)).unwrap();
    adam.add_group(|group| group.weight_decay(0.5)).unwrap();
    (1..1000).for_each(|step| drop(apply_lr(adam, 1.0 / f64::from(step))));
    assert_eq!(apply_lr(adam, 1e-3), [1e-3, 1e-5, 0.0, 1e-3, 1e-3]);
}

fn setting_group_lr_updates_its_ratio(backend: &Backend) {
    let adam = &mut create_model(backend, &[1.0, 1.0, 0.5]).adam;
    adam.set_group(get_group(adam, 1), |group| group.lr(0.25)).unwrap();
    assert_eq!(apply_lr(adam, 2.0), [2.0, 0.5, 1.0]);
    adam.set_group(get_group(adam, 0), |group| group.lr(4.0)).unwrap();
    assert_eq!(apply_lr(adam, 4.0), [4.0, 0.5, 1.0]);
    assert_eq!(apply_lr(adam, 0.0), [0.0; 3]);
    // While the lr is zero, the ratio is relative to the last nonzero lr.
    adam.set_group(get_group(adam, 2), |group| group.lr(8.0)).unwrap();
    assert_eq!(apply_lr(adam, 1.0), [1.0, 0.125, 2.0]);
}

fn undefined_lr_ratio_is_rejected(backend: &Backend) {
    assert_eq!(apply_lr(&mut create_model(backend, &[0.0, 0.0]).adam, 0.5), [0.5; 2]);
    let adam = &mut create_model(backend, &[0.0, 0.25]).adam;
    assert_error_contains(adam.set_lr(0.5), "`set_group`");
    assert_eq!(apply_lr(adam, 0.0), [0.0, 0.25]);

    let adam = &mut create_model(backend, &[1e-30, 1.0]).adam;
    assert!(adam.set_lr(1e30).unwrap_err().to_string().starts_with("lr must be finite"));
    assert_eq!(apply_lr(adam, 1e-30), [1e-30, 1.0]);
}

fn negative_lr_and_weight_decay_are_applied(backend: &Backend) {
    let mut model = create_model(backend, &[0.1]);
    model.adam.set_lr(-0.1).unwrap();
    model.adam.add_group(|group| group.weight_decay(0.5)).unwrap();
    model.adam.load(save_state(&model.adam)).unwrap();
    model.step(&[&[0.5]]);
    model.state(0).assert_near(1.1, 0.05, 0.00025);

    model.set_default_group(|group| group.lr(0.1).weight_decay(-1.0));
    model.step(&[&[0.5]]);
    model.state(0).assert_near(1.11, 0.095, 0.00049975);
}

fn checkpoint_preserves_lr_ratios(backend: &Backend) {
    let (mut saved, file) = (create_model(backend, &[1.0, 0.25]), create_temp_file());
    saved.adam.set_lr(0.0).unwrap();
    saved.adam.save(&file).unwrap();
    let adam = &mut create_model(backend, &[3.0, 3.0]).adam;
    adam.load(&file).unwrap();
    assert_eq!(apply_lr(adam, 0.0), [0.0; 2]);
    assert_eq!(apply_lr(adam, 2.0), [2.0, 0.5]);

    let mut swapped = Model::new(backend, backend.config());
    let (default, other) = (swapped.adam.default_group(), swapped.adam.add_group(|g| g).unwrap());
    swapped.add_to(default, "t1", F32, &[1.0]);
    swapped.add_to(other, "t0", F32, &[1.0]);
    swapped.adam.load(&file).unwrap();
    assert_eq!(apply_lr(&mut swapped.adam, 2.0), [2.0, 8.0]);
}
