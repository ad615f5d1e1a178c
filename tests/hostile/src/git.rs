//! What the host reads of git's formats: a stranger's index, and the header of a guest's bundle.

use cinderbox_sandbox::printable;
use cinderbox_sandbox::testing::mock::{bundle_header, index_paths};

use crate::input::Input;

/// A whole index yields its paths, and no other yields more than its size allows.
pub fn git_index(bytes: &[u8]) {
    let mut input = Input(bytes);
    let (version, hash_len) = (input.pick(&[2, 3, 4]), input.pick(&[20, 32]));
    let paths = input.list(12, |input| {
        let parts = input.list(40, |input| input.pick(&["a", "/", "folder/", "\n", "ö"]));
        (parts.concat() + "f").into_bytes()
    });
    let mut index = [*b"DIRC", u32::to_be_bytes(version), u32::try_from(paths.len()).unwrap().to_be_bytes()].concat();
    let mut previous: &[u8] = b"";
    for path in &paths {
        let mut entry = vec![input.byte(); 40 + hash_len];
        entry.extend(if version > 2 && input.one_in(3) { &[0x40, 0, 0x40, 0][..] } else { &[0, 0] });
        if version == 4 {
            let shared = previous.iter().zip(path).take_while(|(a, b)| a == b).count();
            entry.extend([&offset_number(previous.len() - shared), &path[shared..], b"\0"].concat());
        } else {
            entry.extend(path);
            entry.resize((entry.len() + 1).next_multiple_of(8), 0);
        }
        index.extend(entry);
        previous = path;
    }
    let damaged = input.damage(&mut index);
    assert!(damaged || index_paths(&index, hash_len) == paths, "{}", index.escape_ascii());
    for index in [&index, bytes] {
        let found = index_paths(index, hash_len);
        assert!(found.len() <= index.len() / 60 && found.iter().all(|path| path.len() <= 4096 && !path.contains(&0)));
    }
}

/// The variable-width number of gitformat-pack(5).
fn offset_number(mut value: usize) -> Vec<u8> {
    let low = |value: usize| u8::try_from(value & 0x7f).unwrap();
    let mut digits = vec![low(value)];
    while value >= 0x80 {
        value = (value >> 7) - 1;
        digits.insert(0, low(value) | 0x80);
    }
    digits
}

/// The header that the host writes is plain text, names only refs, and keeps each of the guest's tips.
pub fn git_bundle(bytes: &[u8]) {
    const NAMES: [&str; 8] = [
        "refs/heads/a",
        "HEAD",
        "refs/tags/ö",
        "refs/heads/../../config",
        "refs/heads/\x1b[2J",
        "-x",
        "refs/a.lock",
        "",
    ];
    let mut input = Input(bytes);
    let (signature, width) = input.pick(&[("# v2 git bundle\n", 40), ("# v3 git bundle\n@object-format=sha256\n", 64)]);
    let id = |input: &mut Input<'_>| format!("{:02x}", input.byte()).repeat(width / 2);
    let prerequisites = input.list(3, |input| format!("-{} \x1b]0;subject\x07\n", id(input)));
    let tips = input.list(6, |input| (id(input), input.pick(&NAMES)));
    let refs: String = tips.iter().map(|(id, name)| format!("{id} {name}\n")).collect();
    let mut bundle = format!("{signature}{}{refs}\nPACK", prerequisites.concat()).into_bytes();
    let damaged = input.damage(&mut bundle);

    let Some((header, pack)) = bundle_header(&bundle) else { return assert!(damaged || tips.is_empty()) };
    assert_eq!(printable(header.as_bytes()), header);
    assert!(bundle.ends_with(pack) && (damaged || pack == b"PACK"));
    assert!(damaged || tips.iter().all(|(id, _)| header.contains(&format!("{id} refs/"))), "{header}");
    let names = header.lines().skip(1).filter_map(|line| Some(line.split_once(' ')?.1));
    names.for_each(|name| assert!(name.starts_with("refs/") && !name.contains("..") && !name.contains(' '), "{name}"));
    assert_eq!(bundle_header(&[header.as_bytes(), pack].concat()), Some((header.clone(), pack)));
}
