//! The effects of a save on the destination file and its directory.
#![cfg(unix)]

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{FileTypeExt, PermissionsExt, symlink},
    path::Path,
    process::Command,
    thread,
    time::SystemTime,
};

use fused_adam::{Adam, Config, Device};
use tempfile::tempdir;

fn create_optimizer() -> Adam {
    Adam::new(&Device::cpu(), Config::default()).unwrap()
}

fn get_mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o7777
}

fn list_file_names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn save_follows_symlinks_and_preserves_mode() {
    let directory = tempdir().unwrap();
    let path = |name| directory.path().join(name);
    fs::create_dir(path("runs")).unwrap();
    symlink("runs/latest", path("link")).unwrap();
    symlink("target", path("runs/latest")).unwrap();

    // The first save creates the target with the default mode of a new file.
    create_optimizer().save(path("link")).unwrap();
    File::create(path("reference")).unwrap();
    assert_eq!(get_mode(&path("runs/target")), get_mode(&path("reference")));
    for expected_mode in [0o600, 0o664] {
        fs::write(path("runs/target"), "old").unwrap();
        fs::set_permissions(path("runs/target"), Permissions::from_mode(expected_mode)).unwrap();
        create_optimizer().save(path("link")).unwrap();
        assert!(path("link").is_symlink() && path("runs/latest").is_symlink());
        assert_eq!(get_mode(&path("runs/target")), expected_mode);
        create_optimizer().load(path("runs/target")).unwrap();
    }
    assert_eq!(list_file_names(&path("runs")), ["latest", "target"]);
}

#[test]
fn non_regular_files_are_rejected() {
    let directory = tempdir().unwrap();
    let path = |name| directory.path().join(name);
    assert!(Command::new("mkfifo").arg(path("fifo")).status().unwrap().success());
    symlink("fifo", path("link")).unwrap();
    symlink("loop", path("loop")).unwrap();
    fs::create_dir(path("directory")).unwrap();
    let mut adam = create_optimizer();
    for (name, expected) in [
        ("fifo", "not a regular file"),
        ("link", "not a regular file"),
        ("loop", "symbolic links"),
        ("directory", "is a directory"),
    ] {
        for error in [adam.save(path(name)).unwrap_err(), adam.load(path(name)).unwrap_err()] {
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
    assert!(adam.save(path("new/")).unwrap_err().to_string().ends_with("is a directory"));
    assert!(path("fifo").metadata().unwrap().file_type().is_fifo());
    assert_eq!(list_file_names(directory.path()), ["directory", "fifo", "link", "loop"]);
}

#[test]
fn temporary_file_of_another_host_is_removed_only_when_stale() {
    let directory = tempdir().unwrap();
    for name in [".fused-adam-draft-0-live", ".fused-adam-draft-0-stale", ".other"] {
        let file = File::create(directory.path().join(name)).unwrap();
        file.set_len(8).unwrap();
        if !name.ends_with("live") {
            file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
    }
    create_optimizer().save(directory.path().join("adam")).unwrap();
    assert_eq!(list_file_names(directory.path()), [".fused-adam-draft-0-live", ".other", "adam"]);
}

#[test]
fn concurrent_saves_keep_each_others_temporary_files() {
    let directory = tempdir().unwrap();
    thread::scope(|scope| {
        for name in ["a", "b", "c"] {
            let path = directory.path().join(name);
            scope.spawn(move || (0..100).for_each(|_| create_optimizer().save(&path).unwrap()));
        }
    });
    assert_eq!(list_file_names(directory.path()), ["a", "b", "c"]);
}
