//! The tensor lengths of each workload, from the list that all benchmarks share.

use clap::ValueEnum;

/// A list of tensors.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Workload {
    /// GPT-2 small: 148 tensors, 124M elements
    Gpt2,
    /// TinyLlama: 201 tensors, 1.1B elements
    Llama,
    /// 448 tensors of 16,384
    Lora,
    /// 2,000 tensors of 768
    Tiny,
    /// An MLP for MNIST: 6 tensors, 235K elements
    Mlp,
    /// 512 tensors of odd lengths from 1 to a million, about 40M elements
    Odd,
    /// One tensor of 100M elements
    Huge,
    /// 2,000 tensors of 32, which isolate the per-tensor overhead
    Micro,
}

impl Workload {
    /// The length of each tensor.
    pub fn lengths(self) -> Vec<usize> {
        let name = get_cli_name(self);
        let parse_number = |text: &str| text.parse::<usize>().expect("workloads.txt holds numbers");
        let mut lengths = Vec::new();
        for line in include_str!("../workloads.txt").lines() {
            let mut fields = line.split_whitespace();
            if fields.next() == Some(&name) {
                let numbers = Vec::from_iter(
                    fields.map(|field| field.split('*').map(parse_number).product::<usize>()),
                );
                lengths.extend(numbers[1..].repeat(numbers[0]));
            }
        }
        lengths
    }
}

/// Scales `lengths` down until the mock driver can step it quickly.
pub fn shrink_for_dry_run(mut lengths: Vec<usize>) -> Vec<usize> {
    lengths.truncate(12);
    let divisor = lengths.iter().sum::<usize>().div_ceil(1 << 14);
    lengths.iter().map(|len| len.div_ceil(divisor)).collect()
}

/// The name of `value` on the command line.
pub fn get_cli_name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no variant is skipped").get_name().into()
}
