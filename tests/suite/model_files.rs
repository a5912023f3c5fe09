//! Checkpoints that include weights, weight files, and loading into a different model.

use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::prelude::*;

crate::tests![
    load_model_restores_weights_and_state,
    version_2_with_weights_loads,
    load_converts_between_weight_dtypes,
    load_converts_between_moment_formats,
    state_only_checkpoint_preserves_master_weights,
    out_of_range_value_is_rejected,
    shape_mismatch_is_rejected,
    partial_load_lists_unmatched_tensors,
    keep_options_preserves_options,
    keep_options_preserves_dynamic_loss_scale,
    other_file_formats_are_rejected,
    only_frozen_weights_may_be_omitted,
    pretrained_weights_load_by_name,
    weight_file_without_matching_names_is_rejected,
    invalid_weight_file_is_rejected,
    export_writes_master_weights_or_ema,
    load_updates_16_bit_copy,
];

const STRICT: LoadOptions = LoadOptions::new();

type NamedShape<'a> = (&'a str, &'a [usize]);
const TENSORS: &[NamedShape] = &[("w", &[4, 60]), ("b", &[3])];

/// The weights start at 2, so they stay in the range where f16 plus a remainder is exact.
fn create_model(backend: &Backend, config: Config, dtype: DType, tensors: &[NamedShape]) -> Model {
    let mut model = Model::new(backend, config);
    for &(name, shape) in tensors {
        let param = model.adam.add_shaped(model.adam.default_group(), name, dtype, shape).unwrap();
        model.params.push(param);
        model.weights.push(model.upload(dtype, &vec![2.0; shape.iter().product()]));
    }
    model
}

fn train(model: &mut Model, steps: u64) {
    for _ in 0..steps {
        let rng = &mut Rng(model.adam.steps());
        let grads: Vec<_> =
            model.weights.iter().map(|w| rng.uniform_vec(w.to_vec().len(), 1.0)).collect();
        model.step(&grads.iter().map(Vec::as_slice).collect::<Vec<_>>());
    }
}

fn create_trained(backend: &Backend, config: Config, dtype: DType) -> Model {
    let mut model = create_model(backend, config, dtype, TENSORS);
    train(&mut model, 3);
    model
}

fn save(model: &Model) -> NamedTempFile {
    let file = create_temp_file();
    model.adam.save_model(&file, model.borrow_weights(), &Metadata::new()).unwrap();
    file
}

fn load(model: &mut Model, file: &NamedTempFile, options: LoadOptions) -> Result<Loaded> {
    let (adam, weights) = model.borrow_weights_mut();
    adam.load_model(file, weights, options)
}

fn load_weights(model: &mut Model, file: &NamedTempFile, options: LoadOptions) -> Result<Loaded> {
    let (adam, weights) = model.borrow_weights_mut();
    adam.load_weights(file, weights, options)
}

#[track_caller]
fn assert_rejected(model: &mut Model, message: &str, f: impl FnOnce(&mut Model) -> Result<Loaded>) {
    let before = model.bits();
    assert_error_contains(f(model), message);
    assert!(model.bits() == before);
    train(model, 1);
}

fn load_model_restores_weights_and_state(backend: &Backend) {
    let tensors: [NamedShape; 3] = [("w", &[3, 100_001]), ("w.data", &[]), ("empty", &[0, 2])];
    let config = backend.config().moments(Moments::Int8).ema(Some(0.9));
    let [mut reference, mut resumed] =
        [(); 2].map(|()| create_model(backend, config, Bf16, &tensors));
    train(&mut reference, 1);
    reference.adam.freeze([reference.params[1]]).unwrap();
    load(&mut resumed, &save(&reference), STRICT).unwrap();
    [&mut reference, &mut resumed].into_iter().for_each(|model| train(model, 1));
    assert!(resumed.bits() == reference.bits());
    assert_eq!((resumed.adam.steps(), resumed.state(1).step_count), (2, 1));
}

/// The file has weights, shapes, a step count, and a frozen tensor whose only state is a remainder.
fn version_2_with_weights_loads(backend: &Backend) {
    let mut reference = create_trained(backend, backend.config(), Bf16);
    reference.adam.freeze([reference.params[1]]).unwrap();
    reference.adam.reset([reference.params[1]]).unwrap();
    let file = write_temp_file(include_bytes!("../checkpoints/version-2-weights.safetensors"));
    let mut resumed = create_model(backend, backend.config(), Bf16, TENSORS);
    load(&mut resumed, &file, STRICT).unwrap();
    [&mut reference, &mut resumed].into_iter().for_each(|model| train(model, 2));
    assert!(resumed.bits() == reference.bits());
}

