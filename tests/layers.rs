//! Checks that each top-level module imports only from the modules that lib.rs declares after it,
//! and that sibling modules have no import cycle.

use std::{collections::BTreeMap, fs, path::Path};

const SOURCE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

/// Returns the code of the file `path`, or of all files under it, without comment lines.
fn read_code(path: &Path) -> String {
    if path.is_dir() {
        return path.read_dir().unwrap().map(|entry| read_code(&entry.unwrap().path())).collect();
    }
    if path.extension().is_none_or(|extension| extension != "rs") {
        return String::new();
    }
    let source = fs::read_to_string(path).unwrap();
    source.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect()
}

/// If `code` starts with a `{...}` group, returns the code from the start of each of its paths.
fn expand_group(code: &str) -> Vec<&str> {
    if !code.starts_with('{') {
        return vec![code];
    }
    let (mut paths, mut depth) = (Vec::new(), 0);
    for (offset, character) in code.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        match (depth, character) {
            (0, _) => break,
            (1, '{' | ',') => paths.push(code[offset + 1..].trim_start()),
            _ => {}
        }
    }
    paths
}

/// Returns the next segment of each path in `code` that starts with `prefix`, such as `crate::gpu::`.
fn find_imports<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let mut segments = prefix.split_inclusive("::");
    let mut paths: Vec<_> =
        code.split(segments.next().unwrap()).skip(1).flat_map(expand_group).collect();
    for segment in segments {
        let suffixes = paths.into_iter().filter_map(|path| path.strip_prefix(segment));
        paths = suffixes.flat_map(expand_group).collect();
    }
    let is_separator = |character: char| !character.is_alphanumeric() && character != '_';
    let imports = paths.into_iter().filter_map(|path| path.split(is_separator).next());
    imports.filter(|import| !import.is_empty()).collect()
}

/// Checks the modules in `directory`, whose paths start with `prefix`, and all their descendants.
fn assert_no_cycle(directory: &Path, prefix: &str) {
    let mut imports = BTreeMap::new();
    for path in directory.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let root_code = read_code(&if path.is_dir() { path.join("mod.rs") } else { path.clone() });
        let code = read_code(&path);
        let siblings = [find_imports(&root_code, "super::"), find_imports(&code, prefix)].concat();
        let siblings = siblings.into_iter().filter(|&sibling| sibling != name).map(String::from);
        imports.insert(name.clone(), siblings.collect::<Vec<_>>());
        if path.is_dir() {
            assert_no_cycle(&path, &format!("{prefix}{name}::"));
        }
    }
    // A topological sort: remove each module that imports none of the remaining ones.
    while let Some((name, _)) =
        imports.iter().find(|(_, names)| !names.iter().any(|name| imports.contains_key(name)))
    {
        imports.remove(&name.clone());
    }
    assert!(imports.is_empty(), "the modules of `{prefix}` have an import cycle: {imports:#?}");
}

#[test]
fn find_imports_expands_nested_groups() {
    let code = "use crate::{a::{b, c}, d,\n}; crate::e::f();";
    assert_eq!(find_imports(code, "crate::"), ["a", "d", "e"]);
    assert_eq!(find_imports(code, "crate::a::"), ["b", "c"]);
}

#[test]
fn no_module_imports_from_a_higher_layer() {
    let source_directory = Path::new(SOURCE_DIRECTORY);
    let root = read_code(&source_directory.join("lib.rs"));
    let layers: Vec<_> = root
        .lines()
        .filter_map(|line| line.trim_prefix("pub ").strip_prefix("mod ")?.strip_suffix(';'))
        .collect();
    assert!(layers.contains(&"optimizer"), "lib.rs was not parsed: {layers:?}");

    for (index, layer) in layers.iter().enumerate() {
        let path = source_directory.join(layer);
        let code = read_code(&if path.is_dir() { path } else { path.with_extension("rs") });
        for import in find_imports(&code, "crate::") {
            // A re-export of the crate root also fails, since it would hide its layer.
            assert!(
                layers[index..].contains(&import),
                "`{layer}` imports `crate::{import}`, which is not a lower layer"
            );
        }
    }
}

#[test]
fn sibling_modules_have_no_import_cycle() {
    assert_no_cycle(Path::new(SOURCE_DIRECTORY), "crate::");
}
