//! The image, and the scratch disk above it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::harness::{Home, assert_same_bytes, python, sh};

const SIZES: [usize; 8] = [512, 1024, 4096, 4608, 65_536, 131_584, 1 << 20, 4 << 20];

fn read(path: &Path, offset: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    File::open(path).unwrap().read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

#[test]
fn direct_reads_of_512_bytes_to_4_mib_match_the_image() {
    // On a sector, but not on a page.
    const OFFSET: u64 = (20 << 20) + 512;
    let program = format!(
        r#"
import mmap, os, sys
disk = os.open("/dev/vda", os.O_RDONLY | os.O_DIRECT)
for size in {SIZES:?}:
    buffer = mmap.mmap(-1, size)
    assert os.preadv(disk, [buffer], {OFFSET}) == size
    sys.stdout.buffer.write(buffer)
"#
    );
    let expected = SIZES.map(|size| read(&Home::shared().image(), OFFSET, size)).concat();
    assert_same_bytes(&python(&[], &program).finish().exited(0).stdout, &expected);
}

#[test]
fn direct_writes_of_512_bytes_to_4_mib_read_back() {
    let program = format!(
        r#"
import mmap, os
file = os.open("/file", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
expected = bytearray()
# Each write covers a part of the one before.
for size in reversed({SIZES:?}):
    offset = 512 if expected else 0
    buffer = mmap.mmap(-1, size)
    buffer[:] = expected[offset:offset + size] = os.urandom(size)
    assert os.pwritev(file, [buffer], offset) == size
os.fsync(file)
found = mmap.mmap(-1, len(expected))
print(os.preadv(file, [found], 0), found[:] == expected)
"#
    );
    assert_eq!(python(&[], &program).ok(), "4194304 True\n");
}

#[test]
fn the_whole_root_is_writable() {
    let script = "echo new > /usr/bin/perl; rm -r /usr/share/git-core; mv /etc/apt /apt
        sync; echo 3 > /proc/sys/vm/drop_caches
        cat /usr/bin/perl; test ! -e /usr/share/git-core; ls /apt/sources.list";
    assert_eq!(sh(&[], script).ok(), "new\n/apt/sources.list\n");
}

#[test]
fn root_in_the_guest_cannot_change_the_image() {
    let home = Home::without_templates();
    home.detach(&home.image());
    let before = (home.listing(), read(&home.image(), 0, 1 << 20));
    let script = "blockdev --setrw /dev/vda; dd if=/dev/urandom of=/dev/vda bs=1M count=1 oflag=direct";
    home.sh(&["--cold"], script).finish().exited(1).said("/dev/vda");
    assert_eq!(home.listing(), before.0);
    assert_same_bytes(&read(&home.image(), 0, 1 << 20), &before.1);
}

#[test]
fn a_full_scratch_disk_gives_enospc_and_the_next_command_works() {
    let script = "cat /dev/zero > /file || stat -c %s /file; rm /file; sync; echo room > /other; cat /other >&2";
    let outcome = sh(&["--cold", "--disk", "32M"], script).finish();
    outcome.exited(0).said("No space left on device\nroom\n");
    let written: u64 = outcome.text().trim().parse().unwrap();
    assert!((24 << 20..=32 << 20).contains(&written), "{written} bytes fitted");
}

#[test]
fn the_disk_is_4_gib_unless_another_size_is_asked_for() {
    for (options, size) in [(&[][..], 4u64 << 30), (&["--cold", "--disk", "1T"], 1 << 40)] {
        let found: u64 = sh(options, "df -B1 --output=avail / | tail -1").ok().trim().parse().unwrap();
        assert!((size / 10 * 9..=size).contains(&found), "{found} of {size} bytes are free");
    }
}
