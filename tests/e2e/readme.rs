//! The README's examples, as they stand.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::harness::{Scratch, Served};

const README: &str = include_str!("../../README.md");
const JOB: &str = "#!/bin/sh\necho \"${GITHUB_TOKEN:-no token}\" >>done.txt\n";

#[test]
fn the_examples_run() {
    let (Served(home), folder) = (&Served::new(), Scratch::new());
    // A name in the store wins, so no registry is asked.
    let tags = home.root().join("tags");
    symlink(fs::read_link(tags.join("default")).unwrap(), tags.join("python:3.12-slim")).unwrap();
    fs::create_dir(folder.path("project")).unwrap();
    fs::set_permissions(folder.file("project/job.sh", JOB), fs::Permissions::from_mode(0o755)).unwrap();

    let blocks = README.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let examples: String = blocks.filter(|block| block.starts_with("cinderbox ")).collect();
    let images: Vec<_> = examples.split("--image ").skip(1).filter_map(|rest| rest.split(' ').next()).collect();
    assert_eq!(images, ["python:3.12-slim"]);
    let script = format!("set -eo pipefail; cd '{}'\n{examples}", folder.root().display());
    let shell = home.cinderbox(&[]).under(&["bash", "-c", &script]).env("GITHUB_TOKEN", "the-real-token");
    let output = shell.input("echo in a $0; exit\n").ok();

    for expected in ["42\nPython 3.", "in a bash", "+no token\n", "done.txt\njob.sh\n"] {
        assert!(output.contains(expected), "{expected:?} is not in {output:?}");
    }
    let applied = fs::read_to_string(folder.path("project/done.txt")).unwrap();
    assert!(applied.lines().count() == 1 && !applied.contains("no token") && !applied.contains("the-real-token"));
    assert_eq!(home.cinderbox(&["ls", "--json"]).ok().trim(), "[]");
}
