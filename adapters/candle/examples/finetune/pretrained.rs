//! Locates or downloads the files of a pretrained model.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ureq::tls::{RootCerts, TlsConfig};

/// `model` is a directory, or else a Hugging Face Hub ID whose files are cached in `cache_directory`.
pub fn resolve_file(model: &str, file: &str, cache_directory: &Path) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(Path::new(model).join(file));
    }
    let path = cache_directory.join(format!("{}--{file}", model.replace('/', "--")));
    if !path.try_exists()? {
        let url = format!("https://huggingface.co/{model}/resolve/main/{file}");
        let message = || format!("`{model}` is not a directory, and cannot download {url}");
        download_file(&url, &path).with_context(message)?;
    }
    Ok(path)
}

/// Downloads `url` to a temporary file, and atomically renames it to `path`.
fn download_file(url: &str, path: &Path) -> Result<()> {
    println!("downloading {url}");
    let tls_config = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let agent = ureq::Agent::config_builder().tls_config(tls_config).build().new_agent();
    let mut body = agent.get(url).call()?.into_body().into_reader();
    let temporary_path = path.with_extension("part");
    let mut file = File::create(&temporary_path)?;
    io::copy(&mut body, &mut file)?;
    file.sync_all()?;
    Ok(fs::rename(temporary_path, path)?)
}
