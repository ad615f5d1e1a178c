//! Hundreds of sandboxes at once, most of them stopped.

use std::collections::{BTreeMap, BTreeSet};

use crate::harness::{Home, wait_until};
use crate::{Seeded, setting};

/// One in so many keeps running.
const RUNNING_EVERY: u64 = 10;

#[test]
fn three_hundred_sandboxes_are_all_listed_and_any_of_them_starts() {
    let (home, count) = (Home::with_template(), setting("CINDERBOX_SOAK_SANDBOXES", 300));
    let mut random = Seeded(setting("CINDERBOX_SOAK_SEED", 1));
    let picked: BTreeSet<_> = (0..10).map(|_| format!("box-{}", random.below(count))).collect();
    let (mut states, mut running) = (BTreeMap::new(), Vec::new());
    for index in 0..count {
        let name = format!("box-{index}");
        home.cinderbox(&["create", "--name", &name]).ok();
        if picked.contains(&name) {
            home.cinderbox(&["exec", &name, "sh", "-c", &format!("echo {name} | tee /disk >/dev/shm/memory")]).ok();
        }
        if index % RUNNING_EVERY == 0 {
            running.push(home.guest(&name));
            states.insert(name, "running");
        } else {
            home.cinderbox(&["stop", &name]).ok();
            states.insert(name, "stopped");
        }
    }

    for command in ["ls", "stats"] {
        let listing = home.json(&[command]);
        let entries = listing.as_array().unwrap();
        let listed = entries.iter().map(|it| (it["name"].as_str().unwrap().to_owned(), it["state"].as_str().unwrap()));
        assert_eq!((listed.collect::<BTreeMap<_, _>>(), entries.len()), (states.clone(), states.len()), "{command}");
        for entry in entries.iter().filter(|_| command == "stats") {
            assert_eq!(entry["memory_bytes"].as_u64().unwrap() > 0, entry["state"] == "running", "{entry}");
        }
    }
    // A supervisor and a monitor for each that runs, and nothing for the others.
    wait_until("only running sandboxes have processes", || home.processes().len() == 2 * running.len());

    for name in &picked {
        let guest = home.guest(name);
        home.cinderbox(&["start", name]).ok();
        assert_eq!(guest.sh("cat /disk /dev/shm/memory"), format!("{name}\n{name}\n"));
        states.remove(name);
    }
    let rest: Vec<_> = ["rm", "--force"].into_iter().chain(states.keys().map(String::as_str)).collect();
    home.cinderbox(&rest).ok();
    assert_eq!(home.names(&["ls"]), [""; 0]);
    home.wait_until_no_process_remains();
}
