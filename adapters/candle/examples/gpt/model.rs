//! A small byte-level GPT whose output layer is tied to its token embedding.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::{Embedding, Func, Init, Linear, VarBuilder, VarMap, embedding, linear, loss, ops};

const VOCAB_SIZE: usize = 256;
const HEAD_DIM: usize = 32;

pub struct Gpt {
    tokens: Embedding,
    positions: Tensor,
    blocks: Vec<Block>,
    norm: Func<'static>,
    /// The additive causal mask: -inf where a position would attend to a later one.
    mask: Tensor,
}

impl Gpt {
    /// Returns a model and its variables. The initialization is deterministic.
    pub fn new(
        layers: usize,
        heads: usize,
        context: usize,
        device: &Device,
    ) -> Result<(Self, VarMap)> {
        let vars = VarMap::new();
        let vb = VarBuilder::from_varmap(&vars, DType::F32, device);
        let width = heads * HEAD_DIM;
        let blocks = (0..layers).map(|layer| Block::new(width, vb.pp("blocks").pp(layer)));
        let mask_value = |i| if i % context > i / context { f32::NEG_INFINITY } else { 0.0 };
        let mask = (0..context * context).map(mask_value).collect();
        let model = Self {
            tokens: embedding(VOCAB_SIZE, width, vb.pp("tokens"))?,
            positions: vb.get((context, width), "positions")?,
            blocks: blocks.collect::<Result<_>>()?,
            norm: layer_norm(width, vb.pp("norm"))?,
            mask: Tensor::from_vec(mask, (context, context), device)?,
        };
        initialize_weights(&vars)?;
        Ok((model, vars))
    }

    /// Returns the mean next-byte cross-entropy. Each row of `sequences` has the context length plus
    /// one.
    pub fn loss(&self, sequences: &Tensor) -> Result<Tensor> {
        let context = sequences.dim(1)? - 1;
        let inputs = sequences.narrow(1, 0, context)?.contiguous()?;
        let mut x = self.tokens.forward(&inputs)?.broadcast_add(&self.positions)?;
        for block in &self.blocks {
            x = block.forward(&x, &self.mask)?;
        }
        let logits =
            self.norm.forward(&x)?.flatten_to(1)?.matmul(&self.tokens.embeddings().t()?)?;
        loss::cross_entropy(&logits, &sequences.narrow(1, 1, context)?.flatten_all()?)
    }
}

/// GPT-2's initialization, but from a uniform distribution. candle's CPU RNG cannot be seeded.
fn initialize_weights(vars: &VarMap) -> Result<()> {
    const STD_DEV: f32 = 0.02;
    let vars = vars.data().lock().expect("the lock is not poisoned");
    let mut vars: Vec<_> = vars.iter().collect();
    vars.sort_by_key(|&(name, _)| name);
    let mut rng = fastrand::Rng::with_seed(0);
    for (name, var) in vars {
        if name.ends_with(".bias") {
            var.set(&var.zeros_like()?)?;
        } else if var.rank() == 2 {
            let values = (0..var.elem_count()).map(|_| (rng.f32() - 0.5) * 12f32.sqrt() * STD_DEV);
            var.set(&Tensor::from_vec(values.collect(), var.shape(), var.device())?)?;
        }
    }
    Ok(())
}

struct Block {
    attention_norm: Func<'static>,
    qkv: Linear,
    attention_out: Linear,
    mlp_norm: Func<'static>,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(width: usize, vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            attention_norm: layer_norm(width, vb.pp("attention_norm"))?,
            qkv: linear(width, 3 * width, vb.pp("qkv"))?,
            attention_out: linear(width, width, vb.pp("attention_out"))?,
            mlp_norm: layer_norm(width, vb.pp("mlp_norm"))?,
            up: linear(width, 4 * width, vb.pp("up"))?,
            down: linear(4 * width, width, vb.pp("down"))?,
        })
    }

    fn forward(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let x = (x + self.attend(&x.apply(&self.attention_norm)?, mask)?)?;
        &x + x.apply(&self.mlp_norm)?.apply(&self.up)?.gelu()?.apply(&self.down)?
    }

    fn attend(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (batch, context, width) = x.dims3()?;
        let qkv = x.apply(&self.qkv)?.reshape((batch, context, 3, width / HEAD_DIM, HEAD_DIM))?;
        let get_projection = |index| qkv.get_on_dim(2, index)?.transpose(1, 2)?.contiguous();
        let (query, key, value) = (get_projection(0)?, get_projection(1)?, get_projection(2)?);
        let scores = (query.matmul(&key.t()?)? / (HEAD_DIM as f64).sqrt())?;
        // `softmax_last_dim` has no backward pass.
        let weights = ops::softmax(&scores.broadcast_add(mask)?, D::Minus1)?;
        weights.matmul(&value)?.transpose(1, 2)?.reshape(x.shape())?.apply(&self.attention_out)
    }
}

/// `candle_nn::LayerNorm` has no backward pass, so no earlier layer would get a gradient.
fn layer_norm(width: usize, vb: VarBuilder) -> Result<Func<'static>> {
    let weight = vb.get_with_hints(width, "weight", Init::Const(1.0))?;
    let bias = vb.get(width, "bias")?;
    Ok(Func::new(move |x| ops::layer_norm_slow(x, &weight, &bias, 1e-5)))
}