fn load_converts_between_weight_dtypes(backend: &Backend) {
    for (from, to) in product(DTYPES, DTYPES) {
        let mut saved = create_trained(backend, backend.config(), from);
        let mut loaded = create_trained(backend, backend.config().lr(0.3), to);
        load(&mut loaded, &save(&saved), STRICT).unwrap();
        [&mut saved, &mut loaded].into_iter().for_each(|model| train(model, 2));
        let (saved, loaded) = (saved.state(0), loaded.state(0));
        assert!((saved.p, saved.m, saved.v) == (loaded.p, loaded.m, loaded.v), "{from} to {to}");
    }
}

fn load_converts_between_moment_formats(backend: &Backend) {
    for (from, to) in product(MOMENT_FORMATS, MOMENT_FORMATS) {
        let config = backend.config().amsgrad(true);
        let mut saved = create_trained(backend, config.moments(from), Bf16);
        let master_weights = from == Moments::F32 || to == Moments::F32;
        let loaded_config = config.moments(to).master_weights(master_weights);
        let mut loaded = create_trained(backend, loaded_config, Bf16);
        load(&mut loaded, &save(&saved), STRICT).unwrap();
        saved.set_default_group(|group| group.moments(to).master_weights(master_weights));
        [&mut saved, &mut loaded].into_iter().for_each(|model| train(model, 2));
        assert!(saved.bits() == loaded.bits(), "{from} to {to}");
    }
}

fn state_only_checkpoint_preserves_master_weights(backend: &Backend) {
    let bf16_model = create_trained(backend, backend.config(), Bf16);
    let file = save_state(&bf16_model.adam);
    let mut f32_model = create_trained(backend, backend.config().lr(0.3), F32);
    f32_model.set_master(0, &bf16_model.state(0).weight).unwrap();
    for _ in 0..2 {
        load(&mut f32_model, &file, STRICT.keep_weights()).unwrap();
        assert_eq!(f32_model.state(0).p, bf16_model.state(0).p);
    }

    f32_model.adam.save(&file).unwrap();
    let mut restored = create_trained(backend, backend.config().lr(0.3), Bf16);
    restored.set_master(0, &f32_model.state(0).p).unwrap();
    restored.adam.load(&file).unwrap();
    assert_eq!(restored.state(0).bits(), bf16_model.state(0).bits());
}

fn out_of_range_value_is_rejected(backend: &Backend) {
    let mut saved = create_trained(backend, backend.config().lr(0.3), F32);
    saved.set_master(1, &[0.0, 7e4, 0.0]).unwrap();
    let mut f16_model = create_trained(backend, backend.config(), F16);
    assert_rejected(&mut f16_model, "`b` cannot be converted", |m| load(m, &save(&saved), STRICT));
}

fn shape_mismatch_is_rejected(backend: &Backend) {
    let create =
        |shape| create_model(backend, backend.config(), F32, &[("t0", shape), ("t1", &[1])]);
    let [mut saved, mut transposed] = [&[4, 6][..], &[6, 4]].map(create);
    train(&mut saved, 1);
    let file = save(&saved);
    let expected = "`t0` has the shape [4, 6] in the file, but [6, 4] in the optimizer";
    assert_rejected(&mut transposed, expected, |m| m.adam.load_with(&file, STRICT.partial()));

    let loaded = load(&mut transposed, &file, STRICT.skip_other_shapes()).unwrap();
    assert_eq!([loaded.fresh, loaded.unused], [["t0"]; 2]);
    assert_eq!([transposed.state(0).step_count, transposed.state(1).step_count], [0, 1]);
    load(&mut Model::ones(backend, backend.config(), &[24, 1]), &file, STRICT).unwrap();
}

fn partial_load_lists_unmatched_tensors(backend: &Backend) {
    let saved = create_trained(backend, backend.config(), Bf16);
    let mut other =
        create_model(backend, backend.config(), Bf16, &[("head", &[2]), ("w", &[4, 60])]);
    assert_rejected(&mut other, "`LoadOptions::partial`", |m| load(m, &save(&saved), STRICT));
    let head = other.state(0).p;

    let Loaded { fresh, unused, .. } = load(&mut other, &save(&saved), STRICT.partial()).unwrap();
    assert_eq!([fresh, unused], [["head"], ["b"]]);
    assert_eq!(other.state(1).bits(), saved.state(0).bits());
    let state = other.state(0);
    assert_eq!((state.p, state.m, state.step_count), (head, vec![0.0; 2], 0));
}

