//! Parses lists of GPU architectures, in the notations of nvcc and PyTorch.

use std::{collections::BTreeSet, fmt};

use anyhow::{Context, Result, ensure};

/// SASS also runs on later minor versions of the same major compute capability.
const DEFAULT_ARCHS: [u32; 8] = [60, 70, 75, 80, 90, 100, 110, 120];

/// The family names that `TORCH_CUDA_ARCH_LIST` accepts.
const FAMILIES: [(&str, &[u32]); 7] = [
    ("pascal", &[60]),
    ("volta", &[70]),
    ("turing", &[75]),
    ("ampere", &[80, 86]),
    ("ada", &[89]),
    ("hopper", &[90]),
    ("blackwell", &[100, 120]),
];

/// A compute capability such as 90, with the suffix `a` (architecture-specific) or `f` (family-specific).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Arch(u32, Option<char>);

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.0, String::from_iter(self.1))
    }
}

/// The architectures for which nvcc generates SASS and PTX.
#[derive(Default)]
pub struct Targets {
    sass: BTreeSet<Arch>,
    ptx: BTreeSet<Arch>,
}

/// Splits `list` at semicolons, commas and whitespace.
pub fn split_entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(|c: char| c == ';' || c == ',' || c.is_whitespace()).filter(|s| !s.is_empty())
}

impl Targets {
    /// The default architectures that are among the `supported` compute capabilities.
    pub fn default_for(supported: &[u32]) -> Result<Self> {
        let numbers = DEFAULT_ARCHS.into_iter().filter(|number| supported.contains(number));
        let sass = numbers.map(|number| Arch(number, None)).collect();
        Self { sass, ..Self::default() }.with_newest_ptx()
    }

    /// Parses `list`. An entry that is malformed or not `supported` is an error.
    pub fn parse(list: &str, supported: &[u32]) -> Result<Self> {
        let mut targets = Self::default();
        split_entries(list).try_for_each(|entry| targets.add_entry(entry, supported))?;
        targets.with_newest_ptx()
    }

    /// Parses a list that was written for torch, possibly for another toolkit. Also returns the entries
    /// that are malformed or not fully `supported`. If no architecture remains, uses the defaults.
    pub fn parse_leniently<'a>(list: &'a str, supported: &[u32]) -> Result<(Self, Vec<&'a str>)> {
        let mut targets = Self::default();
        let ignored = split_entries(list)
            .filter(|entry| targets.add_entry(entry, supported).is_err())
            .collect();
        Ok((targets.with_newest_ptx().or_else(|_| Self::default_for(supported))?, ignored))
    }

    /// Adds the `supported` architectures of `entry`, and fails if it has any others.
    fn add_entry(&mut self, entry: &str, supported: &[u32]) -> Result<()> {
        let lowercase = entry.to_ascii_lowercase();
        let name = lowercase.strip_suffix("+ptx").unwrap_or(&lowercase);
        let archs = parse_archs(name).with_context(|| {
            format!("`{entry}` is not an architecture such as 8.0, 9.0a, 9.0+PTX, 90 or sm_90")
        })?;
        let (valid, invalid): (Vec<_>, Vec<_>) =
            archs.into_iter().partition(|arch| supported.contains(&arch.0));
        self.sass.extend(&valid);
        if name != lowercase || name.starts_with("compute_") {
            self.ptx.extend(&valid);
        }
        ensure!(invalid.is_empty(), "`{entry}` is not among nvcc's targets {supported:?}");
        Ok(())
    }

    /// PTX lets the driver JIT-compile for a GPU that is newer than every listed one.
    fn with_newest_ptx(mut self) -> Result<Self> {
        let newest = self.sass.last().context("the list has no architecture")?;
        self.ptx.insert(Arch(newest.0, None));
        Ok(self)
    }

    pub fn to_gencode_flags(&self) -> Vec<String> {
        self.iter_codes()
            .map(|(arch, code)| format!("-gencode=arch=compute_{arch},code={code}"))
            .collect()
    }

    fn iter_codes(&self) -> impl Iterator<Item = (&Arch, String)> {
        let sass = self.sass.iter().map(|arch| (arch, format!("sm_{arch}")));
        sass.chain(self.ptx.iter().map(|arch| (arch, format!("compute_{arch}"))))
    }
}

impl fmt::Display for Targets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter_codes().map(|(_, code)| code).collect::<Vec<_>>().join(" "))
    }
}

fn parse_archs(name: &str) -> Option<Vec<Arch>> {
    if let Some((_, numbers)) = FAMILIES.iter().find(|(family, _)| *family == name) {
        return Some(numbers.iter().map(|&number| Arch(number, None)).collect());
    }
    let name = ["sm_", "sm", "compute_"]
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix))
        .unwrap_or(name);
    let suffix = name.chars().last().filter(|c| matches!(c, 'a' | 'f'));
    let number = &name[..name.len() - usize::from(suffix.is_some())];
    let digits = match number.split_once('.') {
        Some((major, minor)) if minor.len() == 1 => format!("{major}{minor}"),
        _ => number.to_owned(),
    };
    let is_well_formed = digits.len() >= 2 && digits.bytes().all(|b| b.is_ascii_digit());
    Some(vec![Arch(digits.parse().ok().filter(|_| is_well_formed)?, suffix)])
}
