//! The patterns of gitignore(5) and gitattributes(5), as seen from a folder below their file.

use std::collections::BTreeSet;
use std::path::Path;

use globset::Glob;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Ignore,
    /// Attributes follow each pattern.
    Attributes,
}

/// The patterns of `text` that can match below `within`, spelled from there. The others would tell of the rest.
pub fn rebase(text: &[u8], syntax: Syntax, within: &Path) -> Vec<u8> {
    if within.as_os_str().is_empty() {
        return [text, b"\n"].concat();
    }
    let mut rebased = Vec::new();
    for line in text.split(|byte| *byte == b'\n').filter(|line| !line.starts_with(b"#")) {
        let (negation, rule) = line.trim_ascii_end().split_at(usize::from(line.starts_with(b"!")));
        let end = rule.iter().position(u8::is_ascii_whitespace).filter(|_| syntax == Syntax::Attributes);
        let (pattern, attributes) = rule.split_at(end.unwrap_or(rule.len()));
        let (pattern, slash) = pattern.split_at(pattern.len() - usize::from(pattern.ends_with(b"/")));
        if !pattern.contains(&b'/') {
            rebased.extend([line, b"\n"].concat());
            continue;
        }
        let parts: Vec<_> = pattern.strip_prefix(b"/").unwrap_or(pattern).split(|byte| *byte == b'/').collect();
        for rest in starts_of_rest(&parts, within).into_iter().map(|start| parts[start..].join(&b'/')) {
            rebased.extend([negation, b"/", &rest, slash, attributes, b"\n"].concat());
        }
    }
    rebased
}

/// Where in `parts` a match can go on, once it has passed the folders of `within`.
fn starts_of_rest(parts: &[&[u8]], within: &Path) -> BTreeSet<usize> {
    let mut starts = BTreeSet::from([0]);
    for name in within {
        let mut next = BTreeSet::new();
        for (at, part) in parts.iter().enumerate() {
            if !starts.contains(&at) {
                continue;
            }
            if *part == b"**" {
                // It takes this folder, or none.
                next.insert(at);
                starts.insert(at + 1);
            } else if Glob::new(&String::from_utf8_lossy(part)).is_ok_and(|glob| glob.compile_matcher().is_match(name))
            {
                next.insert(at + 1);
            }
        }
        starts = next;
    }
    starts.remove(&parts.len());
    starts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_keeps_what_it_matches_in_the_folder_and_nothing_else() {
        for (syntax, text, expected) in [
            (Syntax::Ignore, "*.o\nbuild/", "*.o\nbuild/\n"),
            (Syntax::Ignore, "/packages/a/my file\n!packages/*/dist/\r", "/my file\n!/dist/\n"),
            (Syntax::Ignore, "/secret\npackages/b/x\npackages/a", ""),
            (Syntax::Ignore, "**/a/out", "/**/a/out\n/out\n"),
            (Syntax::Attributes, "packages/*/assets/** filter=lfs", "/assets/** filter=lfs\n"),
            (Syntax::Attributes, "packages/** -text", "/** -text\n"),
        ] {
            assert_eq!(String::from_utf8(rebase(text.as_bytes(), syntax, "packages/a".as_ref())).unwrap(), expected);
        }
    }
}
