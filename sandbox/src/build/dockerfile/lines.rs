//! Cuts a Dockerfile into one line for each instruction, with its here-documents.
//!
//! parse-dockerfile finds a here-document only at the very start of a RUN, and leaves continuations in shell commands.
//! So it is given these lines, one at a time.

use std::ops::Range;

use super::words;
use crate::base::{Error, Result, one_line};

pub struct Line {
    /// Such as `Dockerfile:7`.
    pub place: String,
    pub text: String,
    pub documents: Vec<HereDocument>,
}

#[derive(Clone)]
pub struct HereDocument {
    /// Where its `<<NAME` is in the line.
    pub span: Range<usize>,
    pub name: String,
    pub is_quoted: bool,
    strips_tabs: bool,
    /// As it was written.
    pub body: String,
}

impl HereDocument {
    pub fn contents(&self) -> String {
        if !self.strips_tabs {
            return self.body.clone();
        }
        self.body.split_inclusive('\n').map(|line| line.trim_start_matches('\t')).collect()
    }
}

impl Line {
    /// The instruction's name in capitals.
    pub fn keyword(&self) -> String {
        self.text.split_whitespace().next().unwrap_or_default().to_ascii_uppercase()
    }

    pub fn summary(&self) -> String {
        const MAX_LEN: usize = 100;
        let bodies = self.documents.iter().flat_map(|document| document.body.split_whitespace());
        let mut summary = self.keyword();
        for word in self.text.split_whitespace().skip(1).chain(bodies).take(MAX_LEN) {
            summary.extend([" ", word]);
        }
        summary = one_line(&summary);
        if summary.len() > MAX_LEN {
            summary.replace_range(summary.floor_char_boundary(MAX_LEN - 3).., "...");
        }
        summary
    }
}

/// `name` is what errors call the file.
pub fn read(name: &str, text: &str, escape: char) -> Result<Vec<Line>> {
    let mut lines = Vec::new();
    let mut rest = text.lines().map(|line| line.trim_end_matches('\r')).zip(1..);
    while let Some((mut part, number)) = rest.find(|(line, _)| has_content(line)) {
        let mut joined = String::new();
        while let Some(start) = before_continuation(part, escape) {
            joined.push_str(start);
            part = rest.find(|(line, _)| has_content(line)).map_or("", |(line, _)| line);
        }
        joined.push_str(part);
        let mut line = Line { place: format!("{name}:{number}"), text: joined.trim().into(), documents: Vec::new() };
        if matches!(line.keyword().as_str(), "RUN" | "COPY" | "ADD") {
            line.documents = announced_documents(&line.text);
        }
        for document in &mut line.documents {
            read_body(document, rest.by_ref().map(|(line, _)| line)).map_err(|error| error.prefixed(&line.place))?;
        }
        if !line.text.is_empty() {
            lines.push(line);
        }
    }
    Ok(lines)
}

fn has_content(line: &str) -> bool {
    line.trim_start().chars().next().is_some_and(|first| first != '#')
}

fn before_continuation(line: &str, escape: char) -> Option<&str> {
    line.trim_end_matches([' ', '\t']).strip_suffix(escape).filter(|start| !start.ends_with(escape))
}

/// The here-documents that `text` opens, as yet without bodies.
fn announced_documents(text: &str) -> Vec<HereDocument> {
    let mut documents = Vec::new();
    let mut is_arithmetic = false;
    // These are the shell's words, whatever the file's escape character is.
    let mut spans = words::spans(text, '\\').into_iter();
    while let Some(mut span) = spans.next() {
        let word = &text[span.clone()];
        let operand = word.trim_start_matches(|character: char| character.is_ascii_digit()).strip_prefix("<<");
        // In $((1 << 4)) it is a shift.
        let Some(operand) = operand.filter(|_| !is_arithmetic) else {
            if word.contains("((") || word.contains("))") {
                is_arithmetic = word.rfind("((") > word.rfind("))") && !word.contains(['"', '\'']);
            }
            continue;
        };
        let strips_tabs = operand.starts_with('-');
        let mut delimiter = operand.strip_prefix('-').unwrap_or(operand);
        if delimiter.is_empty()
            && let Some(next) = spans.next()
        {
            span.end = next.end;
            delimiter = &text[next];
        }
        let name = words::unquote(delimiter, '\\');
        if !name.is_empty() && !name.contains('<') {
            documents.push(HereDocument { span, is_quoted: name != delimiter, name, strips_tabs, body: String::new() });
        }
    }
    documents
}

fn read_body<'a>(document: &mut HereDocument, lines: impl Iterator<Item = &'a str>) -> Result<()> {
    for line in lines {
        if document.name == if document.strips_tabs { line.trim_start_matches('\t') } else { line } {
            return Ok(());
        }
        document.body.extend([line, "\n"]);
    }
    let name = one_line(&document.name);
    Err(Error::invalid(format!("the here-document {name} has no end"), format!("end it with a line of only {name}")))
}
