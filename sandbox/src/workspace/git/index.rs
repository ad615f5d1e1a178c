//! The paths in git's index, which may be a stranger's.

/// What all paths may take together. In version 4, each can repeat the one before it at almost no cost.
const MAX_PATHS: usize = 256 << 20;
const MAX_PATH: usize = 4096;

/// What cannot be read is left out. It then counts as untracked, so the ignore rules decide.
pub fn paths(index: &[u8], hash_len: usize) -> Vec<Vec<u8>> {
    let mut paths = Vec::new();
    let _ = list(index, hash_len, &mut paths);
    paths
}

/// Reads versions 2 to 4 of the format in gitformat-index(5).
fn list(index: &[u8], hash_len: usize, paths: &mut Vec<Vec<u8>>) -> Option<()> {
    const STAT_LEN: usize = 40;
    const EXTENDED: u8 = 0x40;
    let (version, rest) = index.strip_prefix(b"DIRC")?.split_first_chunk()?;
    let (count, mut rest) = rest.split_first_chunk()?;
    let (is_packed, mut path) = (u32::from_be_bytes(*version) == 4, Vec::new());
    let mut room = MAX_PATHS;
    for _ in 0..u32::from_be_bytes(*count) {
        let mut at = STAT_LEN + hash_len;
        at += if rest.get(at)? & EXTENDED == 0 { 2 } else { 4 };
        let mut dropped = path.len();
        if is_packed {
            // How much of the previous path this one does not share.
            let digits = &rest[at.min(rest.len())..];
            let digits = &digits[..=digits.iter().take(4).position(|byte| byte & 0x80 == 0)?];
            dropped = digits.iter().fold(0, |sum, byte| (sum << 7) + usize::from(byte & 0x7f) + 1) - 1;
            at += digits.len();
        }
        let len = rest.get(at..)?.iter().position(|&byte| byte == 0)?;
        path.truncate(path.len().checked_sub(dropped)?);
        path.extend(&rest[at..at + len]);
        room = room.checked_sub(path.len()).filter(|_| path.len() <= MAX_PATH)?;
        paths.push(path.clone());
        rest = rest.get(if is_packed { at + len + 1 } else { (at + len + 1).next_multiple_of(8) }..)?;
    }
    Some(())
}
