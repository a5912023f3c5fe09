//! An MLP that predicts the next byte from the embeddings of the preceding ones, and its gradients.

use ndarray::{Array2, Axis};

/// The number of preceding bytes that a prediction uses.
const CONTEXT_LEN: usize = 12;
const EMBEDDING_DIM: usize = 24;
const HIDDEN_DIM: usize = 256;
const VOCAB_SIZE: usize = 256;

/// The context bytes, followed by the target byte.
pub type Window = [u8; CONTEXT_LEN + 1];

/// The name and shape of each tensor. A bias is a matrix of one row.
pub const SHAPES: [(&str, [usize; 2]); 5] = [
    ("embedding.weight", [VOCAB_SIZE, EMBEDDING_DIM]),
    ("hidden.weight", [CONTEXT_LEN * EMBEDDING_DIM, HIDDEN_DIM]),
    ("hidden.bias", [1, HIDDEN_DIM]),
    ("output.weight", [HIDDEN_DIM, VOCAB_SIZE]),
    ("output.bias", [1, VOCAB_SIZE]),
];

/// Weights or gradients, in the order of [`SHAPES`].
pub type Tensors = [Array2<f32>; SHAPES.len()];

pub fn count_parameters() -> usize {
    SHAPES.iter().map(|(_, [rows, columns])| rows * columns).sum()
}

/// Random weights, scaled so that each layer approximately preserves the variance of its input.
pub fn init_weights(rng: &mut fastrand::Rng) -> Tensors {
    SHAPES.map(|(name, shape)| {
        let bound = match name {
            "embedding.weight" => 1.0,
            _ if name.ends_with(".bias") => 0.0,
            _ => (3.0 / shape[0] as f32).sqrt(),
        };
        Array2::from_shape_simple_fn(shape, || bound * (2.0 * rng.f32() - 1.0))
    })
}

/// The mean cross-entropy of the last bytes of `windows`, in nats.
pub fn compute_loss(weights: &Tensors, windows: &[Window]) -> f64 {
    forward(weights, windows).loss
}

/// Returns the result of [`compute_loss`] and its gradient with respect to each weight.
pub fn compute_loss_and_grads(weights: &Tensors, windows: &[Window]) -> (f64, Tensors) {
    let [embedding, hidden_weight, _, output_weight, _] = weights;
    let Activations { input, hidden, probabilities, loss } = forward(weights, windows);

    let mut d_logits = probabilities;
    for (row, window) in windows.iter().enumerate() {
        d_logits[[row, window[CONTEXT_LEN].into()]] -= 1.0;
    }
    d_logits /= windows.len() as f32;
    let d_hidden = d_logits.dot(&output_weight.t()) * hidden.mapv(|tanh| 1.0 - tanh * tanh);
    let d_input = d_hidden.dot(&hidden_weight.t());

    let mut d_embedding = Array2::zeros(embedding.dim());
    for (window, row) in windows.iter().zip(d_input.rows()) {
        for (&byte, slice) in window.iter().zip(row.exact_chunks(EMBEDDING_DIM)) {
            d_embedding.row_mut(byte.into()).scaled_add(1.0, &slice);
        }
    }
    let sum_rows = |matrix: &Array2<f32>| matrix.sum_axis(Axis(0)).insert_axis(Axis(0));
    let grads = [
        d_embedding,
        input.t().dot(&d_hidden),
        sum_rows(&d_hidden),
        hidden.t().dot(&d_logits),
        sum_rows(&d_logits),
    ];
    (loss, grads)
}

/// The values saved for the backward pass. Each matrix has one row per window.
struct Activations {
    input: Array2<f32>,
    hidden: Array2<f32>,
    probabilities: Array2<f32>,
    loss: f64,
}

fn forward(weights: &Tensors, windows: &[Window]) -> Activations {
    let [embedding, hidden_weight, hidden_bias, output_weight, output_bias] = weights;
    let mut input = Array2::zeros([windows.len(), CONTEXT_LEN * EMBEDDING_DIM]);
    for (window, mut row) in windows.iter().zip(input.rows_mut()) {
        for (&byte, mut slice) in window.iter().zip(row.exact_chunks_mut(EMBEDDING_DIM)) {
            slice.assign(&embedding.row(byte.into()));
        }
    }
    let hidden = (input.dot(hidden_weight) + hidden_bias).mapv_into(f32::tanh);

    // Softmax converts the logits to probabilities in place.
    let mut probabilities = hidden.dot(output_weight) + output_bias;
    let mut total_loss = 0.0;
    for (window, mut row) in windows.iter().zip(probabilities.rows_mut()) {
        let max_logit = row.fold(f32::MIN, |max, &logit| max.max(logit));
        let target = row[usize::from(window[CONTEXT_LEN])] - max_logit;
        row.mapv_inplace(|logit| (logit - max_logit).exp());
        let sum = row.sum();
        row /= sum;
        total_loss += f64::from(sum.ln() - target);
    }
    Activations { input, hidden, probabilities, loss: total_loss / windows.len() as f64 }
}
