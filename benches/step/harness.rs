//! The state shared by all sections: the device, the filters and the results.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fused_adam::Device;
use serde_json::Value;

use crate::Args;
use crate::case::{Case, Layout, Row};
use crate::model::Model;
use crate::timing::{SampleSize, Timer};
use crate::workload::{Workload, get_cli_name, shrink_for_dry_run};

const SAMPLE_SIZE: SampleSize = SampleSize { min_seconds: 0.01, max_calls: 1000 };

pub struct Harness<'a> {
    pub device: Device,
    pub timer: Timer,
    args: &'a Args,
    json: Option<File>,
    case_count: usize,
    /// Whether each checked target was met.
    target_results: Vec<bool>,
}

impl<'a> Harness<'a> {
    pub fn new(args: &'a Args, device: Device) -> Result<Self> {
        let timed_device = device.clone();
        let timer = Timer::new(args.timing, SAMPLE_SIZE, move || Ok(timed_device.synchronize()?));
        let create_file = |path: &Path| {
            File::create(path).with_context(|| format!("cannot create {}", path.display()))
        };
        let json = args.json.as_deref().map(create_file).transpose()?;
        Ok(Self { device, timer, args, json, case_count: 0, target_results: Vec::new() })
    }

    /// Returns the cases of `listed` that match the filters and that the device supports.
    pub fn select_cases(&mut self, listed: &[(Workload, &[Row])]) -> Vec<Case> {
        let Args { sections, workload: workloads, row: rows, .. } = self.args;
        // With one section and both filters, their Cartesian product replaces `listed`.
        let product: Vec<_> = workloads.iter().map(|&w| (w, &rows[..])).collect();
        let use_product = sections.len() == 1 && !workloads.is_empty() && !rows.is_empty();
        let listed = if use_product { &product } else { listed };
        let cases = listed.iter().flat_map(|&(w, rows)| rows.iter().map(move |&row| (w, row)));
        let cases: Vec<_> = cases.filter(|&case| self.is_selected(case)).collect();
        self.case_count += cases.len();
        cases
    }

    fn is_selected(&self, (workload, row): Case) -> bool {
        let Args { workload: workloads, row: rows, .. } = self.args;
        let (spec, is_gpu) = (row.spec(), self.device.is_gpu());
        let has_views = !is_gpu || self.device.cuda_stream().is_some();
        let is_supported = (is_gpu || spec.config.group.offload == fused_adam::Offload::None)
            && (has_views || spec.layout != Layout::Unaligned);
        // On a CPU, Llama takes minutes and 40 GB, so it runs only if `--workload` names it.
        let is_default = workloads.is_empty() && (is_gpu || workload != Workload::Llama);
        is_supported
            && (is_default || workloads.contains(&workload))
            && (rows.is_empty() || rows.contains(&row))
    }

    pub fn create_model(&self, (workload, row): Case) -> Result<Model> {
        self.create_sized_model(row, workload.lengths())
    }

    pub fn create_sized_model(&self, row: Row, lengths: Vec<usize>) -> Result<Model> {
        let lengths = if self.timer.dry_run { shrink_for_dry_run(lengths) } else { lengths };
        Model::new(&self.device, row.spec(), lengths)
    }

    /// Records whether `target` was met, and returns the text of the table's status column.
    pub fn check_target(&mut self, target: &str, met: bool) -> String {
        if self.timer.dry_run {
            return format!("{target}: not checked");
        }
        self.target_results.push(met);
        format!("{target}: {}", if met { "met" } else { "MISSED" })
    }

    /// Appends `fields`, plus the workload and row names, to the `--json` file if there is one.
    pub fn write_json(&mut self, (workload, row): Case, mut fields: Value) -> Result<()> {
        if let Some(file) = &mut self.json {
            fields["workload"] = get_cli_name(workload).into();
            fields["row"] = get_cli_name(row).into();
            writeln!(file, "{fields}")?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        ensure!(
            self.case_count > 0,
            "no case in the selected sections matches the device and the filters; to time an \
             unlisted case, pass one section, --workload and --row"
        );
        if !self.target_results.is_empty() {
            let met_count = self.target_results.iter().filter(|&&met| met).count();
            println!("\n{met_count} of {} targets met", self.target_results.len());
        }
        Ok(())
    }
}
