//! Stops and starts of a guest that churns its memory and its disk, with kills at random moments.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::harness::{Guest, Home, Scratch, wait_until};
use crate::{Seeded, setting};

const CHURN: &str = include_str!("churn.py");
const SNAPSHOT: &str = "churning";
/// The guest's kernel evicts after a whole idle period of 10 s, and the one that is under way does not count.
const REST: Duration = Duration::from_secs(21);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Command,
    Supervisor,
    Monitor,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Running,
    Stopped,
    Dead,
}

/// A sandbox in which `churn.py` runs.
struct Churning<'a> {
    guest: Guest<'a>,
    checks: u64,
}

impl<'a> Churning<'a> {
    fn create(home: &'a Home) -> Self {
        let guest = home.create(&[]);
        guest.exec(&[], &["python3", "-c", CHURN]).ok();
        let mut churning = Self { guest, checks: 0 };
        churning.check();
        churning
    }

    fn ask(&self, order: &str) -> String {
        self.guest.exec(&[], &["sh", "/dev/shm/ask", order]).ok().trim().into()
    }

    /// The count shows that this is the same process, and that it has not gone back to an earlier save.
    fn check(&mut self) {
        self.checks += 1;
        let answer = self.ask("check");
        assert!(answer.starts_with(&format!("whole {} ", self.checks)), "check {}: {answer}", self.checks);
    }

    /// Leaves the guest alone until its kernel has evicted at least half of the 4 MiB that it caches first.
    fn rest(&self) {
        let cached_kib = |order| {
            let answer = self.ask(order);
            answer.parse::<u64>().unwrap_or_else(|_| panic!("{answer}"))
        };
        let before = cached_kib("rest");
        wait_until("the idle guest has evicted its page cache", || {
            sleep(REST);
            cached_kib("cached") + 2048 <= before
        });
    }

    /// What a killed command had asked for may still be under way, so only a guest that answers counts as running.
    fn settled_state(&self) -> State {
        let mut state = None;
        wait_until("the sandbox runs, is stopped or is dead", || {
            let info = self.guest.inspect();
            state = match info["state"].as_str().unwrap() {
                "running" => self.guest.exec(&[], &["true"]).finish().status.success().then_some(State::Running),
                "stopped" => Some(State::Stopped),
                "dead" => Some(State::Dead),
                _ => panic!("{info}"),
            };
            state.is_some()
        });
        state.unwrap()
    }

    fn assert_synced_files_can_be_copied(&self) {
        let (out, source) = (Scratch::new(), format!("{}:/kept/.", self.guest.name));
        self.guest.home.cinderbox(&["cp", &source, &out.path("")]).finish().exited(0).said("is dead");
        let kept = self.checks.saturating_sub(2).max(1)..=self.checks;
        assert_eq!(fs::read_dir(out.root()).unwrap().count(), kept.clone().count());
        for number in kept {
            let text = fs::read_to_string(out.path(&number.to_string())).unwrap();
            assert!(text == format!("{number}\n").repeat(50_000), "/kept/{number} has changed");
        }
    }
}

/// `stop` or `start`.
struct Transition {
    command: &'static str,
    goal: State,
    /// When it was last left alone. The moments of the kills are spread over that time.
    time: Duration,
}

impl Transition {
    fn both() -> [Self; 2] {
        [("stop", State::Stopped), ("start", State::Running)].map(|(command, goal)| Self {
            command,
            goal,
            time: Duration::ZERO,
        })
    }

    fn run(&mut self, guest: &Guest) {
        let began = Instant::now();
        guest.home.cinderbox(&[self.command, &guest.name]).ok();
        self.time = began.elapsed();
    }

