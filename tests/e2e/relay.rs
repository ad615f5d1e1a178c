//! The process that reads a guest's TLS and HTTP.

use std::fs;

use rustix::process::Signal;

use crate::harness::network::{Server, isolated};
use crate::harness::{Home, wait_until};

#[test]
fn the_relay_starts_at_the_first_traffic_in_a_jail_and_is_replaced_if_it_dies() {
    const ASK: &str = "exec 3<>/dev/tcp/host.cinderbox.internal/7000; echo hello >&3; head -n1 <&3";
    isolated(|_| {
        let (home, _server) = (Home::with_template(), Server::echo(7000));
        let guest = home.create(&["--allow", "host.cinderbox.internal:7000"]);
        let supervisor = guest.pid("supervisor").as_raw_pid();
        let relay = || {
            let threads = fs::read_dir(format!("/proc/{supervisor}/task")).unwrap().flatten();
            let children: String = threads.flat_map(|it| fs::read_to_string(it.path().join("children"))).collect();
            let is_relay = |pid: &&str| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "cinderbox-relay\n";
            children.split_whitespace().find(is_relay).map(|pid| pid.parse::<i32>().unwrap())
        };
        guest.sh("getent hosts host.cinderbox.internal");
        assert_eq!(relay(), None);

        let mut code_addresses = Vec::new();
        for is_last in [false, true] {
            assert_eq!(guest.sh(ASK), "hello\n");
            let pid = relay().unwrap();
            let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}"));
            let status = read("status").unwrap();
            for line in ["Seccomp:\t2", "NoNewPrivs:\t1", "CapEff:\t0000000000000000", "Threads:\t1"] {
                assert!(status.lines().any(|found| found == line), "{status}");
            }
            assert_eq!(fs::read_dir(format!("/proc/{pid}/root")).unwrap().count(), 0);
            code_addresses
                .push(read("maps").unwrap().lines().find(|it| it.contains(" r-xp ")).unwrap()[..12].to_owned());
            match is_last {
                false => {
                    rustix::process::kill_process(rustix::process::Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap()
                }
                true => _ = home.cinderbox(&["rm", &guest.name]).ok(),
            }
            wait_until("the relay has ended", || read("stat").map_or(true, |stat| stat.contains(") Z ")));
        }
        assert_ne!(code_addresses[0], code_addresses[1]);
    });
}
