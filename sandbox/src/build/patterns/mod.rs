//! Docker's wildcards, in `.dockerignore` and in the sources of a copy.

pub(super) mod glob;
#[cfg(test)]
mod tests;

use std::iter::{Peekable, repeat_n};
use std::str::Chars;

use self::glob::{Matcher, Token};
use crate::base::{Error, Result, one_line};

/// The lines of a `.dockerignore`. Paths start at the context's top, with no slash at either end.
#[derive(Default)]
pub struct Ignore {
    rules: Vec<Rule>,
}

struct Rule {
    tokens: Vec<Token>,
    /// Text that every match has. Looking for it rules out most paths quickly.
    literal: String,
    is_exception: bool,
}

impl Ignore {
    /// `name` is what errors call the file.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let mut rules = Vec::new();
        for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            if !line.starts_with('#') && !line.trim().is_empty() {
                let at_line = |error: Error| error.prefixed(format_args!("{}:{}", one_line(name), index + 1));
                rules.push(Rule::parse(line.trim()).map_err(at_line)?);
            }
        }
        Ok(Self { rules })
    }

    pub fn excludes(&self, path: &[u8]) -> bool {
        let path = decode(path);
        !path.is_empty() && self.rules.iter().rfind(|rule| rule.covers(&path)).is_some_and(|rule| !rule.is_exception)
    }

    /// Whether an exception could bring back something inside `folder`, which is excluded.
    pub fn may_spare_inside(&self, folder: &[u8]) -> bool {
        let folder = decode(folder);
        // A rule that covers the folder overrules all before it.
        let mut later = self.rules.iter().rev().take_while(|rule| rule.is_exception || !rule.covers(&folder));
        later.any(|rule| rule.is_exception && rule.may_match_inside(&folder))
    }
}

impl Rule {
    fn parse(line: &str) -> Result<Self> {
        let exception = line.strip_prefix('!').map(str::trim);
        if exception == Some("") {
            return Err(Error::invalid("! has no pattern after it", "name what to keep, as in !README.md"));
        }
        let pattern = clean(exception.unwrap_or(line));
        let tokens = match pattern.strip_prefix("**") {
            // Docker takes this for a plain suffix, so it may start in the middle of a name.
            Some(suffix) if !suffix.starts_with('/') && !suffix.contains(['*', '?', '[', ']', '\\']) => {
                [Token::Text].into_iter().chain(suffix.chars().map(Token::Literal)).collect()
            }
            _ => tokenize(&pattern, true).ok_or_else(|| malformed(line))?,
        };
        let runs = tokens.split(|token| !matches!(token, Token::Literal(_)));
        let longest = runs.max_by_key(|run| run.len()).unwrap_or_default();
        let literal = longest.iter().filter_map(|token| if let Token::Literal(it) = token { Some(it) } else { None });
        Ok(Self { literal: literal.collect(), tokens, is_exception: exception.is_some() })
    }

    /// Whether it matches `path` or a folder above it.
    fn covers(&self, path: &str) -> bool {
        if !path.contains(&self.literal) {
            return false;
        }
        let mut matcher = Matcher::new(&self.tokens);
        for character in path.chars() {
            if character == '/' && matcher.is_match() {
                return true;
            }
            if !matcher.can_continue() {
                return false;
            }
            matcher.feed(character);
        }
        matcher.is_match()
    }

    fn may_match_inside(&self, folder: &str) -> bool {
        let mut matcher = Matcher::new(&self.tokens);
        folder.chars().chain(['/']).for_each(|character| matcher.feed(character));
        matcher.can_continue()
    }
}

/// One name in a source's path, by the rules of Go's `filepath.Match`.
pub struct NamePattern {
    tokens: Vec<Token>,
}

impl NamePattern {
    /// None if it has no wildcard.
    pub fn parse(name: &str) -> Result<Option<Self>> {
        let mut characters = name.chars();
        while let Some(character) = characters.next() {
            match character {
                '\\' => drop(characters.next()),
                '*' | '?' | '[' => {
                    return Ok(Some(Self { tokens: tokenize(name, false).ok_or_else(|| malformed(name))? }));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        let mut matcher = Matcher::new(&self.tokens);
        decode(name).chars().for_each(|character| matcher.feed(character));
        matcher.is_match()
    }
}

fn malformed(pattern: &str) -> Error {
    Error::invalid(
        format!("the pattern {} is malformed", one_line(pattern)),
        "write a set of characters as [a-z], a plain [ as [[] and a plain \\ as \\\\",
    )
}

/// As in Go, each byte that is not UTF-8 counts as one character.
fn decode(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(repeat_n(char::REPLACEMENT_CHARACTER, chunk.invalid().len()));
    }
    text
}

/// `pattern` without needless slashes and dots. One that leaves the context keeps its `..`, and so matches nothing.
fn clean(pattern: &str) -> String {
    let mut parts = Vec::new();
    for part in pattern.split('/') {
        match part {
            "" | "." => {}
            ".." if pattern.starts_with('/') || parts.last().is_some_and(|last| *last != "..") => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// None if `pattern` is malformed.
fn tokenize(pattern: &str, has_double_star: bool) -> Option<Vec<Token>> {
    let mut tokens = Vec::new();
    let mut rest = pattern.chars().peekable();
    while let Some(character) = rest.next() {
        match character {
            '*' if has_double_star && rest.next_if_eq(&'*').is_some() => {
                rest.next_if_eq(&'/');
                match rest.peek() {
                    Some(_) => tokens.extend([Token::Folders, Token::InFolders]),
                    None => tokens.push(Token::Text),
                }
            }
            '*' => tokens.push(Token::Name),
            '?' => tokens.push(Token::Class { is_negated: true, ranges: vec![('/', '/')] }),
            '[' => tokens.push(class(&mut rest)?),
            '\\' => tokens.push(Token::Literal(rest.next()?)),
            _ => tokens.push(Token::Literal(character)),
        }
    }
    Some(tokens)
}

/// Reads what follows a `[`.
fn class(rest: &mut Peekable<Chars>) -> Option<Token> {
    let member = |rest: &mut Peekable<Chars>| match rest.next()? {
        '-' | ']' => None,
        '\\' => rest.next(),
        character => Some(character),
    };
    let is_negated = rest.next_if_eq(&'^').is_some();
    let mut ranges = Vec::new();
    while ranges.is_empty() || rest.next_if_eq(&']').is_none() {
        let low = member(rest)?;
        let high = if rest.next_if_eq(&'-').is_some() { member(rest)? } else { low };
        ranges.push((low, high));
    }
    Some(Token::Class { is_negated, ranges })
}
