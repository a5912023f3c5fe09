//! Seeded random sequences of safe API calls. No call may panic, modify state when it fails, or
//! modify a tensor that it was not given. Every backend must match the scalar one after each call.

use serde_json::{Value, json};

use crate::prelude::*;

crate::tests![random_calls_match_scalar];

/// Each tensor's bit patterns, and all options formatted as text.
type Snapshot = (Vec<Vec<u32>>, String);

fn take_snapshot(model: &Model) -> Snapshot {
    let adam = &model.adam;
    let groups: Vec<_> = adam.groups().map(|id| adam.group(id).unwrap().offload(false)).collect();
    let max_norms = [adam.max_grad_norm(), adam.max_tensor_norm()];
    (model.bits(), format!("{groups:?} {max_norms:?} {:?}", adam.loss_scale()))
}

fn mutate_group(group: Group, rng: &mut Rng) -> Group {
    match rng.next_below(7) {
        0 => group.lr(rng.choose(&[0.0, 0.01, -0.01, f64::NAN])),
        1 => group.betas((rng.choose(&[0.0, 0.9, 1.0]), 0.99)),
        2 => group.amsgrad(rng.next_bool()),
        3 => group.master_weights(rng.next_bool()),
        4 => group.ema(rng.choose(&[None, Some(0.9), Some(1.5)])),
        _ => group.moments(rng.choose(&MOMENT_FORMATS)),
    }
}

/// Modifies one array, or one leaf value of the manifest.
fn mutate_checkpoint(file: &mut Checkpoint, rng: &mut Rng) {
    let index = rng.next_below(file.arrays.len());
    match (rng.next_below(6), file.arrays.get_mut(index)) {
        (0, Some(_)) => drop(file.arrays.remove(index)),
        (1, Some((_, _, _, bytes))) => bytes.fill(rng.choose(&[0x7f, 0xff])),
        (2, Some((name, ..))) => {
            let field = rng.choose(&["max_exp_avg_sq", "remainder", "ema", "ema_step"]);
            *name = format!("t{}.{field}", rng.next_below(4));
        }
        _ => {
            let mut value = &mut file.manifest;
            while let count @ 1.. = iter_children(value).count() {
                value = iter_children(value).nth(rng.next_below(count)).unwrap();
            }
            let values = json!([0, 1, -1, 33, u64::MAX, 1e300, true, false, null, "int8", "bf16"]);
            *value = values[rng.next_below(11)].clone();
        }
    }
}

fn iter_children(value: &mut Value) -> Box<dyn Iterator<Item = &mut Value> + '_> {
    match value {
        Value::Array(items) => Box::new(items.iter_mut()),
        Value::Object(fields) => Box::new(fields.values_mut()),
        _ => Box::new(std::iter::empty()),
    }
}

