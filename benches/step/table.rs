//! Tables that print each row as soon as it is measured.

use crate::case::Case;
use crate::workload::get_cli_name;

/// Two label columns, `N` value columns, and the target's status.
pub struct Table<const N: usize> {
    /// Printed with the first row, so that a table without rows prints nothing.
    title: Option<&'static str>,
    columns: [&'static str; N],
}

impl<const N: usize> Table<N> {
    pub fn new(title: &'static str, columns: [&'static str; N]) -> Self {
        Self { title: Some(title), columns }
    }

    pub fn print_row(&mut self, (workload, row): Case, cells: [String; N], status: &str) {
        if let Some(title) = self.title.take() {
            println!("\n{title}");
            self.print_line("workload", "row", self.columns.map(String::from), "target");
        }
        self.print_line(&get_cli_name(workload), &get_cli_name(row), cells, status);
    }

    fn print_line(&self, workload: &str, row: &str, cells: [String; N], status: &str) {
        let pad = |(cell, column): (&String, &str)| format!("  {cell:>0$}", column.len().max(9));
        let cells: String = cells.iter().zip(self.columns).map(pad).collect();
        println!("{}", format!("{workload:<9}{row:<12}{cells}  {status}").trim_end());
    }
}

pub fn format_duration(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{seconds:.2} s"),
        1e-3.. => format!("{:.2} ms", seconds * 1e3),
        1e-6.. => format!("{:.1} us", seconds * 1e6),
        _ => format!("{:.2} ns", seconds * 1e9),
    }
}

pub fn format_bandwidth(bytes: usize, seconds: f64) -> String {
    format!("{:.1}", bytes as f64 / seconds / 1e9)
}

pub fn format_percent(ratio: f64) -> String {
    format!("{:.0}%", 100.0 * ratio)
}

pub fn format_mib(bytes: usize) -> String {
    format!("{:.2} MiB", bytes as f64 / f64::from(1 << 20))
}