    /// Kills `victim` during it, and returns what became of the sandbox. One that lives is then taken to the goal.
    fn interrupt(&mut self, churning: &mut Churning, victim: Victim, random: &mut Seeded) -> State {
        let home = churning.guest.home;
        let pin = || {
            let is_victim = |name: &str| name.contains(if victim == Victim::Monitor { "monit" } else { "super" });
            let process = home.processes().into_iter().find(|process| is_victim(&process.name))?;
            pidfd_open(process.pid, PidfdFlags::empty()).ok()
        };
        // A stop's victim may be gone by its moment, and a start's may not exist yet.
        let mut pinned = pin();
        let delay = self.time * u32::try_from(random.below(1100)).unwrap() / 1000;
        let mut job = home.cinderbox(&[self.command, &churning.guest.name]).spawn();
        sleep(delay);
        if victim == Victim::Command {
            job.signal(Signal::KILL);
        } else {
            wait_until("there is a process to kill", || {
                pinned = pinned.take().or_else(pin);
                pinned.is_some()
            });
            let _ = pidfd_send_signal(pinned.unwrap(), Signal::KILL);
        }
        let (outcome, state) = (job.finish(), churning.settled_state());
        println!("{}: killed {victim:?} after {delay:.0?} of {:.0?}: {state:?}", self.command, self.time);

        if victim == Victim::Command {
            assert_ne!(state, State::Dead, "{}", churning.guest.inspect());
        }
        // Only a kill of its processes undoes a start that was acknowledged, and nothing undoes a stop.
        if outcome.status.success() && (victim == Victim::Command || self.goal == State::Stopped) {
            assert_eq!(state, self.goal, "{outcome:?}");
        }
        if state != self.goal && state != State::Dead {
            if state == State::Running {
                churning.check();
            }
            home.cinderbox(&[self.command, &churning.guest.name]).ok();
        }
        state
    }
}

/// One stop and one start. `kill` names the command that is interrupted, and how. Returns whether the sandbox lives.
fn round(
    churning: &mut Churning,
    transitions: &mut [Transition; 2],
    kill: Option<(&str, Victim)>,
    random: &mut Seeded,
) -> bool {
    for transition in transitions {
        match kill.filter(|&(command, _)| command == transition.command) {
            Some((_, victim)) if transition.interrupt(churning, victim, random) == State::Dead => return false,
            Some(_) => {}
            None => transition.run(&churning.guest),
        }
        if transition.goal == State::Stopped {
            churning.guest.home.wait_until_no_process_remains();
        }
    }
    churning.check();
    true
}

fn rounds() -> u64 {
    setting("CINDERBOX_SOAK_ROUNDS", 100)
}

#[test]
fn one_sandbox_keeps_every_checksum_through_stops_and_starts_whose_commands_are_killed() {
    let (home, mut random) = (Home::with_template(), Seeded(setting("CINDERBOX_SOAK_SEED", 1)));
    let (mut churning, mut transitions) = (Churning::create(&home), Transition::both());
    let kills = [None, Some(("stop", Victim::Command)), Some(("start", Victim::Command))];
    for (number, kill) in (0..rounds()).zip(kills.into_iter().cycle()) {
        if number % 40 == 2 {
            churning.rest();
        }
        assert!(round(&mut churning, &mut transitions, kill, &mut random));
    }
}

#[test]
fn a_sandbox_whose_processes_are_killed_in_stops_and_starts_is_whole_or_gives_its_synced_files() {
    let (home, mut random) = (Home::with_template(), Seeded(setting("CINDERBOX_SOAK_SEED", 1)));
    let (mut churning, mut transitions) = (Churning::create(&home), Transition::both());
    churning.guest.save(SNAPSHOT);
    let saved_checks = churning.checks;
    assert!(round(&mut churning, &mut transitions, None, &mut random));
    let kills = [Victim::Supervisor, Victim::Monitor].map(|victim| [("stop", victim), ("start", victim)]);
    for (&kill, _) in kills.as_flattened().iter().cycle().zip(0..(rounds() * 2).div_ceil(5)) {
        if !round(&mut churning, &mut transitions, Some(kill), &mut random) {
            churning.assert_synced_files_can_be_copied();
            drop(churning);
            home.wait_until_no_process_remains();
            churning = Churning { guest: home.create(&["--from", SNAPSHOT]), checks: saved_checks };
            churning.check();
        }
    }
}
