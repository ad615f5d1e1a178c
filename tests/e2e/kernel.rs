//! The guest's kernel is stripped of hardware, and not of what programs call.

use crate::harness::{Scratch, python, run, sh};

const LIBC: &str = "import ctypes, fcntl, os, socket, struct
libc = ctypes.CDLL(None, use_errno=True)
def ok(result):
    if result < 0: raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
";

#[test]
fn an_ordinary_user_has_what_it_has_in_a_container() {
    let program = r#"
socket.socket().bind(("127.0.0.1", 80))
socket.socket(type=socket.SOCK_DGRAM, proto=socket.IPPROTO_ICMP)
for device in "/dev/fuse", "/dev/net/tun": open(device, "r+b", buffering=0)
assert not os.path.exists("/dev/vsock")
watcher = ok(libc.inotify_init())
for number in range(10000):
    os.mknod(name := b"/dev/shm/%d" % number); ok(libc.inotify_add_watch(watcher, name, 2))
key, value = ok(libc.syscall(248, b"user", b"name", b"kept", 4, -2)), ctypes.create_string_buffer(9)
ok(libc.syscall(250, 11, key, value, 9))
import gzip
print(value.value.decode(), "CONFIG_FUSE_FS=y\n" in gzip.open("/proc/config.gz", "rt"), open("/proc/self/io").read(5))
# Landlock, with no right to read files.
ok(libc.prctl(38, 1, 0, 0, 0)); ok(libc.syscall(446, ok(libc.syscall(444, struct.pack("Q", 4), 8, 0)), 0))
print(libc.open(b"/etc/passwd", 0), ctypes.get_errno())
"#;
    assert_eq!(python(&["-u", "user"], &format!("{LIBC}{program}")).ok(), "kept True rchar\n-1 13\n");
}

#[test]
fn root_has_fuse_tun_packet_sockets_and_fanotify() {
    let program = r#"
fuse = os.open("/dev/fuse", os.O_RDWR)
ok(libc.mount(b"test", b"/mnt", b"fuse", 0, b"fd=%d,rootmode=40000,user_id=0,group_id=0" % fuse))
print("FUSE operation", struct.unpack_from("II", os.read(fuse, 1 << 20))[1])
os.close(fuse)

tun = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tun, 0x400454ca, struct.pack("16sH22x", b"tun0", 0x1001))
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"tun0", 1))
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW); tap.bind(("tun0", 0x800))
os.write(tun, b"E" + bytes(19) + b"through")
print(tap.recv(99)[20:].decode())

os.mknod("/watched")
group = ok(libc.fanotify_init(0, 0)); ok(libc.fanotify_mark(group, 1, ctypes.c_uint64(0x20), -100, b"/watched"))
open("/watched").close()
print(struct.unpack_from("I4xQii", os.read(group, 4096))[3] == os.getpid())
"#;
    assert_eq!(python(&[], &format!("{LIBC}{program}")).ok(), "FUSE operation 26\nthrough\nTrue\n");
}

#[test]
fn loop_devices_and_binfmt_misc_work() {
    let program = r#"
with open("/disk", "w") as disk: disk.write("backing\n" * 512)
loop = os.open("/dev/loop%d" % fcntl.ioctl(os.open("/dev/loop-control", os.O_RDWR), 0x4c82), os.O_RDWR)
fcntl.ioctl(loop, 0x4c00, os.open("/disk", os.O_RDWR)); os.write(1, os.read(loop, 8))
ok(libc.mount(b"none", b"/proc/sys/fs/binfmt_misc", b"binfmt_misc", 0, None))
os.system("""echo :cat:E::shown::/bin/cat: >/proc/sys/fs/binfmt_misc/register
    echo interpreted >/a.shown; chmod +x /a.shown; /a.shown""")
"#;
    assert_eq!(python(&[], &format!("{LIBC}{program}")).ok(), "backing\ninterpreted\n");
}

/// `kernel-config/build` edits the code behind both.
#[test]
fn modules_show_their_parameters_and_a_new_device_is_announced() {
    let program = r#"
for name in "overlay/parameters/index", "overlay/parameters/metacopy", "loop/parameters/max_part":
    print(open("/sys/module/" + name).read().strip())
events = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 15); events.bind((0, 1))
fcntl.ioctl(os.open("/dev/loop-control", os.O_RDWR), 0x4c82)
while not events.recv(4096).startswith(b"add@/devices/virtual/block/loop0"): pass
"#;
    assert_eq!(python(&[], &format!("{LIBC}{program}")).ok(), "N\nN\n0\n");
}

#[test]
fn what_a_container_engine_makes_has_every_controller_and_stays_within_the_sandboxs_limits() {
    let script = "cd /sys/fs/cgroup; cat cgroup.controllers pids.max; cut -d- -f1 /proc/self/cgroup
        echo +cpu +cpuset +io +memory +pids >cgroup.subtree_control; mkdir engine
        echo 50000 >engine/cpu.max; echo 0 >engine/cpuset.cpus; echo $$ >engine/cgroup.procs; cat pids.current
        for engine in docker containerd containers; do
            cd /var/lib/$engine; mkdir lower upper work merged; echo $engine >lower/name
            python3 -c \"$MOUNT\"; echo >>merged/name; head -n1 upper/name
        done";
    let expected = "cpuset cpu io memory pids\n50\n0::/command\n2\ndocker\ncontainerd\ncontainers\n";
    let mount = format!(
        "MOUNT={LIBC}ok(libc.mount(b'', b'merged', b'overlay', 0, b'lowerdir=lower,upperdir=upper,workdir=work'))"
    );
    assert_eq!(sh(&["--pids", "50", "-e", &mount], script).ok(), expected);
}

#[test]
fn a_32_bit_program_and_a_plain_script_run_and_no_other_file_is_given_to_a_shell() {
    // One segment, with `exit(7)`.
    let header = [0x0003_0002, 1, 0x0010_0054, 52, 0, 0, 0x0020_0034, 1, 0];
    let segment = [1, 0, 0x0010_0000, 0, 96, 96, 5, 4096];
    let words: Vec<u8> = header.into_iter().chain(segment).flat_map(u32::to_le_bytes).collect();
    let i386 = [b"\x7fELF\x01\x01\x01\0\0\0\0\0\0\0\0\0", &*words, b"\xb8\x01\0\0\0\xbb\x07\0\0\0\xcd\x80"].concat();
    let mut arm = i386.clone();
    arm[18] = 40;
    let scratch = Scratch::new();
    let files: [(&str, &[u8], i32); 6] = [
        ("i386", &i386, 7),
        ("latin1", b"# caf\xe9\nexit 8\n", 8),
        ("empty", b"", 0),
        ("arm", &[&arm[..], b"\nexit 9\n"].concat(), 126),
        ("picture", b"\x89PNG\r\n\x1a\n\0\nexit 9\n", 126),
        ("script-for-arm", b"#!/workspace/arm\nexit 9\n", 126),
    ];
    files.iter().for_each(|(name, bytes, _)| _ = scratch.file(name, bytes));
    scratch.sh("chmod +x *");
    for (name, _, status) in files {
        let outcome = run(&["--workspace", &scratch.path("")], &[&format!("./{name}")]).finish();
        assert_eq!(outcome.exited(status).stderr.contains("exec format error"), status == 126, "{outcome:?}");
    }
}