/// Returns, for each tensor, whether the call may have modified it.
fn make_random_call(model: &mut Model, saved: &mut Vec<u8>, rng: &mut Rng) -> Result<Vec<bool>> {
    let count = model.params.len();
    let group = rng.choose(&model.adam.groups().collect::<Vec<_>>());
    let file = create_temp_file();
    match rng.next_below(22) {
        0 if count < 5 => {
            let (dtype, len) = (rng.choose(&DTYPES), rng.choose(&[0, 1, 33, 300, 2100]));
            model.add_to(group, &format!("t{count}"), dtype, &rng.uniform_vec(len, 1.0));
        }
        1 => drop(model.adam.add_group(|group| mutate_group(group, rng))?),
        2..=4 => {
            let get_formats =
                |adam: &Adam| adam.group(group).map(|g| (g.moments, g.master_weights));
            let old = get_formats(&model.adam)?;
            model.adam.set_group(group, |group| mutate_group(group, rng))?;
            let converted = old != get_formats(&model.adam)?;
            let is_converted =
                |&param: &_| converted && model.adam.group_of(param).unwrap() == group;
            return Ok(model.params.iter().map(is_converted).collect());
        }
        5 => model.adam.set_lr(rng.choose(&[0.0, 0.1, -0.1, f64::INFINITY]))?,
        6 => {
            let scales =
                [None, Some(8.0.into()), Some(0.0.into()), Some(LossScaler::default().into())];
            model.adam.set_loss_scale(rng.choose(&scales))?;
        }
        7 => model.adam.set_max_grad_norm(rng.choose(&[None, Some(0.5), Some(-1.0)]))?,
        16 => model.adam.set_max_tensor_norm(rng.choose(&[None, Some(0.5), Some(0.0)]))?,
        17 => {
            let index = rng.next_below(count);
            let len = model.weights[index].to_vec().len() + usize::from(rng.next_below(8) == 0);
            let finite = rng.next_bool();
            model.set_master(index, &rng.edge_case_vec(len, finite))?;
            return Ok((0..count).map(|other| other == index).collect());
        }
        18 => model.adam.freeze([model.params[rng.next_below(count)]])?,
        19 => model.adam.unfreeze(model.params.clone())?,
        20 => {
            let index = rng.next_below(count);
            model.adam.reset([model.params[index]])?;
            return Ok((0..count).map(|other| other == index).collect());
        }
        8 | 9 => {
            let (adam, weights) = (&model.adam, model.borrow_weights());
            match rng.next_bool() {
                true => adam.save(&file)?,
                false => adam.save_model(&file, weights, &Default::default())?,
            }
            *saved = fs::read(&file).unwrap();
        }
        10..=12 => {
            let mut checkpoint = Checkpoint::parse(saved);
            (0..rng.next_below(3)).for_each(|_| mutate_checkpoint(&mut checkpoint, rng));
            fs::write(&file, checkpoint.to_bytes()).unwrap();
            let options = LoadOptions::new();
            let options = rng.choose(&[options, options.partial(), options.keep_options()]);
            match (rng.next_below(3), model.borrow_weights_mut()) {
                (0, (adam, weights)) => adam.load_model(&file, weights, options)?,
                (_, (adam, _)) => adam.load_with(&file, options)?,
            };
            return Ok(vec![true; count]);
        }
        _ => {
            let mut grad = |index: usize| {
                let len =
                    model.weights[index].to_vec().len() + usize::from(rng.next_below(20) == 0);
                let (dtype, finite) = (rng.choose(&DTYPES), rng.next_below(4) != 0);
                rng.next_bool().then(|| model.upload(dtype, &rng.edge_case_vec(len, finite)))
            };
            let grads: Vec<_> = (0..count).map(&mut grad).collect();
            let grads: Vec<_> = grads.iter().map(Option::as_ref).collect();
            let skipped = model.try_step(Controls::new(), &grads)?.skipped()?;
            return Ok(grads.iter().map(|grad| grad.is_some() && !skipped).collect());
        }
    }
    Ok(vec![false; count])
}

fn run_sequence(backend: &Backend, seed: u64) -> Vec<(bool, Snapshot)> {
    let (rng, mut model) = (&mut Rng(seed), Model::ones(backend, backend.config(), &[40, 3]));
    let mut saved = fs::read(save_state(&model.adam)).unwrap();
    let mut history = vec![(true, take_snapshot(&model))];
    for call_index in 0..80 {
        let result = make_random_call(&mut model, &mut saved, rng);
        let (before, after) = (&history[call_index].1, take_snapshot(&model));
        match &result {
            Ok(may_change) => {
                for index in (0..may_change.len()).filter(|&index| !may_change[index]) {
                    let is_unchanged = before.0[index] == after.0[index];
                    assert!(is_unchanged, "seed {seed}, call {call_index}: t{index} changed");
                }
            }
            Err(error) => assert!(*before == after, "seed {seed}, call {call_index}: {error}"),
        }
        history.push((result.is_ok(), after));
    }
    history
}

fn random_calls_match_scalar(backend: &Backend) {
    for seed in 0..if backend.device.is_gpu() { 12 } else { 60 } {
        let [actual, expected] = [backend, &Backend::scalar()].map(|b| run_sequence(b, seed));
        let first_mismatch = actual.iter().zip(&expected).position(|(a, b)| a != b);
        assert_eq!(first_mismatch, None, "index of the first mismatching call with seed {seed}");
    }
}
