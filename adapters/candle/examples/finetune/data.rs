//! Loads labeled sentences, and batches their tokens.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, iter};

use anyhow::{Context, Error, Result, ensure};
use candle_core::{Device, Tensor};
use tokenizers::{Tokenizer, TruncationParams};
use xxhash_rust::xxh3::xxh3_64;

/// Every `n`th sentence is held out for validation. `n` is at least `MIN_VALIDATION_INTERVAL`, and large
/// enough that they fit in one batch of `MAX_VALIDATION_SIZE`.
const MIN_VALIDATION_INTERVAL: usize = 4;
const MAX_VALIDATION_SIZE: usize = 64;
/// Longer sentences are truncated.
const MAX_TOKENS: usize = 128;

pub struct Batch {
    pub tokens: Tensor,
    /// The attention mask: 1 for a token, and 0 for padding.
    pub mask: Tensor,
    pub labels: Tensor,
}

struct Sentence {
    tokens: Vec<u32>,
    label: u32,
}

pub struct Dataset {
    /// The hash of the file's contents.
    pub hash: u64,
    pub class_count: usize,
    training: Vec<Sentence>,
    validation: Vec<Sentence>,
    device: Device,
}

impl Dataset {
    /// Each line of `file` is a label, a tab and a sentence. Labels are numbered in sorted order.
    pub fn new(file: Option<&Path>, tokenizer: &Path, device: &Device) -> Result<Self> {
        let read_error = |path: &Path| format!("cannot read {}", path.display());
        let text = match file {
            Some(file) => fs::read_to_string(file).with_context(|| read_error(file))?,
            None => include_str!("sentences.tsv").into(),
        };
        let mut tokenizer = Tokenizer::from_file(tokenizer)
            .map_err(Error::from_boxed)
            .with_context(|| read_error(tokenizer))?;
        let truncation = Some(TruncationParams { max_length: MAX_TOKENS, ..Default::default() });
        tokenizer.with_padding(None).with_truncation(truncation).map_err(Error::from_boxed)?;

        let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
        let pairs = lines.filter(|(line, _)| !line.trim().is_empty()).map(|(line, number)| {
            line.split_once('\t').with_context(|| format!("line {number} of --data has no tab"))
        });
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        let classes: BTreeSet<_> = pairs.iter().map(|&(label, _)| label).collect();
        let (class_count, len) = (classes.len(), pairs.len());
        ensure!(
            class_count > 1 && len >= MIN_VALIDATION_INTERVAL,
            "--data must have at least 2 classes and {MIN_VALIDATION_INTERVAL} sentences, but has \
             {class_count} and {len}"
        );

        let (mut training, mut validation) = (Vec::new(), Vec::new());
        let interval = MIN_VALIDATION_INTERVAL.max(len.div_ceil(MAX_VALIDATION_SIZE));
        for ((label, text), number) in pairs.into_iter().zip(1..) {
            let tokens = tokenizer.encode(text, true).map_err(Error::from_boxed)?.get_ids().into();
            let sentence = Sentence { tokens, label: classes.range(..label).count() as u32 };
            if number % interval == 0 { &mut validation } else { &mut training }.push(sentence);
        }
        let hash = xxh3_64(text.as_bytes());
        Ok(Self { hash, class_count, training, validation, device: device.clone() })
    }

    pub fn validation_batch(&self) -> Result<Batch> {
        self.collate(&Vec::from_iter(&self.validation))
    }

    /// Seeds the RNG with `step`, so that a checkpoint needs no data loader state.
    pub fn sample_batches(&self, step: u64, size: usize) -> impl Iterator<Item = Result<Batch>> {
        let mut rng = fastrand::Rng::with_seed(step);
        let mut sample = move || &self.training[rng.usize(..self.training.len())];
        iter::repeat_with(move || self.collate(&Vec::from_fn(size, |_| sample())))
    }

    fn collate(&self, sentences: &[&Sentence]) -> Result<Batch> {
        let max_len = sentences.iter().map(|sentence| sentence.tokens.len()).max().unwrap_or(0);
        let pad_rows = |map_token: fn(u32) -> u32| {
            let rows = sentences.iter().flat_map(|Sentence { tokens, .. }| {
                tokens.iter().copied().map(map_token).chain(iter::repeat(0)).take(max_len)
            });
            Tensor::from_vec(rows.collect(), (sentences.len(), max_len), &self.device)
        };
        let labels = Tensor::from_iter(sentences.iter().map(|s| s.label), &self.device)?;
        Ok(Batch { tokens: pad_rows(|token| token)?, mask: pad_rows(|_| 1)?, labels })
    }
}
