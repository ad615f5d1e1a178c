//! Who may import whom among the folders of `src`. docs/architecture.md says what each is for.

use std::fs;
use std::path::{Path, PathBuf};

const BELOW_INSTANCE: &str = "base types store agent audit workspace vm network";

/// The paths that the code in `folder` may name, besides its own.
fn allowed(folder: &str) -> String {
    match folder {
        "base" => String::new(),
        "types" => "base".into(),
        "store" | "agent" => "base types".into(),
        "audit" => "base types agent".into(),
        "workspace" | "vm" => "base types store agent".into(),
        "network" => "base types store agent audit".into(),
        "instance" => BELOW_INSTANCE.into(),
        "supervisor" => format!("{BELOW_INSTANCE} instance"),
        "handle" => format!("{BELOW_INSTANCE} instance supervisor::wire supervisor::folder"),
        "build" => format!("{BELOW_INSTANCE} instance"),
        "admin" | "emulated" | "testing" => format!("{BELOW_INSTANCE} instance supervisor handle build"),
        _ => panic!("give the folder {folder} a row in this table"),
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn files(path: PathBuf) -> Vec<PathBuf> {
    if path.is_dir() { entries(&path).into_iter().flat_map(files).collect() } else { vec![path] }
}

#[test]
fn each_folder_imports_only_from_those_below_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (folders, mut loose): (Vec<_>, Vec<_>) = entries(&source).into_iter().partition(|path| path.is_dir());
    loose.sort();
    assert_eq!(loose, ["entry.rs", "lib.rs"].map(|name| source.join(name)));

    for folder in &folders {
        let name = folder.file_name().unwrap().to_str().unwrap();
        let allowed = format!("{name} {}", allowed(name));
        for file in files(folder.clone()) {
            // This many steps up lead to lib.rs, and so past the table.
            let depth = file.strip_prefix(&source).unwrap().iter().count() - usize::from(file.ends_with("mod.rs"));
            let to_the_root = format!("use {}", "super::".repeat(depth));
            for line in fs::read_to_string(&file).unwrap().lines().filter(|line| !line.trim().starts_with("//")) {
                let is_allowed = |path: &str| allowed.split_whitespace().any(|prefix| path.starts_with(prefix));
                let keeps_the_rule = line.split("crate::").skip(1).all(is_allowed) && !line.starts_with(&to_the_root);
                assert!(keeps_the_rule, "{} may import only from: {allowed}\n{line}", file.display());
            }
        }
    }
}
