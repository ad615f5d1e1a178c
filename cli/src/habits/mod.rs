//! What people type because Docker taught them to, and one line with our way to do it.
//!
//! All of this runs only after something has failed, so a valid command line pays nothing and keeps its meaning.

mod image_first;
mod lessons;

use std::error::Error as _;
use std::fmt;

use clap::error::{ContextKind, ContextValue, ErrorKind};

pub use self::image_first::explain_missing_program;

/// A value parser's error that is printed alone, without clap's words around it.
#[derive(Debug)]
pub struct Lesson(pub &'static str);

impl fmt::Display for Lesson {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Lesson {}

/// Replaces the `error` of this process's command line with a lesson, if there is one for it.
pub fn explain(mut error: clap::Error) -> clap::Error {
    if let Some(line) = lesson(&error) {
        return clap::Error::raw(error.kind(), line);
    }
    // clap advises putting `--` before an unknown flag, which would make it the name of the program to run.
    if let Some(ContextValue::StyledStrs(mut tips)) = error.remove(ContextKind::Suggested) {
        tips.retain(|tip| !tip.to_string().contains("as a value"));
        if !tips.is_empty() {
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(tips));
        }
    }
    error
}

fn lesson(error: &clap::Error) -> Option<String> {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let command = match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["image", "ls" | "list", ..] => "images",
        ["image", "rm", ..] => "rmi",
        ["image", "pull", ..] => "pull",
        ["ps" | "list", ..] => "ls",
        [first, ..] => first,
        [] => return None,
    };
    match error.kind() {
        ErrorKind::ValueValidation => error.source()?.downcast_ref::<Lesson>().map(Lesson::to_string),
        ErrorKind::InvalidSubcommand => {
            let unknown = error.get(ContextKind::InvalidSubcommand)?.to_string();
            let name = if unknown == command { unknown } else { format!("{command} {unknown}") };
            lessons::for_command(&name).map(|way| format!("there is no `{name}`: {way}"))
        }
        ErrorKind::UnknownArgument => match error.get(ContextKind::InvalidArg)?.to_string() {
            flag if flag.starts_with('-') => {
                lessons::for_flag(command, &flag).map(|way| format!("`{command}` has no {flag}: {way}"))
            }
            word if command == "create" => Some(image_first::explain_to_create(&word, &words)),
            _ => None,
        },
        _ => None,
    }
}
