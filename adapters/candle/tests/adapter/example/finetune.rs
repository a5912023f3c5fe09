//! The fine-tuning example.

#[path = "../../../examples/finetune/main.rs"]
pub mod program;

use std::{collections::HashMap, fs, path::Path, process::Command};

use anyhow::Result;
use candle_core::{DType, Device, Tensor, safetensors};
use serde_json::json;
use tempfile::TempDir;

use self::program::model::{Classifier, is_head};
use super::{assert_resumes_identically, make_example_command, parse_losses, run_command};
use crate::support::{read_values, sample_uniform};

crate::tests![
    f16_run_resumes_exactly_after_kills,
    frozen_weights_equal_pretrained_weights,
    downloaded_minilm_trains_and_resumes,
];

fn make_command(model: &Path, options: &str, directory: &Path, device: &Device) -> Result<Command> {
    let mut command = make_example_command("finetune", directory, device)?;
    command.arg("--model").arg(model).args(options.split(' '));
    Ok(command)
}

/// Writes the config, tokenizer and random f32 weights of a tiny BERT whose tokens are letters.
fn write_tiny_model() -> Result<TempDir> {
    let directory = tempfile::tempdir()?;
    let config = json!({
        "vocab_size": 26, "max_position_embeddings": 64, "type_vocab_size": 2, "hidden_size": 16,
        "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "layer_norm_eps": 1e-5,
    });
    let letters: HashMap<_, _> = ('a'..='z').zip(0..).collect();
    let tokenizer = json!({"model": {"type": "BPE", "vocab": letters, "merges": []}});
    fs::write(directory.path().join("config.json"), config.to_string())?;
    fs::write(directory.path().join("tokenizer.json"), tokenizer.to_string())?;

    let (_, vars) = Classifier::new(&serde_json::from_value(config)?, 3, DType::F32, &Device::Cpu)?;
    let mut weights = HashMap::new();
    for (name, var) in vars.data().lock().unwrap().iter().filter(|(name, _)| !is_head(name)) {
        let values = sample_uniform(name.len() as u64, var.elem_count());
        let weight = Tensor::from_vec(values, var.shape(), &Device::Cpu)?;
        weights.insert(name.clone(), weight.affine(0.25, 0.01)?);
    }
    safetensors::save(&weights, directory.path().join("model.safetensors"))?;
    Ok(directory)
}

/// Returns each encoder tensor's maximum absolute difference between the export and `pretrained`.
fn compute_max_diffs(pretrained: &Path, out_dir: &Path) -> Result<Vec<f32>> {
    let before = safetensors::load(pretrained, &Device::Cpu)?;
    let after = safetensors::load(out_dir.join("model.safetensors"), &Device::Cpu)?;
    assert!(read_values(&after["classifier.weight"])?.iter().any(|&weight| weight != 0.0));
    let compute_diff = |(name, after): (&String, &Tensor)| {
        Ok((after - &before[name])?.abs()?.max_all()?.to_scalar()?)
    };
    after.iter().filter(|(name, _)| !is_head(name)).map(compute_diff).collect()
}

fn f16_run_resumes_exactly_after_kills(device: &Device) -> Result<()> {
    let model = write_tiny_model()?;
    let options = "--dtype=f16 --steps=120 --head-steps=20 --save-every=1";
    let kill_steps = [1, 8, 18, 19, 20, 25, 30, 35, 40, 45];
    let command = |out_dir: &Path| make_command(model.path(), options, out_dir, device);
    let (out_dir, _) = assert_resumes_identically(&kill_steps, command)?;
    let diffs = compute_max_diffs(&model.path().join("model.safetensors"), out_dir.path())?;
    assert!(diffs.iter().all(|&diff| diff > 0.0), "{diffs:?}");
    Ok(())
}

fn frozen_weights_equal_pretrained_weights(device: &Device) -> Result<()> {
    let (model, out_dir) = (write_tiny_model()?, tempfile::tempdir()?);
    run_command(make_command(model.path(), "--dtype=f16 --steps=3", out_dir.path(), device)?)?;
    let diffs = compute_max_diffs(&model.path().join("model.safetensors"), out_dir.path())?;
    assert_eq!(diffs, [0.0; 21]);
    Ok(())
}

fn downloaded_minilm_trains_and_resumes(device: &Device) -> Result<()> {
    const MODEL_ID: &str = "sentence-transformers/all-MiniLM-L6-v2";
    let options = "--steps=12 --head-steps=8 --save-every=3 --batch=4";
    let command = |out_dir: &Path| make_command(MODEL_ID.as_ref(), options, out_dir, device);
    let (out_dir, output) = assert_resumes_identically(&[4, 9], command)?;
    assert!(output.contains(r#"new: ["classifier.bias", "classifier.weight"]"#), "{output}");
    // Validation accuracy. Chance level is 1/3.
    let accuracy =
        output.lines().find_map(|line| line.strip_prefix("accuracy after: ")?.parse().ok());
    assert!(accuracy > Some(0.8), "{output}");
    assert!(parse_losses(&output)[11] < 0.5 * parse_losses(&output)[0], "{output}");

    // The encoder takes four steps at a learning rate of 5e-5. One at the head's would move it by 1e-2.
    let pretrained =
        out_dir.path().join("sentence-transformers--all-MiniLM-L6-v2--model.safetensors");
    let diffs = compute_max_diffs(&pretrained, out_dir.path())?;
    assert_eq!(diffs.len(), 101);
    assert!(diffs.iter().all(|&diff| diff > 0.0 && diff < 3e-4), "{diffs:?}");
    Ok(())
}
