//! `cp`, in both directions.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use rustix::process::Signal;

use crate::harness::{Call, Guest, Home, Job, Scratch, assert_same_bytes, noise, wait_until};

/// A regular file that is as good as endless, so a copy of it is always under way.
const ENDLESS: &str = "/proc/self/pagemap";
const SMALL: &[&str] = &["--cold", "--memory", "96M", "--disk", "32M"];

static HOME: LazyLock<Home> = LazyLock::new(Home::shared);

impl Guest<'_> {
    fn path(&self, path: &str) -> String {
        format!("{}:{path}", self.name)
    }

    fn is_writing_a_file(&self) -> bool {
        self.sh("ls -l /proc/1/fd 2>&1 || true").contains("/tmp/#")
    }

    /// Starts to replace `/tmp/f`, and stops the client half-way.
    fn begin_copy_in(&self) -> Job {
        self.sh("echo old >/tmp/f");
        let job = cp(ENDLESS, &self.path("/tmp/f")).spawn();
        wait_until("the agent writes a file", || self.is_writing_a_file());
        job.signal(Signal::STOP);
        job
    }

    #[track_caller]
    fn assert_copy_in_is_undone(&self) {
        wait_until("the agent gives up the file", || !self.is_writing_a_file());
        assert_eq!(self.sh("ls -A /tmp; cat /tmp/f"), "f\nold\n");
    }

    /// Starts to replace `f` in `scratch`.
    fn begin_copy_out(&self, scratch: &Scratch) -> Job {
        let job = cp(&self.path(ENDLESS), &scratch.file("f", "old")).spawn();
        let files = || job.processes().into_iter().flat_map(|process| process.open_files());
        wait_until("the client writes a file", || files().any(|file| file.parent() == Some(scratch.root())));
        job
    }
}

fn cp(from: &str, to: &str) -> Call {
    HOME.cinderbox(&["cp", from, to])
}

#[track_caller]
fn assert_copy_out_is_undone(scratch: &Scratch) {
    assert_eq!(scratch.sh("ls -A; cat f"), "f\nold");
}

