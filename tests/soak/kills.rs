//! A thousand kills at random moments. Whatever a command has acknowledged stays, and all else is whole or absent.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process};

use crate::Seeded;
use crate::harness::{Call, Home, Job, Scratch, noise, wait_until};

/// For each of the four kinds of work. A round that ends before its kill does not count.
const KILLS: u32 = 250;
const EXPORT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../sandbox/tests/format-1.export");

/// Picks moments over the time that the work took when it was last left alone.
struct Killer {
    random: Seeded,
    time: Duration,
    rounds: u32,
    kills: u32,
}

impl Killer {
    fn new(seed: u64) -> Self {
        Self { random: Seeded(seed), time: Duration::ZERO, rounds: 0, kills: 0 }
    }

    fn next_round(&mut self) -> Option<u32> {
        self.rounds += 1;
        if self.rounds.is_multiple_of(100) {
            println!("{} kills in {} rounds", self.kills, self.rounds);
        }
        (self.kills < KILLS).then_some(self.rounds)
    }

    /// Returns whether `call` succeeded.
    fn run(&mut self, call: Call) -> bool {
        self.run_and(call, |job| job.signal(Signal::KILL))
    }

    fn run_and(&mut self, call: Call, kill: impl FnOnce(&Job)) -> bool {
        let (mut job, began) = (call.spawn(), Instant::now());
        if self.rounds % 10 == 1 {
            job.finish().ok();
            self.time = began.elapsed();
            return true;
        }
        std::thread::sleep(self.time * u32::try_from(self.random.below(1100)).unwrap() / 1000);
        kill(&job);
        let succeeded = job.wait().success();
        self.kills += u32::from(!succeeded);
        succeeded
    }
}

/// A supervisor may still be finishing what its killed client asked for.
fn collect_all(home: &Home) {
    wait_until("gc has reclaimed everything", || {
        home.cinderbox(&["gc"]).ok();
        fs::read_dir(home.root().join("tmp")).unwrap().next().is_none()
    });
}

#[test]
fn killed_saves_lose_no_snapshot() {
    let (home, mut killer) = (Home::with_template(), Killer::new(1));
    let (mut guest, mut acknowledged) = (home.create(&[]), Vec::new());
    while let Some(round) = killer.next_round() {
        guest.sh(&format!("echo {round} | tee /disk /dev/shm/memory; sync"));
        let save = home.cinderbox(&["snapshot", "save", &guest.name, &round.to_string()]);
        let victim = [(4, "supervisor"), (8, "monitor")].into_iter().find(|(turn, _)| round % 10 == *turn);
        let succeeded = match victim.map(|(_, role)| guest.pid(role)) {
            Some(pid) => killer.run_and(save, |_| kill_process(pid, Signal::KILL).unwrap()),
            None => killer.run(save),
        };
        acknowledged.extend(succeeded.then(|| round.to_string()));
        if victim.is_some() {
            guest = home.create(&["--from", acknowledged.last().unwrap()]);
        }
        if round % 20 != 0 && killer.kills < KILLS {
            continue;
        }
        collect_all(&home);
        let listed = home.names(&["snapshot", "ls"]);
        acknowledged.iter().for_each(|name| assert!(listed.contains(name), "{name} was lost"));
        acknowledged.drain(..acknowledged.len() - 1);
        for name in listed {
            home.cinderbox(&["snapshot", "verify", &name]).ok();
            let script = "echo 3 >/proc/sys/vm/drop_caches; cat /disk /dev/shm/memory";
            assert_eq!(home.sh(&["--from", &name], script).ok(), format!("{name}\n{name}\n"));
            if !acknowledged.contains(&name) {
                home.cinderbox(&["snapshot", "rm", &name]).ok();
            }
        }
    }
}

