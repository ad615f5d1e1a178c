//! Ordinary programs find an ordinary Linux.

use crate::harness::{python, run, sh};

#[test]
fn python_prints_42() {
    assert_eq!(python(&[], "print(6 * 7)").ok(), "42\n");
}

#[test]
fn git_commits_and_clones() {
    let script = "git init -q -b main /a; cd /a; echo text > file; git add file
        git -c user.name=A -c user.email=a@localhost commit -qm subject
        git clone -q /a /b; cat /b/file; git -C /b log --format=%s";
    assert_eq!(sh(&[], script).ok(), "text\nsubject\n");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn pip_installs_a_wheel_into_a_virtual_environment() {
    let program = r#"
import subprocess, venv, zipfile
wheel = "/tmp/answer-1-py3-none-any.whl"
with zipfile.ZipFile(wheel, "w") as archive:
    archive.writestr("answer.py", "print(42, __file__)")
    archive.writestr("answer-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: answer\nVersion: 1\n")
    archive.writestr("answer-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    archive.writestr("answer-1.dist-info/RECORD", "")
# With the image's own pip, because compiling a new one takes minutes in an emulated host.
venv.create("/env", symlinks=True, system_site_packages=True)
subprocess.run(["/env/bin/python", "-m", "pip", "install", "-q", "--no-index", wheel], check=True)
subprocess.run(["/env/bin/python", "-m", "answer"], check=True)
"#;
    let output = python(&[], program).ok();
    assert_eq!(output, "42 /env/lib/python3.11/site-packages/answer.py\n");
}

#[test]
fn sqlite_shares_a_database_between_connections() {
    let program = r#"
import sqlite3
writer, reader = sqlite3.connect("/db"), sqlite3.connect("/db")
print(*writer.execute("pragma journal_mode = wal").fetchone())
with writer:
    writer.execute("create table numbers (n)")
    writer.executemany("insert into numbers values (?)", zip(range(1000)))
print(*reader.execute("select sum(n) from numbers").fetchone())
"#;
    assert_eq!(python(&[], program).ok(), "wal\n499500\n");
}

#[test]
fn multiprocessing_spreads_work() {
    let program = "import multiprocessing\nwith multiprocessing.Pool(2) as pool: print(pool.map(abs, [-1, -2, -3]))";
    assert_eq!(python(&[], program).ok(), "[1, 2, 3]\n");
}

#[test]
fn process_substitution_works() {
    assert_eq!(sh(&[], "paste <(echo a) <(echo b) /dev/stdin <<< c").ok(), "a\tb\tc\n");
}

#[test]
fn loopback_servers_answer_by_address_and_by_name() {
    let program = r#"
import socket
for family, host in (socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"):
    with socket.create_server((host, 0), family=family) as server:
        for name in host, "localhost":
            with socket.create_connection((name, server.getsockname()[1])) as client:
                server.accept()[0].sendall(host.encode())
                print(name, client.recv(100).decode())
print(socket.gethostbyname(socket.gethostname()))
"#;
    let expected = "127.0.0.1 127.0.0.1\nlocalhost 127.0.0.1\n::1 ::1\nlocalhost ::1\n127.0.1.1\n";
    assert_eq!(python(&[], program).ok(), expected);
}

#[test]
fn a_program_can_open_a_terminal() {
    assert_eq!(python(&["-u", "user"], "import os; print(os.ttyname(os.openpty()[1]))").ok(), "/dev/pts/0\n");
}

#[test]
fn an_ordinary_user_can_make_namespaces() {
    let script = "unshare --map-root-user --net --pid --fork --mount-proc sh -c 'echo $(id -u) $$'";
    assert_eq!(sh(&["-u", "user"], script).ok(), "0 1\n");
}

#[test]
fn the_guest_has_avx2_if_the_host_has() {
    // The C library checks both CPUID and that the kernel saves the registers.
    let found = run(&[], &["/lib64/ld-linux-x86-64.so.2", "--help"]).ok();
    let flags = run(&[], &["grep", "-m1", "^flags", "/proc/cpuinfo"]).ok();
    let on_host = std::arch::is_x86_feature_detected!("avx2");
    assert_eq!(flags.split_whitespace().any(|flag| flag == "avx2"), on_host, "{flags}");
    assert_eq!(found.contains("x86-64-v3 (supported"), on_host, "{found}");
}
