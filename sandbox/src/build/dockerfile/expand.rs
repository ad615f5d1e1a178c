//! Removes the quotes from a word and expands its variables, as BuildKit does.

use std::iter::Peekable;
use std::str::Chars;

use super::scope::{Scope, UNKNOWN, is_known};
use super::trim::Pattern;
use crate::base::{Error, Result, one_line};

const MAX_DEPTH: usize = 32;

pub fn word(text: &str, scope: &Scope) -> Result<String> {
    Expander { text, rest: text.chars().peekable(), scope, escape: scope.escape, has_quotes: true, depth: 0 }.all()
}

/// In a here-document, quotes are plain text.
pub fn document(text: &str, scope: &Scope) -> Result<String> {
    Expander { text, rest: text.chars().peekable(), scope, escape: '\\', has_quotes: false, depth: 0 }.all()
}

struct Expander<'a> {
    text: &'a str,
    rest: Peekable<Chars<'a>>,
    scope: &'a Scope<'a>,
    escape: char,
    has_quotes: bool,
    depth: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Escapes {
    Remove,
    /// For a pattern, in which they tell a star from a wildcard.
    Keep,
}

impl Expander<'_> {
    fn all(mut self) -> Result<String> {
        self.until(None, Escapes::Remove)
    }

    fn until(&mut self, end: Option<char>, escapes: Escapes) -> Result<String> {
        let mut result = String::new();
        loop {
            match self.rest.next() {
                next if next == end => return Ok(result),
                None => return Err(self.lacks(end.unwrap_or_default())),
                Some('$') => result += &self.dollar()?,
                Some('\'') if self.has_quotes => self.single_quoted(&mut result)?,
                Some('"') if self.has_quotes => self.double_quoted(&mut result)?,
                Some(character) if character == self.escape => {
                    if escapes == Escapes::Keep {
                        result.push('\\');
                    }
                    result.extend(self.rest.next());
                }
                Some(character) => result.push(character),
            }
        }
    }

    fn single_quoted(&mut self, result: &mut String) -> Result<()> {
        loop {
            match self.rest.next().ok_or_else(|| self.lacks('\''))? {
                '\'' => return Ok(()),
                character => result.push(character),
            }
        }
    }

    fn double_quoted(&mut self, result: &mut String) -> Result<()> {
        let escape = self.escape;
        loop {
            match self.rest.next().ok_or_else(|| self.lacks('"'))? {
                '"' => return Ok(()),
                '$' => *result += &self.dollar()?,
                character if character == escape => {
                    result.push(self.rest.next_if(|next| ['"', '$', escape].contains(next)).unwrap_or(escape));
                }
                character => result.push(character),
            }
        }
    }

    /// Reads what follows a `$`.
    fn dollar(&mut self) -> Result<String> {
        if self.rest.next_if_eq(&'{').is_none() {
            let name = self.name();
            return Ok(if name.is_empty() { "$".into() } else { self.value(&name)?.unwrap_or_default() });
        }
        if self.depth == MAX_DEPTH {
            return Err(Error::invalid("the variables are nested too deeply", "set some of them with ARG first"));
        }
        self.depth += 1;
        let result = self.braced();
        self.depth -= 1;
        result
    }

    fn name(&mut self) -> String {
        if let Some(special) = self.rest.next_if(|next| "@*#?-$!".contains(*next)) {
            return special.into();
        }
        let is_number = self.rest.peek().is_some_and(char::is_ascii_digit);
        let belongs = |next: &char| next.is_ascii_digit() || !is_number && (next.is_alphanumeric() || *next == '_');
        std::iter::from_fn(|| self.rest.next_if(belongs)).collect()
    }

    fn value(&self, name: &str) -> Result<Option<String>> {
        let value = self.scope.get(name);
        self.scope.budget.spend(value.map_or(0, str::len))?;
        Ok(value.map(String::from))
    }

    /// Reads what follows a `${`.
    fn braced(&mut self) -> Result<String> {
        let name = self.name();
        let value = self.value(&name)?;
        let has_colon = self.rest.next_if_eq(&':').is_some();
        let operator = self.rest.next().ok_or_else(|| self.lacks('}'))?;
        match operator {
            _ if name.is_empty() => Err(self.unsupported()),
            '-' | '+' | '?' => {
                let word = self.until(Some('}'), Escapes::Remove)?;
                match (operator, value.filter(|value| !(has_colon && value.is_empty()))) {
                    (_, Some(value)) if !is_known(&value) => Ok(UNKNOWN.into()),
                    ('+', Some(_)) | ('-', None) => Ok(word),
                    ('?', None) => Err(required(&name, &word)),
                    (_, value) => Ok(value.unwrap_or_default()),
                }
            }
            _ if has_colon => Err(self.unsupported()),
            '}' => Ok(value.unwrap_or_default()),
            '#' | '%' | '/' => self.edited(&value.unwrap_or_default(), operator),
            _ => Err(self.unsupported()),
        }
    }

    /// Reads what follows the first `#`, `%` or `/` after a name.
    fn edited(&mut self, value: &str, operator: char) -> Result<String> {
        let is_doubled = self.rest.next_if_eq(&operator).is_some();
        let pattern = self.until(Some(if operator == '/' { '/' } else { '}' }), Escapes::Keep)?;
        let replacement = if operator == '/' { self.until(Some('}'), Escapes::Remove)? } else { String::new() };
        if !is_known(value) || !is_known(&pattern) {
            return Ok(UNKNOWN.into());
        }
        let pattern = Pattern::new(&pattern, self.scope.budget)?;
        match operator {
            '#' => pattern.trim_start(value, is_doubled),
            '%' => pattern.trim_end(value, is_doubled),
            _ => pattern.replace(value, &replacement, is_doubled),
        }
    }

    fn lacks(&self, end: char) -> Error {
        let message = format!("a closing {end} is missing in {}", one_line(self.text));
        Error::invalid(message, format!("add it, or write {} before a quote or $ that is plain text", self.escape))
    }

    fn unsupported(&self) -> Error {
        let message = format!("bad substitution in {}", one_line(self.text));
        Error::invalid(message, "write ${NAME}, or put one of :- - :+ + :? ? # ## % %% / // after the name")
    }
}

fn required(name: &str, reason: &str) -> Error {
    let (name, colon) = (one_line(name), if reason.is_empty() { "" } else { ": " });
    let message = format!("{name} needs a value{colon}{}", one_line(reason));
    Error::invalid(message, format!("declare it with ARG, and pass --build-arg {name}=VALUE"))
}