#[test]
fn killed_applies_leave_whole_files_and_no_conflict() {
    let (home, project, mut killer) = (Home::shared(), Scratch::new(), Killer::new(2));
    project.sh("mkdir in; seq 50 >merged");
    let guest = home.create(&["--workspace", &project.path("")]);
    let read = |name: &str| fs::read_to_string(project.path(name)).unwrap();
    while let Some(round) = killer.next_round() {
        // Each round changes files, adds one and removes one, and both sides change `merged`.
        let fill = format!("rm -f only-*; printf '{round}%.0s\\n' {{1..9}} | tee {{,in/}}f{{1..10}} only-{round}");
        guest.sh(&format!("{fill}; sed -i '50s/.*/guest {round}/' merged"));
        project.file("merged", format!("host {round}\n{}", read("merged").split_once('\n').unwrap().1));
        let succeeded = killer.run(home.cinderbox(&["apply", "--merge", &guest.name]));

        let merged = read("merged");
        assert!(merged.starts_with(&format!("host {round}\n2\n")) && merged.lines().count() == 50, "{merged}");
        let entries = ["", "in"].into_iter().flat_map(|folder| fs::read_dir(project.path(folder)).unwrap());
        let others = entries.map(|entry| entry.unwrap().path()).filter(|it| it.is_file() && !it.ends_with("merged"));
        let mut texts: Vec<_> = others.map(|path| fs::read_to_string(path).unwrap()).collect();
        if succeeded {
            assert_eq!(texts, vec![format!("{round}\n").repeat(9); 21]);
            assert!(merged.ends_with(&format!("guest {round}\n")), "{merged}");
        }
        // A kill can leave a whole draft of `merged`, for the next apply to remove.
        texts.retain(|text| text.lines().count() != 50 && *text != text[..text.len() / 9].repeat(9) || text.is_empty());
        assert_eq!(texts, [""; 0], "round {round}");
    }
    home.cinderbox(&["apply", "--merge", &guest.name]).ok();
}

#[test]
fn killed_imports_leave_the_old_thing_or_the_new() {
    let (home, root) = (Home::empty(), Scratch::new());
    let [mut images, mut snapshots] = [3, 4].map(Killer::new);
    let mut acknowledged = Vec::new();
    root.file("noise", noise(1 << 20));
    while images.kills + snapshots.kills < KILLS {
        let (round, _) = (images.next_round().unwrap(), snapshots.next_round());
        let marker = format!("round {round} of the imports");
        root.file("marker", &marker);
        if images.run(home.cinderbox(&["image", "import", &root.path(""), "default"])) {
            assert!(memchr::memmem::find(&fs::read(home.image()).unwrap(), marker.as_bytes()).is_some());
        }
        assert_eq!(home.cinderbox(&["image", "verify"]).ok(), "default: ok\n");
        let name = round.to_string();
        acknowledged.extend(snapshots.run(home.cinderbox(&["snapshot", "import", EXPORT, &name])).then_some(name));
    }
    collect_all(&home);
    let listed = home.names(&["snapshot", "ls"]);
    acknowledged.iter().for_each(|name| assert!(listed.contains(name), "{name} was lost"));
    listed.iter().for_each(|name| drop(home.cinderbox(&["snapshot", "verify", name]).ok()));
    assert_eq!(fs::read_dir(home.root().join("images")).unwrap().count(), 1);
}

#[test]
fn killed_collections_remove_only_garbage() {
    let (home, scratch, mut killer) = (Home::with_template(), Scratch::new(), Killer::new(5));
    let guest = home.create(&[]);
    guest.sh("echo kept >/file");
    guest.save("kept");
    let kept = || {
        home.listing()
            .into_iter()
            .filter(|line| !line.contains("garbage") && !line.starts_with("tmp/") && !line.starts_with("sandboxes/"))
    };
    collect_all(&home);
    let before: Vec<_> = kept().collect();
    while let Some(round) = killer.next_round() {
        let folders = format!("{}/{{tmp,images,sandboxes}}/garbage{round}", home.root().display());
        scratch.sh(&format!("for folder in {folders}; do mkdir $folder; touch $folder/{{1..30}}; done"));
        if killer.run(home.cinderbox(&["gc"])) {
            assert!(!home.listing().concat().contains("garbage"), "round {round}");
        }
        assert_eq!(kept().collect::<Vec<_>>(), before, "round {round}");
    }
    collect_all(&home);
    assert_eq!(home.names(&["ls"]), [guest.name.as_str()]);
    assert_eq!([guest.sh("cat /file"), home.run(&["--from", "kept"], &["cat", "/file"]).ok()], ["kept\n"; 2]);
}
