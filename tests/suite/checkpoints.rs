//! Saving and loading.

use crate::prelude::*;

crate::tests![
    resumed_training_is_bitwise_identical,
    load_replaces_all_state,
    load_preserves_options_absent_from_file,
    incomplete_tensor_state_is_rejected,
    version_1_loads,
    version_2_loads,
    file_is_valid_safetensors,
    truncated_and_corrupt_files_are_rejected,
    newer_version_is_rejected,
    mismatched_model_is_rejected_by_name,
    arrays_larger_than_a_chunk_round_trip,
];

const VERSION_1: &[u8] = include_bytes!("../checkpoints/version-1.safetensors");
const VERSION_2: &[u8] = include_bytes!("../checkpoints/version-2.safetensors");

/// Name, dtype, length and group index. The tensor `frozen` never gets a gradient.
type TensorSpec = (&'static str, DType, usize, usize);
const SPECS: [TensorSpec; 6] = [
    ("embed.weight", Bf16, 70, 0),
    ("fc.weight", F16, 37, 1),
    ("fc.bias", F32, 5, 2),
    ("ünï \"quoted\".step", Bf16, 33, 2),
    ("empty", F32, 0, 0),
    ("frozen", F32, 3, 0),
];

/// A model with the storage formats of `create_trained`, and otherwise the options of `config`.
fn create_model(backend: &Backend, config: Config, specs: &[TensorSpec]) -> Model {
    let mut model = Model::new(backend, config);
    let adam = &mut model.adam;
    let groups = [
        adam.default_group(),
        adam.add_group(|group| group.moments(Moments::Int8)).unwrap(),
        adam.add_group(|group| group.moments(Moments::Bf16).master_weights(false)).unwrap(),
    ];
    for &(name, dtype, len, group) in specs {
        model.add_to(groups[group], name, dtype, &Rng(len as u64).uniform_vec(len, 1.0));
    }
    model
}

fn create_trained(backend: &Backend) -> Model {
    let scaler = LossScaler { init_scale: 64.0, growth_interval: 4, ..LossScaler::default() };
    let config = backend.config().lr(0.1 / 3.0).seed(u64::MAX).max_grad_norm(f64::INFINITY);
    let mut model = create_model(backend, config.loss_scale(scaler), &SPECS);
    let second = model.adam.groups().nth(1).unwrap();
    model.adam.set_group(second, |group| group.amsgrad(true).weight_decay(0.2)).unwrap();
    train(&mut model, &SPECS, 0..10);
    model
}

fn train(model: &mut Model, specs: &[TensorSpec], steps: Range<u64>) {
    for step in steps {
        let scale = if step == 3 { f32::NAN } else { model.adam.loss_scale().unwrap() as f32 };
        let grad = |&(name, _, len, _): &TensorSpec| {
            let values = Rng(step * 100 + len as u64).uniform_vec(len, scale);
            (name != "frozen").then(|| model.upload(F32, &values))
        };
        let grads: Vec<_> = specs.iter().map(grad).collect();
        let grads: Vec<_> = grads.iter().map(Option::as_ref).collect();
        model.try_step(Default::default(), &grads).unwrap();
    }
}

fn create_metadata() -> Metadata {
    Metadata::from([("position".into(), "12345".into()), ("version".into(), "\"ours\"".into())])
}

/// Asserts that training resumes bitwise identically from `path`, a checkpoint of `create_trained`.
fn assert_resumes(backend: &Backend, path: &Path) {
    let mut reference = create_trained(backend);
    let specs: Vec<_> = SPECS.into_iter().rev().collect();
    let mut resumed = create_model(backend, backend.config(), &specs);
    for (index, weight) in reference.weights.iter().rev().enumerate() {
        resumed.weights[index] = resumed.upload(specs[index].1, &weight.to_vec());
    }
    assert_eq!(resumed.adam.load(path).unwrap(), create_metadata());
    train(&mut reference, &SPECS, 10..20);
    train(&mut resumed, &specs, 10..20);
    assert!(resumed.bits().into_iter().rev().eq(reference.bits()));
    assert_eq!((resumed.adam.steps(), resumed.adam.report().skipped_steps().unwrap()), (20, 1));
    assert_eq!(resumed.adam.loss_scale().unwrap(), 512.0);
    assert_eq!(resumed.adam.max_grad_norm(), Some(f64::INFINITY));
}

fn resumed_training_is_bitwise_identical(backend: &Backend) {
    let directory = tempdir().unwrap();
    let path = directory.path().join("adam.safetensors");
    let scalar = &Backend::scalar();
    for (save_backend, load_backend) in [(backend, scalar), (scalar, backend)] {
        create_trained(save_backend).adam.save_with(&path, &create_metadata()).unwrap();
        assert_resumes(load_backend, &path);
    }
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

fn load_replaces_all_state(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config(), &[1]);
    let file = save_state(&model.adam);
    model.set_default_group(|group| group.lr(7.0).amsgrad(true));
    model.run_steps(3, &[2.0]);

    model.adam.load(&file).unwrap();
    model.weights[0] = model.upload(F32, &[1.0]);
    model.step(&[&[0.5]]);
    model.state(0).assert_first_step();
    assert_eq!(model.state(0).v_max, [0.0]);
}

fn load_preserves_options_absent_from_file(backend: &Backend) {
    let mut saved = Model::ones(backend, backend.config().lr(0.5), &[1, 1]);
    let file = save_state(&saved.adam);

    let config = backend.config().max_grad_norm(2.0).loss_scale(LossScaler::default());
    let mut model = Model::ones(backend, config, &[1]);
    let new_group = model.adam.add_group(|group| group.lr(0.01).weight_decay(0.3)).unwrap();
    model.add_to(new_group, "t1", F32, &[1.0]);
    let (adam, options) = (&mut model.adam, config.group.lr(0.01).weight_decay(0.3));
    adam.load(&file).unwrap();
    assert_eq!((adam.max_grad_norm(), adam.loss_scale().unwrap()), (Some(2.0), 65536.0));
    assert_eq!(adam.group(adam.default_group()).unwrap().lr, 0.5);
    assert_eq!(adam.group(new_group).unwrap(), &options);

    saved.adam.set_max_grad_norm(Some(3.0)).unwrap();
    saved.adam.set_loss_scale(Some(4.0.into())).unwrap();
    saved.adam.save(&file).unwrap();
    adam.load(&file).unwrap();
    assert_eq!((adam.max_grad_norm(), adam.loss_scale().unwrap()), (Some(3.0), 4.0));
}

fn incomplete_tensor_state_is_rejected(backend: &Backend) {
    let mut model = create_model(backend, backend.config(), &SPECS);
    let remove_arrays = |prefix: &str| {
        let mut file = Checkpoint::parse(VERSION_1);
        file.arrays.retain(|(name, ..)| !name.starts_with(prefix));
        file.to_bytes()
    };
    for field in ["step", "exp_avg", "exp_avg_sq", "remainder"] {
        let bytes = remove_arrays(&format!("fc.weight.{field}"));
        let problem = expect_load_error(&mut model, &bytes).to_string();
        let expected = format!("of `fc.weight` is incomplete: `{field}` is missing");
        assert!(problem.ends_with(&expected), "{problem}");
    }
    model.adam.load(write_temp_file(&remove_arrays("fc.weight."))).unwrap();
    assert_eq!([model.state(0).step_count, model.state(1).step_count], [9, 0]);
}

fn version_1_loads(backend: &Backend) {
    assert_resumes(backend, write_temp_file(VERSION_1).path());
}

/// The file has what version 2 added: EMA, `max_tensor_norm`, and lr ratios saved at an lr of 0.
fn version_2_loads(backend: &Backend) {
    let mut reference = create_trained(backend);
    let adam = &mut reference.adam;
    let second = adam.groups().nth(1).unwrap();
    adam.set_group(second, |group| group.ema(Some(0.9)).lr(0.01)).unwrap();
    adam.set_max_tensor_norm(Some(2.0)).unwrap();
    let scaler = LossScaler { min_scale: 65536.0, ..LossScaler::default() };
    adam.set_loss_scale(Some(scaler.into())).unwrap();
    train(&mut reference, &SPECS, 10..13);
    reference.adam.set_lr(0.0).unwrap();

    let mut resumed = create_model(backend, backend.config(), &SPECS);
    for (index, weight) in reference.weights.iter().enumerate() {
        resumed.weights[index] = resumed.upload(SPECS[index].1, &weight.to_vec());
    }
    resumed.adam.load(write_temp_file(VERSION_2)).unwrap();
    for model in [&mut reference, &mut resumed] {
        model.adam.set_lr(0.02).unwrap();
        train(model, &SPECS, 0..5);
    }
    assert!(resumed.bits() == reference.bits());
    assert_eq!(resumed.adam.loss_scale().unwrap(), 65536.0);
}

fn file_is_valid_safetensors(backend: &Backend) {
    let (model, file) = (create_trained(backend), write_temp_file(b"old"));
    model.adam.save(&file).unwrap();
    let bytes = fs::read(&file).unwrap();
    let arrays = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let data = |key| arrays.tensor(key).unwrap().data();
    assert_eq!(data("embed.weight.exp_avg"), bytemuck::cast_slice::<_, u8>(&model.state(0).m));
    assert_eq!(data("fc.bias.step"), 9u64.to_le_bytes());
    for (_, array) in arrays.iter() {
        let offset = array.data().as_ptr() as usize - bytes.as_ptr() as usize;
        assert_eq!(offset % (array.dtype().bitsize() / 8), 0);
    }
}

fn expect_load_error(model: &mut Model, bytes: &[u8]) -> CheckpointProblem {
    match model.adam.load(write_temp_file(bytes)) {
        Err(Error::Checkpoint { problem, .. }) => problem,
        other => panic!("expected a checkpoint error, got {other:?}"),
    }
}

fn edit_version_1(old: &str, new: &str) -> Vec<u8> {
    assert_eq!(old.len(), new.len());
    let offset = VERSION_1.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
    let (prefix, suffix) = (&VERSION_1[..offset], &VERSION_1[offset + old.len()..]);
    update_checksum([prefix, new.as_bytes(), suffix].concat())
}

fn truncated_and_corrupt_files_are_rejected(backend: &Backend) {
    let (mut model, mut rng) = (create_trained(backend), Rng(12));
    train(&mut model, &SPECS, 10..11);
    let before = model.bits();
    let file_len = VERSION_1.len();
    let random_lens = (0..100).map(|_| rng.next_below(file_len));
    for len in (0..20).chain(file_len - 20..file_len).chain(random_lens) {
        let problem = expect_load_error(&mut model, &VERSION_1[..len]).to_string();
        let expected = "the file is shorter than its header declares";
        assert!(problem.ends_with(expected), "{len}: {problem}");
    }
    let random_offsets: Vec<_> = (0..400).map(|_| rng.next_below(file_len)).collect();
    for offset in (0..8).chain(file_len - 8..file_len).chain(random_offsets) {
        let mut bytes = VERSION_1.to_vec();
        bytes[offset] ^= 1 << rng.next_below(8);
        assert!(!matches!(expect_load_error(&mut model, &bytes), CheckpointProblem::Io(_)));
    }
    for bytes in [
        [VERSION_1, b"\0"].concat(),
        update_checksum([&u64::MAX.to_le_bytes(), &VERSION_1[8..]].concat()),
        edit_version_1(r#"\"eps\":1e-8"#, r#"\"eps\":-1.0"#),
        edit_version_1(r#"\"group\":2"#, r#"\"group\":9"#),
        edit_version_1("fc.bias.step", "fc.bias.stop"),
        edit_version_1(r#""dtype":"I16""#, r#""dtype":"U16""#),
        edit_version_1("fused_adam", "other_tool"),
        edit_version_1("checksum", "checksun"),
    ] {
        assert!(matches!(expect_load_error(&mut model, &bytes), CheckpointProblem::Damaged(_)));
    }
    let not_found = model.adam.load("no/such/file").unwrap_err();
    assert!(not_found.to_string().starts_with("checkpoint no/such/file: "));
    assert!(model.bits() == before);

    // A modified header with a valid checksum either loads or returns an error. It never panics.
    let header_len = u64::from_le_bytes(*VERSION_1.first_chunk().unwrap()) as usize;
    for _ in 0..400 {
        let mut bytes = VERSION_1.to_vec();
        bytes[8 + rng.next_below(header_len)] = rng.choose(b"0123456789-e\",");
        let result = model.adam.load(write_temp_file(&update_checksum(bytes)));
        assert!(matches!(result, Ok(_) | Err(Error::Checkpoint { .. })));
    }
}

fn newer_version_is_rejected(backend: &Backend) {
    let mut bytes = edit_version_1(r#"{\"version\":1,\"seed\""#, r#"{\"version\":7,\"salt\""#);
    // A later version may use a different checksum.
    bytes.pop();
    let problem = expect_load_error(&mut create_trained(backend), &bytes);
    assert!(matches!(problem, CheckpointProblem::Newer { found: 7, known: 2 }), "{problem}");
}

fn mismatched_model_is_rejected_by_name(backend: &Backend) {
    let mut resized = SPECS.to_vec();
    resized[2] = ("fc.bias", F32, 6, 2);
    for (specs, expected) in [
        (SPECS[1..].to_vec(), "the file has a tensor `embed.weight`, which the optimizer lacks"),
        ([&SPECS[..], &[("new", F32, 1, 0)]].concat(), "the file has no tensor `new`"),
        (resized, "`fc.bias` has 5 elements in the file, but 6"),
    ] {
        let mut model = create_model(backend, backend.config(), &specs);
        train(&mut model, &specs, 0..1);
        let before = model.bits();
        let problem = expect_load_error(&mut model, VERSION_1).to_string();
        assert!(problem.starts_with(expected), "{problem}");
        assert!(model.bits() == before);
    }

    let mut two_groups = Model::ones(backend, backend.config(), &[1]);
    let second = two_groups.adam.add_group(|group| group.lr(0.5)).unwrap();
    two_groups.add_to(second, "t1", F32, &[1.0]);

    let mut one_group = Model::ones(backend, backend.config(), &[1, 1]);
    let bytes = fs::read(save_state(&two_groups.adam)).unwrap();
    let problem = expect_load_error(&mut one_group, &bytes);
    assert!(problem.to_string().starts_with("`t0` and `t1` are in two groups in the file"));
}

fn arrays_larger_than_a_chunk_round_trip(backend: &Backend) {
    const LEN: usize = 300_001;
    let [mut saved, mut loaded] = [(); 2].map(|()| Model::ones(backend, backend.config(), &[LEN]));
    saved.step(&[&Rng(13).uniform_vec(LEN, 1.0)]);
    loaded.adam.load(save_state(&saved.adam)).unwrap();
    let (saved, loaded) = (saved.state(0), loaded.state(0));
    assert!(saved.m == loaded.m && saved.v == loaded.v);
}
