//! The table in which an adapter's benchmark compares it with the framework's optimizer.

use crate::timing::SampleSize;

pub const SAMPLE_SIZE: SampleSize = SampleSize { min_seconds: 0.02, max_calls: u32::MAX };

pub fn print_heading(title: &str, framework: &str) {
    println!("\n{title:<40}{framework:>8}, ms{:>12}{:>9}", "fused, ms", "ratio");
}

/// `baseline` and `fused` are in seconds, and `target` is the minimum expected speedup.
pub fn print_row(name: &str, [baseline, fused]: [f64; 2], target: Option<f64>) {
    let ratio = baseline / fused;
    print!("{name:<40}{:>12.3}{:>12.3}{ratio:>8.1}x", baseline * 1e3, fused * 1e3);
    match target {
        Some(target) if ratio >= target => println!("  meets {target}x"),
        Some(target) => println!("  MISSES {target}x"),
        None => println!(),
    }
}
