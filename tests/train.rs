//! Properties of the `train` example that a decreasing loss does not verify.

#[path = "../examples/train/model.rs"]
mod model;
#[path = "../examples/train/text.rs"]
mod text;

use std::fs;

use anyhow::Result;
use fastrand::Rng;

use crate::{model::Window, text::Text};

#[test]
fn gradients_match_finite_differences() {
    let mut rng = Rng::with_seed(0);
    let mut weights = model::init_weights(&mut rng);
    // Biases are initialized to zero, so perturb the weights to test at a generic point.
    weights.iter_mut().flatten().for_each(|weight| *weight += 0.1 * (rng.f32() - 0.5));
    let windows = Text::built_in().sample_windows(&mut rng, 4);
    let (loss, grads) = model::compute_loss_and_grads(&weights, &windows);
    assert_eq!(loss, model::compute_loss(&weights, &windows));
    assert_eq!(grads.iter().map(|grad| grad.len()).sum::<usize>(), model::count_parameters());

    for (tensor, (grad, (name, _))) in grads.iter().zip(model::SHAPES).enumerate() {
        // Most gradients are zero or tiny, so check the largest as well as some at random.
        let mut elements: Vec<_> = grad.indexed_iter().collect();
        elements.sort_by(|a, b| b.1.abs().total_cmp(&a.1.abs()));
        assert!(elements[0].1.abs() > 0.01, "the gradient of {name} is too small to check");
        rng.shuffle(&mut elements[16..]);
        for &(index, &actual) in &elements[..48] {
            let (original, epsilon) = (weights[tensor][index], 0.01);
            let [above, below, _] = [epsilon, -epsilon, 0.0].map(|delta| {
                weights[tensor][index] = original + delta;
                model::compute_loss(&weights, &windows)
            });
            let expected = (above - below) as f32 / (2.0 * epsilon);
            let error = (actual - expected).abs();
            assert!(error < 1e-4, "{name}{index:?} is {actual}, expected {expected}");
        }
    }
}

#[test]
fn read_error_gives_path_and_cause() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("book.txt");
    let assert_rejected = |cause| {
        let message = Text::read(&path).err().expect("reading must fail").to_string();
        assert!(message.contains("book.txt") && message.contains(cause), "{message}");
    };
    assert_rejected("cannot read");
    fs::write(&path, "")?;
    assert_rejected("empty");
    fs::write(&path, [b'a'; size_of::<Window>() - 1])?;
    assert_rejected("too short");
    Ok(())
}

#[test]
fn single_window_of_arbitrary_bytes_is_accepted() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let window: Window = [0xff; _];
    fs::write(&file, window)?;
    let text = Text::read(file.path())?;
    assert_eq!(text.sample_windows(&mut Rng::with_seed(0), 3), [window; 3]);
    assert_eq!(text.strided_windows(3), [window]);
    Ok(())
}