fn keep_options_preserves_options(backend: &Backend) {
    let mut saved = create_trained(backend, backend.config().max_grad_norm(1.0), F32);
    saved.adam.freeze([saved.params[0]]).unwrap();
    let config = backend.config().lr(0.3).betas((0.5, 0.5));
    let mut loaded = create_trained(backend, config, F32);
    load(&mut loaded, &save(&saved), STRICT.keep_options()).unwrap();
    assert!(loaded.bits() == saved.bits());
    let adam = &loaded.adam;
    assert_eq!(adam.group(adam.default_group()).unwrap(), &config.group);
    assert_eq!(adam.max_grad_norm(), None);
    assert!(!adam.is_frozen(loaded.params[0]).unwrap());
}

fn keep_options_preserves_dynamic_loss_scale(backend: &Backend) {
    let [saved, mut loaded] = [1024.0, 8.0].map(|init_scale| {
        let scaler = LossScaler { init_scale, ..LossScaler::default() };
        create_trained(backend, backend.config().loss_scale(scaler), F16)
    });
    for (options, scale) in [(STRICT.keep_options(), 8.0), (STRICT, 1024.0)] {
        load(&mut loaded, &save(&saved), options).unwrap();
        assert_eq!(loaded.adam.loss_scale().unwrap(), scale);
    }
}

fn other_file_formats_are_rejected(backend: &Backend) {
    let mut model = create_trained(backend, backend.config(), F32);
    // The leading bytes of a PyTorch zip archive, a GGUF file and a Git LFS pointer.
    for magic in [&b"PK\x03\x04\0\0\x08\x08"[..], b"GGUF\x03\0\0\0", b"version https"] {
        let file = write_temp_file(&[magic, &[0; 100]].concat());
        for call in [load, load_weights] {
            assert_rejected(&mut model, "has no safetensors header", |m| call(m, &file, STRICT));
        }
    }
}

fn only_frozen_weights_may_be_omitted(backend: &Backend) {
    let mut saved = create_trained(backend, backend.config(), F32);
    let mut loaded = create_trained(backend, backend.config().lr(0.3), F32);
    let file = save_state(&saved.adam);
    assert_rejected(&mut loaded, "the file has no weights of `w`", |m| load(m, &file, STRICT));
    let load_without_weights = |model: &mut Model| model.adam.load_model(save(&saved), [], STRICT);
    let expected = "needs them because the file has values for them";
    assert_rejected(&mut loaded, expected, load_without_weights);

    let save_last = |saved: &Model| {
        saved.adam.save_model(&file, saved.borrow_weights().skip(1), &Metadata::new())
    };
    let expected = "tensor `w`: its weights were not passed to this call, which needs them because it is not frozen";
    assert_error_eq(save_last(&saved), expected);
    saved.adam.freeze([saved.params[0]]).unwrap();
    save_last(&saved).unwrap();
    let frozen = loaded.state(0).p;
    load(&mut loaded, &file, STRICT).unwrap();
    assert_eq!([loaded.state(0).p, loaded.state(1).p], [frozen, saved.state(1).p]);
}

/// Writes a weight file with the safetensors crate.
fn write_safetensors(tensors: &[(&str, Dtype, &[usize], &[u8])]) -> NamedTempFile {
    let views = tensors.iter().map(|&(name, dtype, shape, bytes)| {
        (name, TensorView::new(dtype, shape.into(), bytes).unwrap())
    });
    write_temp_file(&safetensors::serialize(views, None).unwrap())
}

fn pretrained_weights_load_by_name(backend: &Backend) {
    let file = write_safetensors(&[
        ("position_ids", Dtype::I64, &[1], &[0; 8]),
        ("embed", Dtype::F32, &[1, 2], bytemuck::cast_slice(&[0.999f32, -0.3])),
        ("gain", Dtype::BF16, &[1], &bf16::ONE.to_le_bytes()),
    ]);
    for dtype in DTYPES {
        let tensors: [NamedShape; 3] = [("tied", &[1, 2]), ("gain", &[1]), ("head", &[1])];
        let mut model = create_model(backend, backend.config(), dtype, &tensors);
        model.adam.add_alias(model.params[0], "embed").unwrap();
        assert_rejected(&mut model, "`position_ids`", |model| load_weights(model, &file, STRICT));
        let head = model.state(2).p;
        let loaded = load_weights(&mut model, &file, STRICT.partial()).unwrap();
        assert_eq!([loaded.fresh, loaded.unused], [["head"], ["position_ids"]]);
        let master_weights = [0, 1, 2].map(|index| model.state(index).p);
        assert_eq!(master_weights, [vec![0.999, -0.3], vec![1.0], head]);
    }

    // Before the first step, the only state in memory and in a checkpoint is the remainder.
    let [mut saved, mut loaded] =
        [(); 2].map(|()| create_model(backend, backend.config(), Bf16, &[("embed", &[1, 2])]));
    load_weights(&mut saved, &file, STRICT.partial()).unwrap();
    let checkpoint = save(&saved);
    assert_eq!(SafeTensors::deserialize(&fs::read(&checkpoint).unwrap()).unwrap().len(), 3);
    load(&mut loaded, &checkpoint, STRICT).unwrap();
    assert_eq!(loaded.state(0).p, [0.999, -0.3]);
}

