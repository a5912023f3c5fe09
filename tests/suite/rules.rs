//! `Rules`, which set a tensor's options from its name and shape.

use crate::prelude::*;

crate::tests![
    layer_wise_lr_and_no_decay_rules_compose,
    tensor_added_later_follows_schedule,
    unused_rules_are_reported,
    unresolvable_rules_are_rejected,
    schedule_resumes_from_checkpoint,
    new_rules_apply_to_checkpoint_with_zero_lr,
    new_group_follows_loaded_lr,
];

fn create_rules() -> Rules {
    let lr_factor = |layer: Option<usize>| layer.map_or(1.0, |layer| 0.5f64.powi(2 - layer as i32));
    Rules::new()
        .when(|tensor| tensor.rank() < 2, |group| group.weight_decay(0.0))
        .each(move |tensor, group| group.lr(group.lr * lr_factor(tensor.layer())))
}

fn create_optimizer(backend: &Backend, lr: f64, names: &[&str]) -> Adam {
    let config = Config::adamw(lr).weight_decay(0.1);
    let mut adam = Adam::with_rules(&backend.device, config, create_rules()).unwrap();
    for name in names {
        add_tensor(&mut adam, name).unwrap();
    }
    adam
}

fn add_tensor(adam: &mut Adam, name: &str) -> Result<Param> {
    let shape: &[_] = if name.ends_with("bias") { &[2] } else { &[2, 2] };
    adam.add_shaped(adam.default_group(), name, F32, shape)
}

/// Returns each tensor's `(lr, weight_decay)`.
fn get_options(adam: &Adam) -> Vec<(f64, f64)> {
    let groups =
        adam.tensors().map(|(param, _)| adam.group(adam.group_of(param).unwrap()).unwrap());
    groups.map(|group| (group.lr, group.weight_decay)).collect()
}

fn layer_wise_lr_and_no_decay_rules_compose(backend: &Backend) {
    let names = ["h.0.a", "h.0.b", "h.0.bias", "h.1.a", "head"];
    let mut adam = create_optimizer(backend, 1.0, &names);
    assert_eq!(get_options(&adam), [(0.25, 0.1), (0.25, 0.1), (0.25, 0.0), (0.5, 0.1), (1.0, 0.1)]);
    assert_eq!(adam.groups().len(), 4);
    adam.set_lr(8.0).unwrap();
    assert_eq!(get_options(&adam), [(2.0, 0.1), (2.0, 0.1), (2.0, 0.0), (4.0, 0.1), (8.0, 0.1)]);
}

fn tensor_added_later_follows_schedule(backend: &Backend) {
    let mut adam = create_optimizer(backend, 1.0, &["h.0.a"]);
    adam.set_lr(0.0).unwrap();
    add_tensor(&mut adam, "h.1.a").unwrap();
    adam.set_lr(4.0).unwrap();
    add_tensor(&mut adam, "h.0.bias").unwrap();
    add_tensor(&mut adam, "h.0.b").unwrap();
    assert_eq!(get_options(&adam), [(1.0, 0.1), (2.0, 0.1), (1.0, 0.0), (1.0, 0.1)]);
    assert_eq!(adam.groups().len(), 4);
}

fn unused_rules_are_reported(backend: &Backend) {
    let mut adam = create_optimizer(backend, 1.0, &["head"]);
    assert_eq!(adam.unused_rules(), [0]);
    add_tensor(&mut adam, "head.bias").unwrap();
    assert!(adam.unused_rules().is_empty());
}

fn unresolvable_rules_are_rejected(backend: &Backend) {
    let mut adam = create_optimizer(backend, 0.0, &["head"]);
    let message = add_tensor(&mut adam, "h.0.a").unwrap_err().to_string();
    assert!(message.starts_with("lr must be above 0"), "{message}");

    let mut adam = create_optimizer(backend, 1.0, &["head"]);
    assert_error_contains(adam.add::<f32>("flat", 4), "`add_shaped`");
    assert_error_contains(adam.add_alias(adam.param("head").unwrap(), "h.0.a"), "tied to `head`");
    add_tensor(&mut adam, "h.999.a").unwrap_err();
    assert_eq!((adam.tensors().count(), adam.groups().len()), (1, 1));
}

fn schedule_resumes_from_checkpoint(backend: &Backend) {
    let mut saved = create_optimizer(backend, 1.0, &["h.0.a", "h.1.a", "old_head"]);
    saved.set_lr(0.5).unwrap();

    let mut adam = create_optimizer(backend, 1.0, &["new_head", "h.1.a", "h.0.a"]);
    adam.load_with(save_state(&saved), LoadOptions::new().partial()).unwrap();
    assert_eq!(get_options(&adam), [(0.5, 0.1), (0.25, 0.1), (0.125, 0.1)]);
    adam.set_lr(2.0).unwrap();
    assert_eq!(get_options(&adam), [(2.0, 0.1), (1.0, 0.1), (0.5, 0.1)]);
}

/// Loads a checkpoint that was saved without rules, with the single tensor `h.0.a`, at `lr`.
fn load_pretrained(backend: &Backend, lr: f64, names: &[&str]) -> Adam {
    let mut saved = Adam::new(&backend.device, Config::adamw(1.0).weight_decay(0.1)).unwrap();
    add_tensor(&mut saved, "h.0.a").unwrap();
    saved.set_lr(lr).unwrap();

    let mut adam = create_optimizer(backend, 1.0, names);
    adam.load_with(save_state(&saved), LoadOptions::new().partial()).unwrap();
    adam
}

fn new_rules_apply_to_checkpoint_with_zero_lr(backend: &Backend) {
    let mut adam = load_pretrained(backend, 0.0, &["h.0.a", "head"]);
    adam.set_lr(2.0).unwrap();
    assert_eq!(get_options(&adam), [(0.5, 0.1), (2.0, 0.1)]);

    // The rules do not split the saved group here, so it continues the saved schedule.
    let mut adam = load_pretrained(backend, 0.0, &["h.0.a"]);
    adam.set_lr(2.0).unwrap();
    assert_eq!(get_options(&adam), [(2.0, 0.1)]);
}

fn new_group_follows_loaded_lr(backend: &Backend) {
    let mut adam = load_pretrained(backend, 0.5, &["h.0.a", "h.1.a", "head"]);
    adam.set_lr(0.5).unwrap();
    assert_eq!(get_options(&adam), [(0.125, 0.1), (0.25, 0.1), (0.5, 0.1)]);
}