#[test]
fn a_tree_goes_in_and_comes_back_unchanged() {
    const MAKE: &str = r#"
        mkdir -p tree/locked/empty back; cd tree
        echo one >$'\xff\n name'; : >nothing; echo two >locked/script; ln -s ../nowhere locked/link
        echo three >holes; truncate -s 3M holes
        touch -h -d @1000000000.123456789 locked/link locked/script locked
        chmod 751 locked/script; chmod 555 locked"#;
    const DESCRIBE: &str = "export LC_ALL=C
        { find tree -printf '%p %M %T@ %l\n'; find tree -type f -exec md5sum {} +; } | cat -v | sort";
    let (guest, scratch) = (HOME.create(&[]), Scratch::new());
    scratch.sh(MAKE);
    let original = scratch.sh(DESCRIBE);
    cp(&scratch.path("tree"), &guest.path("/tmp")).ok();
    assert_eq!(guest.sh(&format!("cd /tmp; {DESCRIBE}")), original);
    cp(&guest.path("/tmp/tree"), &scratch.path("back")).ok();
    assert_eq!(scratch.sh(&format!("cd back; {DESCRIBE}; chmod -R u+w ..")), original);
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_file_larger_than_the_guests_memory_arrives_whole() {
    let (guest, scratch) = (HOME.create(&["--cold", "--memory", "64M"]), Scratch::new());
    let bytes = noise((80 << 20) + 1);
    cp(&scratch.file("big", &bytes), &guest.path("/big")).ok();
    cp(&guest.path("/big"), &scratch.path("back")).ok();
    assert_same_bytes(&fs::read(scratch.path("back")).unwrap(), &bytes);
}

#[test]
fn a_copy_follows_the_sandboxs_user_and_working_folder() {
    let (guest, scratch) = (HOME.create(&["-u", "nobody:7", "-w", "/tmp"]), Scratch::new());
    scratch.sh("mkdir d; echo text >d/a:b; ln -s /etc/passwd d/link");
    cp(&scratch.path("."), &guest.path(".")).ok();
    let owners = guest.sh("stat -c %U:%g /tmp/d /tmp/d/a:b /tmp/d/link /tmp /etc/passwd");
    assert_eq!(owners, "nobody:7\nnobody:7\nnobody:7\nroot:0\nroot:0\n");
    cp(&guest.path("d/a:b"), &scratch.path("back")).ok();
    assert_eq!(fs::read(scratch.path("back")).unwrap(), b"text\n");
}

#[test]
fn a_file_of_the_image_can_be_replaced_through_a_linked_folder() {
    let (guest, scratch) = (HOME.create(&[]), Scratch::new());
    cp(&scratch.file("yes", "new"), &guest.path("/bin")).ok();
    assert_eq!(guest.sh("test -L /bin; cat /usr/bin/yes"), "new");
}

#[test]
fn owners_set_id_bits_and_special_files_stay_in_the_guest() {
    let (guest, scratch) = (HOME.create(&[]), Scratch::new());
    guest.sh(r#"mkdir -p /d/p; cd /d; mkfifo fifo; mknod zero c 1 5; touch f; chown 77 f; chmod 6755 f
        python3 -c 'import ctypes; assert ctypes.CDLL(None).mount(b"proc", b"p", b"proc", 0, None) == 0'"#);
    let outcome = cp(&guest.path("/d/."), &scratch.path("")).finish();
    outcome.exited(0).said("special file fifo").said("special file zero").said("special file p");
    assert_eq!(scratch.sh("ls -A"), "f\n");
    let file = fs::metadata(scratch.path("f")).unwrap();
    assert_eq!((file.mode() & 0o7777, file.uid()), (0o755, rustix::process::geteuid().as_raw()));
}

#[test]
fn a_symlink_from_one_copy_does_not_lead_the_next_outside() {
    let (guest, scratch, outside) = (HOME.create(&[]), Scratch::new(), Scratch::new());
    guest.sh(&format!("mkdir -p /first /second/x; ln -s {} /first/x; touch /second/x/planted", outside.path("")));
    cp(&guest.path("/first/."), &scratch.path("")).ok();
    cp(&guest.path("/second/."), &scratch.path("")).finish().failed("it is not a folder", "");
    cp(&guest.path("/second/x"), &scratch.path("x")).finish().failed("it is a symlink", "");
    assert_eq!(outside.sh("ls -A"), "");
}

#[test]
fn a_wrong_path_is_named_with_its_side() {
    let (guest, scratch) = (HOME.create(&[]), Scratch::new());
    let (file, absent) = (scratch.file("f", ""), scratch.path("absent"));
    cp(&guest.path("/absent"), &file).finish().failed("in the sandbox: cannot read /absent", "check the path");
    cp(&file, &guest.path("/absent/f")).finish().failed("in the sandbox: cannot copy into /absent", "check the path");
    cp(&absent, &guest.path("/")).finish().failed(&format!("cannot read {absent}"), "check the path");
    cp(&guest.path("/dev/zero"), &file).finish().failed("it is a device", "");
    cp(&file, &absent).finish().failed("neither", "NAME:PATH");
    cp(&guest.path("a"), &guest.path("b")).finish().failed("both", "./a:b");
}

#[test]
fn a_full_disk_in_the_guest_keeps_the_old_file() {
    let guest = HOME.create(SMALL);
    guest.sh("echo old >/tmp/f");
    cp(ENDLESS, &guest.path("/tmp/f")).finish().failed("cannot write /tmp/f: no space left", "");
    guest.assert_copy_in_is_undone();
}

#[test]
fn a_full_disk_on_the_host_is_explained() {
    let (guest, scratch) = (HOME.create(&[]), Scratch::new());
    let mount = format!("mount -t tmpfs -o size=1m tmpfs {}", scratch.path(""));
    cp(&guest.path(ENDLESS), &scratch.path("f")).after_mounting(&mount).finish().failed("no space left", "free some");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn an_endless_file_ends_at_the_sandboxs_size() {
    let (guest, scratch) = (HOME.create(SMALL), Scratch::new());
    cp(&guest.path(ENDLESS), &scratch.file("f", "old")).finish().failed("all that the sandbox can hold", "");
    assert_copy_out_is_undone(&scratch);
}

#[test]
fn a_killed_client_leaves_the_old_file_on_either_side() {
    let (guest, scratch) = (HOME.create(&[]), Scratch::new());
    drop(guest.begin_copy_in());
    guest.assert_copy_in_is_undone();
    drop(guest.begin_copy_out(&scratch));
    assert_copy_out_is_undone(&scratch);
}

#[test]
fn a_guest_that_ends_fails_the_copy_and_leaves_the_old_file() {
    let (guest, scratch) = (HOME.create(&[]), Scratch::new());
    let mut job = guest.begin_copy_out(&scratch);
    drop(guest);
    job.finish().failed("removed", "");
    assert_copy_out_is_undone(&scratch);
}

#[test]
fn a_copy_under_way_ends_in_a_fork_and_goes_on_in_its_parent() {
    let parent = HOME.create(&[]);
    let job = parent.begin_copy_in();
    let fork = parent.fork(1).remove(0);
    fork.assert_copy_in_is_undone();
    let free_blocks = || parent.sh("stat -fc %f /tmp").trim().parse::<u64>().unwrap();
    let before = free_blocks();
    job.signal(Signal::CONT);
    wait_until("the parent receives more", || free_blocks() + 2000 < before);
}

#[test]
fn twenty_copies_at_once_all_arrive() {
    let (guest, scratch) = (HOME.create(&[]), Scratch::new());
    let file = scratch.file("f", noise(300_000));
    let jobs: Vec<_> = (0..20).map(|n| cp(&file, &guest.path(&format!("/tmp/{n}"))).spawn()).collect();
    jobs.into_iter().for_each(|mut job| drop(job.finish().ok()));
    assert_eq!(guest.sh("cat /tmp/* | md5sum"), scratch.sh("for n in {1..20}; do cat f; done | md5sum"));
}

#[test]
fn a_dash_is_a_tar_stream() {
    let (guest, scratch) = (HOME.create(&[]), Scratch::new());
    guest.sh("mkdir -p /tree/in; echo text >/tree/in/file; chmod 751 /tree/in/file; ln -s /etc/passwd /tree/link");
    let outcome = cp(&guest.path("/tree"), "-").after(&format!("cd {}", scratch.path(""))).finish();
    let archive = scratch.file("archive", &outcome.exited(0).stdout);
    assert_eq!(scratch.sh("ls; tar -tf archive"), "archive\ntree/\ntree/in/\ntree/in/file\ntree/link\n");
    cp("-", &guest.path("/tmp")).input(fs::read(archive).unwrap()).ok();
    assert_eq!(
        guest.sh("cd /tmp; cat tree/in/file; stat -c %a . tree/in/file; readlink tree/link"),
        "text\n1777\n751\n/etc/passwd\n"
    );
    scratch.sh("mkfifo pipe; tar -cf archive pipe");
    cp("-", &guest.path("/tmp"))
        .input(fs::read(scratch.path("archive")).unwrap())
        .finish()
        .exited(0)
        .said("special file pipe");
    cp("-", &guest.path("/tmp")).input(noise(2000)).finish().failed("cannot unpack the archive", "tar archive");
}
