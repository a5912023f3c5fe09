//! BERT with Hugging Face's variable names and no dropout, and a linear head on the mean-pooled tokens.

use std::fs;
use std::path::Path;

use anyhow::Context;
use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::{Func, Linear, VarBuilder, VarMap, loss, ops};
use serde::Deserialize;

use super::data::Batch;

#[derive(Deserialize)]
pub struct BertConfig {
    vocab_size: usize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    layer_norm_eps: f32,
}

impl BertConfig {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let message = || format!("cannot read a BERT config from {}", path.display());
        serde_json::from_slice(&fs::read(path).with_context(message)?).with_context(message)
    }
}

/// Whether the variable `name` belongs to the classifier head, which pretrained files do not contain.
pub fn is_head(name: &str) -> bool {
    name.starts_with("classifier.")
}

pub struct Classifier {
    words: Tensor,
    positions: Tensor,
    token_types: Tensor,
    norm: Func<'static>,
    layers: Vec<Layer>,
    head: Linear,
}

impl Classifier {
    /// Returns a model and its variables, all zero-initialized, which is suitable for the head.
    pub fn new(
        config: &BertConfig,
        class_count: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<(Self, VarMap)> {
        let vars = VarMap::new();
        let vb = VarBuilder::from_varmap(&vars, dtype, device);
        let get_table =
            |rows, name| vb.pp("embeddings").pp(name).get((rows, config.hidden_size), "weight");
        let layer = |index| Layer::new(config, vb.pp("encoder.layer").pp(index));
        let model = Self {
            words: get_table(config.vocab_size, "word_embeddings")?,
            positions: get_table(config.max_position_embeddings, "position_embeddings")?,
            token_types: get_table(config.type_vocab_size, "token_type_embeddings")?,
            norm: layer_norm(config, vb.pp("embeddings.LayerNorm"))?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            head: linear(config.hidden_size, class_count, vb.pp("classifier"))?,
        };
        Ok((model, vars))
    }

    /// The mean cross-entropy. With `head_only`, the backward pass does not enter the encoder.
    pub fn loss(&self, batch: &Batch, head_only: bool) -> Result<Tensor> {
        let features = self.encode(batch)?;
        let features = if head_only { features.detach() } else { features };
        loss::cross_entropy(&features.apply(&self.head)?.to_dtype(DType::F32)?, &batch.labels)
    }

    /// The fraction of sentences that are classified correctly.
    pub fn accuracy(&self, batch: &Batch) -> Result<f32> {
        let predictions = self.encode(batch)?.apply(&self.head)?.argmax(1)?;
        predictions.eq(&batch.labels)?.to_dtype(DType::F32)?.mean_all()?.to_scalar()
    }

    fn encode(&self, Batch { tokens, mask, .. }: &Batch) -> Result<Tensor> {
        let ((batch_size, seq_len), mask) = (tokens.dims2()?, mask.to_dtype(self.words.dtype())?);
        let words =
            self.words.embedding(&tokens.flatten_all()?)?.reshape((batch_size, seq_len, ()))?;
        let positions =
            self.positions.narrow(0, 0, seq_len)?.broadcast_add(&self.token_types.get(0)?)?;
        let mut x = words.broadcast_add(&positions)?.apply(&self.norm)?;
        // The additive attention mask: -1e4 for padding, which is far below any score and fits in f16.
        let mask_bias = mask.affine(1e4, -1e4)?.reshape((batch_size, 1, 1, seq_len))?;
        for layer in &self.layers {
            x = layer.forward(&x, &mask_bias)?;
        }
        x.broadcast_mul(&mask.unsqueeze(2)?)?.sum(1)?.broadcast_div(&mask.sum_keepdim(1)?)
    }
}

struct Layer {
    heads: usize,
    query: Linear,
    key: Linear,
    value: Linear,
    attention_out: Linear,
    attention_norm: Func<'static>,
    up: Linear,
    down: Linear,
    norm: Func<'static>,
}

impl Layer {
    fn new(config: &BertConfig, vb: VarBuilder) -> Result<Self> {
        let (width, mlp_width) = (config.hidden_size, config.intermediate_size);
        Ok(Self {
            heads: config.num_attention_heads,
            query: linear(width, width, vb.pp("attention.self.query"))?,
            key: linear(width, width, vb.pp("attention.self.key"))?,
            value: linear(width, width, vb.pp("attention.self.value"))?,
            attention_out: linear(width, width, vb.pp("attention.output.dense"))?,
            attention_norm: layer_norm(config, vb.pp("attention.output.LayerNorm"))?,
            up: linear(width, mlp_width, vb.pp("intermediate.dense"))?,
            down: linear(mlp_width, width, vb.pp("output.dense"))?,
            norm: layer_norm(config, vb.pp("output.LayerNorm"))?,
        })
    }

    fn forward(&self, x: &Tensor, mask_bias: &Tensor) -> Result<Tensor> {
        let x = (x + self.attend(x, mask_bias)?)?.apply(&self.attention_norm)?;
        (&x + x.apply(&self.up)?.gelu_erf()?.apply(&self.down)?)?.apply(&self.norm)
    }

    fn attend(&self, x: &Tensor, mask_bias: &Tensor) -> Result<Tensor> {
        let (batch_size, seq_len, width) = x.dims3()?;
        let shape = (batch_size, seq_len, self.heads, ());
        let project = |linear| x.apply(linear)?.reshape(shape)?.transpose(1, 2)?.contiguous();
        let scores = project(&self.query)?.matmul(&project(&self.key)?.t()?)?;
        let scores = (scores / ((width / self.heads) as f64).sqrt())?.broadcast_add(mask_bias)?;
        // `softmax_last_dim` has no backward pass.
        let attended = ops::softmax(&scores, D::Minus1)?.matmul(&project(&self.value)?)?;
        attended.transpose(1, 2)?.reshape(x.shape())?.apply(&self.attention_out)
    }
}

/// Like `candle_nn::linear`, without a random initialization that loading would overwrite.
fn linear(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Linear> {
    Ok(Linear::new(vb.get((outputs, inputs), "weight")?, Some(vb.get(outputs, "bias")?)))
}

/// `candle_nn::LayerNorm` has no backward pass, so no earlier layer would get a gradient.
fn layer_norm(config: &BertConfig, vb: VarBuilder) -> Result<Func<'static>> {
    let (width, eps) = (config.hidden_size, config.layer_norm_eps);
    let (weight, bias) = (vb.get(width, "weight")?, vb.get(width, "bias")?);
    Ok(Func::new(move |x| ops::layer_norm_slow(x, &weight, &bias, eps)))
}
