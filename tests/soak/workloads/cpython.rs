//! CPython's own tests of the operating system's interfaces.

use std::collections::BTreeSet;

use super::{DEADLINE, IMAGE, on_host};
use crate::harness::{Home, Scratch};

/// Prints each test that passes in the module that it is given.
const RUNNER: &str = r#"import os, resource, sys, unittest
from test import support
results = os.fdopen(os.dup(1), "w", 1); os.dup2(2, 1); os.chdir("/tmp")
# Some tests are skipped unless they can reach this limit, which is higher in a guest.
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
support.use_resources, support.verbose = [], 0
class Result(unittest.TextTestResult):
    def addSuccess(self, test): print(test.id(), file=results)
unittest.TextTestRunner(resultclass=Result).run(unittest.defaultTestLoader.loadTestsFromName("test.test_" + sys.argv[1]))"#;

/// Whatever passes on the host has to pass in a guest.
fn pass_where_they_pass_on_the_host(modules: &str) {
    let (home, mut missing) = (Home::shared(), Vec::new());
    for module in modules.split_whitespace() {
        let argv = ["python3", "-c", RUNNER, module];
        let in_guest = home.run(&IMAGE, &argv).deadline(DEADLINE).finish();
        let scratch = Scratch::new();
        let mut host = on_host(&scratch.path(""));
        let host = host
            .args(["unshare", "--net", "sh", "-c", r#"ip link set lo up; exec "$@""#, "sh"])
            .args(argv)
            .output()
            .unwrap();
        let [guest, host] = [&in_guest.stdout, &host.stdout]
            .map(|passed| String::from_utf8_lossy(passed).lines().map(str::to_owned).collect::<BTreeSet<_>>());
        println!("{module}: {} pass in a guest, and {} on the host", guest.len(), host.len());
        assert!(!host.is_empty(), "no test of {module} passes on the host");
        if !host.is_subset(&guest) {
            println!("{}", in_guest.stderr);
            missing.extend(host.difference(&guest).cloned());
        }
    }
    assert!(missing.is_empty(), "these pass only on the host: {missing:#?}");
}

#[test]
fn files_and_memory() {
    pass_where_they_pass_on_the_host("os posix mmap fcntl resource stat time pwd grp pty openpty");
}

#[test]
fn sockets() {
    pass_where_they_pass_on_the_host("socket select poll epoll selectors");
}

#[test]
fn signals_and_threads() {
    pass_where_they_pass_on_the_host("signal threading thread threadsignals fork1 wait3 wait4");
}

#[test]
fn subprocesses() {
    pass_where_they_pass_on_the_host("subprocess");
}
