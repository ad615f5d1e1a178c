//! Snapshots of real guests through a real registry. `cli/tests/images` covers what needs no guest.

use crate::harness::{Guest, Home, Scratch};
use crate::oci::{Registry, tool};

/// Writes a root tarball with Python and little else, because the emulator takes minutes to compress the default image.
const PYTHON_ALONE: &str = "tar -ch /usr/bin/python3 $(ldd /usr/bin/python3 | grep -o '/[^ ]*') \
                            /usr/lib/python3.*/{os.py,encodings} \
                            --no-recursion /usr/lib/python3.*/lib-dynload 2>/dev/null";
/// Counts, in its memory alone, how often it was asked.
const COUNTER: &str = r#"
import os
os.mkfifo("/question"); os.mkfifo("/answer")
if os.fork() == 0:
    os.setsid(); os.closerange(0, 3)
    for count in range(1, 100):
        with open("/question") as question: question.read()
        with open("/answer", "w") as answer: answer.write(str(count))
"#;

fn ask(guest: &Guest<'_>) -> String {
    guest.exec(&[], &["python3", "-Sc", "open('/question', 'w').close(); print(open('/answer').read(), end='')"]).ok()
}

#[test]
fn a_pushed_process_goes_on_in_an_empty_store_and_a_second_push_sends_only_the_change() {
    let (home, elsewhere, scratch) = (Home::without_templates(), Home::empty(), Scratch::new());
    let tarball = scratch.file("python.tar", &Home::shared().sh(&[], PYTHON_ALONE).finish().exited(0).stdout);
    home.cinderbox(&["image", "import", &tarball, "python"]).ok();
    let registry = Registry::start(&scratch.path("registry"), &[]);
    let stored = || -> u64 {
        let usage = String::from_utf8(tool("du", &["-sb", &scratch.path("registry/docker")])).unwrap();
        usage.split('\t').next().unwrap().parse().unwrap()
    };

    let original = home.create(&["--image", "python", "--memory", "128M", "--cold"]);
    original.exec(&[], &["python3", "-Sc", COUNTER]).ok();
    let [first, both] = ["1", "2"].map(|count| {
        let reference = format!("{}/counter:{count}", registry.host);
        assert_eq!(ask(&original), count);
        original.save(count);
        home.cinderbox(&["snapshot", "push", count, &reference]).ok();
        elsewhere.cinderbox(&["snapshot", "pull", &reference, count]).ok();
        stored()
    });
    let added = home.json(&["snapshot", "inspect", "2"])["added_bytes"].as_u64().unwrap();
    println!("the first push sent {first} bytes, and the second {} for a change of {added}", both - first);
    assert!(both - first < added.min(first / 4));

    drop((original, registry));
    assert_eq!(ask(&elsewhere.create(&["--from", "1"])), "2");
    assert_eq!(ask(&elsewhere.create(&["--from", "2"])), "3");
}