fn weight_file_without_matching_names_is_rejected(backend: &Backend) {
    let mut model = create_model(backend, backend.config(), F32, &[("w", &[1]), ("b", &[1])]);
    let write_tensor = |name| write_safetensors(&[(name, Dtype::F32, &[1], &[0; 4])]);
    for (file, expected) in [
        (write_tensor("bert.b"), "such as `bert.b`, and the optimizer has names such as `b`"),
        (write_safetensors(&[]), "the file has no tensors"),
    ] {
        assert_rejected(&mut model, expected, |model| load_weights(model, &file, STRICT.partial()));
    }
    let loaded = load_weights(&mut model, &write_tensor("b"), STRICT.partial()).unwrap();
    assert_eq!(loaded.fresh, ["w"]);
}

fn invalid_weight_file_is_rejected(backend: &Backend) {
    let mut model = create_model(backend, backend.config(), F16, &[("a", &[1]), ("b", &[1])]);
    let write_with_b = |dtype, shape, bytes| {
        write_safetensors(&[("a", Dtype::F32, &[1], &[0; 4]), ("b", dtype, shape, bytes)])
    };
    let (large, truncated) = (7e4f32.to_le_bytes(), write_with_b(Dtype::F32, &[1], &[0; 4]));
    let bytes = fs::read(&truncated).unwrap();
    fs::write(&truncated, &bytes[..bytes.len() - 1]).unwrap();
    for (file, expected) in [
        (write_with_b(Dtype::F32, &[1], &large), "`b` cannot be converted: a master weight must"),
        (write_with_b(Dtype::I32, &[1], &large), "`b` cannot be converted: the type is I32"),
        (write_with_b(Dtype::F32, &[1, 1], &[0; 4]), "`b` has the shape [1, 1] in the file"),
        (truncated, "shorter than its header declares"),
        (save(&model), "which `load_model` reads"),
    ] {
        assert_rejected(&mut model, expected, |model| load_weights(model, &file, STRICT));
    }
}

fn export_writes_master_weights_or_ema(backend: &Backend) {
    let mut model = create_trained(backend, backend.config(), Bf16);
    let file = create_temp_file();
    model.adam.add_alias(model.params[0], "tied").unwrap();
    let read_export = |name: &str| {
        let bytes = fs::read(&file).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        let tensor = tensors.tensor(name).unwrap();
        assert_eq!((tensors.len(), tensor.dtype()), (3, Dtype::F32));
        (tensor.shape().to_vec(), bytemuck::pod_collect_to_vec::<_, f32>(tensor.data()))
    };
    model.adam.export_masters(&file, model.borrow_weights()).unwrap();
    let error = model.adam.export_ema(&file, model.borrow_weights()).unwrap_err();
    assert!(error.to_string().starts_with("ema"));
    for name in ["w", "tied"] {
        assert_eq!(read_export(name), (vec![4, 60], model.state(0).p));
    }

    assert_eq!(load_weights(&mut model, &file, STRICT).unwrap().unused, ["tied"]);

    model.set_default_group(|group| group.ema(Some(0.5)));
    model.adam.freeze([model.params[1]]).unwrap();
    train(&mut model, 2);
    model.adam.export_ema(&file, model.borrow_weights()).unwrap();
    assert_ne!(model.state(0).ema, model.state(0).p);
    assert_eq!([read_export("w").1, read_export("b").1], [model.state(0).ema, model.state(1).p]);
}

fn load_updates_16_bit_copy(backend: &Backend) {
    // A tie between two bf16 values: a copy rounds it to even, and a bf16 weight does not.
    let saved = Model::from_values(backend, backend.config(), F32, &[1.0 + 1.0 / 256.0, 0.3]);
    let mut adam = Model::ones(backend, backend.config(), &[2]).adam;
    let mut weight = Buffer::<f32>::zeros(&backend.device, 2).unwrap();
    let mut copy = Buffer::<bf16>::zeros(&backend.device, 2).unwrap();
    let borrowed = adam.param("t0").unwrap().weight_mut(&mut weight).copy_to(&mut copy);
    adam.load_model(save(&saved), [borrowed], STRICT).unwrap();
    assert_eq!(copy.to_vec().unwrap(), [bf16::ONE, bf16::from_f32(0.3)]);
}
