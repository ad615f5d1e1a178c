//! A three-way merge of text, line by line.

use std::ops::Range;

use similar::DiffTag;

use super::patch::{diff_lines, lines};

/// Lines of the base, and what one side has in their place.
#[derive(PartialEq, Eq)]
struct Edit<'a> {
    base: Range<usize>,
    lines: &'a [&'a [u8]],
}

/// Both sides' changes to `base`, unless they differ on one line or on neighbouring ones, as to git.
pub fn merge(base: &[u8], ours: &[u8], theirs: &[u8]) -> Option<Vec<u8>> {
    let [base, ours, theirs] = [base, ours, theirs].map(lines);
    let mut all: Vec<_> = edits(&base, &ours).into_iter().chain(edits(&base, &theirs)).collect();
    all.sort_by_key(|edit| (edit.base.start, edit.base.end));
    all.dedup();
    if all.windows(2).any(|pair| pair[1].base.start <= pair[0].base.end) {
        return None;
    }
    let (mut merged, mut copied) = (Vec::new(), 0);
    for edit in all {
        merged.extend(base[copied..edit.base.start].concat());
        merged.extend(edit.lines.concat());
        copied = edit.base.end;
    }
    merged.extend(base[copied..].concat());
    Some(merged)
}

/// In order, and with an unchanged line between any two.
fn edits<'a>(base: &[&[u8]], side: &'a [&'a [u8]]) -> Vec<Edit<'a>> {
    let (mut edits, mut at) = (Vec::new(), (0, 0));
    let steps = diff_lines(base, side);
    for run in steps.chunk_by(|a, b| (a.tag() == DiffTag::Equal) == (b.tag() == DiffTag::Equal)) {
        let end = run.iter().fold(at, |at, step| (at.0 + step.old_range().len(), at.1 + step.new_range().len()));
        if run[0].tag() != DiffTag::Equal {
            edits.push(Edit { base: at.0..end.0, lines: &side[at.1..end.1] });
        }
        at = end;
    }
    edits
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a line.
    fn merged(base: &str, ours: &str, theirs: &str) -> Option<String> {
        let [base, ours, theirs] =
            [base, ours, theirs].map(|text| text.bytes().flat_map(|line| [line, b'\n']).collect::<Vec<_>>());
        let merged = merge(&base, &ours, &theirs);
        assert_eq!(merged, merge(&base, &theirs, &ours));
        merged.map(|text| String::from_utf8(text).unwrap().replace('\n', ""))
    }

    #[test]
    fn changes_that_are_apart_or_alike_are_merged() {
        for (ours, theirs, expected) in [
            ("Xbcde", "abcdY", "XbcdY"),
            ("bcde", "abcdeY", "bcdeY"),
            ("aXcde", "aXcdY", "aXcdY"),
            ("Xabcde", "abde", "Xabde"),
        ] {
            assert_eq!(merged("abcde", ours, theirs).as_deref(), Some(expected));
        }
    }

    #[test]
    fn changes_that_overlap_or_touch_are_not() {
        for (ours, theirs) in
            [("aXcde", "aYcde"), ("aXcde", "abYde"), ("abXcde", "abYcde"), ("ae", "abYde"), ("", "abcdY")]
        {
            assert_eq!(merged("abcde", ours, theirs), None, "{ours} {theirs}");
        }
    }

    #[test]
    fn line_ends_stay_as_they_are() {
        assert_eq!(merge(b"a\r\nb\r\nc", b"X\r\nb\r\nc", b"a\r\nb\r\nY").unwrap(), b"X\r\nb\r\nY");
    }
}
