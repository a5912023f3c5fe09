//! Replaces a file atomically, by renaming a temporary file in the same directory.
//!
//! A save that is killed leaves its temporary file, which may be as large as the checkpoint. A
//! running save holds a lock on its temporary file, so the next save into that directory can
//! identify orphaned ones and remove them. The `atomic-write-file` crate does not do that, replaces
//! symbolic links and FIFOs, and does not build for wasm32-unknown-unknown.

use std::fs::{self, File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
#[cfg(unix)]
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{self, Path, PathBuf};
use std::time::Duration;

const TEMPORARY_PREFIX: &str = ".fused-adam-draft-";

/// A temporary file that has not been modified for this long is orphaned, whichever host created it.
const STALE_AGE: Duration = Duration::from_secs(3600);

/// The new contents of a file. Dropping it without [`commit`](Self::commit) keeps the old contents.
pub struct AtomicFile {
    file: File,
    temporary_path: PathBuf,
    target: PathBuf,
}

impl AtomicFile {
    pub fn new(path: &Path) -> io::Result<Self> {
        // Otherwise only the final rename would report this.
        if path.to_string_lossy().ends_with(path::is_separator) {
            return Err(ErrorKind::IsADirectory.into());
        }
        let old = match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            metadata => Some(metadata?),
        };
        old.as_ref().map_or(Ok(()), check_regular)?;
        // A symbolic link loop has failed above. The last link may be dangling.
        let mut target = path::absolute(path)?;
        while let Ok(link) = target.read_link() {
            target = parent_directory(&target).join(link);
        }

        let prefix = get_host_prefix();
        remove_orphans(parent_directory(&target), &prefix);
        let temporary_path =
            target.with_file_name(format!("{prefix}{:x}", RandomState::new().hash_one(())));
        let mut options = File::options();
        // Keep the temporary file private until it has the old file's permissions.
        #[cfg(unix)]
        options.mode(if old.is_some() { 0o600 } else { 0o666 });
        let file = options.write(true).create_new(true).open(&temporary_path)?;
        // On a file system without locks, no other save can lock and remove this file either.
        let _ = file.lock();
        // Only root can change the owner, and some file systems have no permissions. In either case
        // the file stays private, so failures are ignored.
        if let Some(old) = old {
            #[cfg(unix)]
            let _ = (fchown(&file, None, Some(old.gid())), fchown(&file, Some(old.uid()), None));
            let _ = file.set_permissions(old.permissions());
        }
        Ok(Self { file, temporary_path, target })
    }

    /// The new contents are on disk when this returns.
    pub fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.temporary_path, &self.target)?;
        if cfg!(unix) { File::open(parent_directory(&self.target))?.sync_all() } else { Ok(()) }
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        // After a commit there is no file of this name.
        let _ = fs::remove_file(&self.temporary_path);
    }
}

/// Rejects a directory, a FIFO, a device and any other special file.
pub fn check_regular(file: &Metadata) -> io::Result<()> {
    match file.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(ErrorKind::IsADirectory.into()),
        _ => Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file")),
    }
}

fn parent_directory(absolute: &Path) -> &Path {
    absolute.parent().unwrap_or(absolute)
}

/// On some network file systems a lock is local to one host. So on Linux, the name of a temporary
/// file includes a hash of the host's boot ID.
fn get_host_prefix() -> String {
    let boot_id = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{TEMPORARY_PREFIX}{:x}-", xxhash_rust::xxh3::xxh3_64(&boot_id))
}

/// Best-effort cleanup: it skips any file that it cannot read or remove.
fn remove_orphans(directory: &Path, host_prefix: &str) {
    let remove_if_orphaned = |entry: &fs::DirEntry| -> io::Result<()> {
        let metadata = entry.metadata()?;
        check_regular(&metadata)?;
        let is_local = entry.file_name().to_string_lossy().starts_with(host_prefix);
        // An empty file may belong to a save that has not locked it yet.
        if is_local && metadata.len() > 0
            || metadata.modified()?.elapsed().is_ok_and(|age| age > STALE_AGE)
        {
            File::options().write(true).open(entry.path())?.try_lock()?;
            fs::remove_file(entry.path())?;
        }
        Ok(())
    };
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(TEMPORARY_PREFIX) {
            let _ = remove_if_orphaned(&entry);
        }
    }
}
