//! Parses a Dockerfile into stages of instructions. Nothing is expanded yet.

use std::ops::Range;

use parse_dockerfile::{self as parser, Instruction as Parsed, JsonOrStringArray, UnescapedString};

use super::flags::Flags;
use super::lines::{self, HereDocument, Line};
use super::words;
use crate::base::{Error, Result, one_line};

pub struct Dockerfile {
    pub escape: char,
    /// The ARGs before the first FROM.
    pub preamble: Vec<Instruction>,
    pub stages: Vec<Section>,
}

/// A stage as it was written.
pub struct Section {
    pub place: String,
    pub base: String,
    pub platform: Option<String>,
    /// In lower case.
    pub name: Option<String>,
    pub instructions: Vec<Instruction>,
}

pub struct Instruction {
    pub line: Line,
    pub flags: Flags,
    pub kind: Kind,
}

pub enum Kind {
    From {
        base: String,
        name: Option<String>,
    },
    Arg(Vec<Declaration>),
    Env(Vec<(String, String)>),
    Run(Command),
    Cmd(Command),
    Entrypoint(Command),
    Shell(Vec<String>),
    Copy(Transfer),
    Add(Transfer),
    User(String),
    Workdir(String),
    Onbuild,
    /// It says something that images do not keep here. Its words must still expand.
    Metadata(Vec<String>),
}

pub struct Declaration {
    pub name: String,
    pub default: Option<String>,
}

pub enum Command {
    Exec(Vec<String>),
    Shell(String),
    /// A here-document with no command before or after it.
    Script(HereDocument),
}

/// The arguments of COPY or ADD.
pub struct Transfer {
    pub paths: Vec<String>,
    pub destination: String,
}

/// The parser takes no instruction outside a stage.
const ANY_STAGE: &str = "FROM scratch\n";

/// `name` is what errors call the file.
pub fn parse(name: &str, text: &str) -> Result<Dockerfile> {
    if let Some(index) = text.lines().position(|line| line.contains('\0')) {
        return Err(holds_nul().prefixed(format_args!("{name}:{}", index + 1)));
    }
    let escape = escape_directive(name, text)?;
    let mut file = Dockerfile { escape, preamble: Vec::new(), stages: Vec::new() };
    for line in lines::read(name, text, escape)? {
        let (flags, kind) = parse_line(&line, escape).map_err(|error| error.prefixed(&line.place))?;
        match (kind, file.stages.last_mut()) {
            (Kind::From { base, name }, _) => {
                let platform = flags.get("platform").map(String::from);
                file.stages.push(Section { place: line.place, base, platform, name, instructions: Vec::new() });
            }
            (kind, Some(stage)) => stage.instructions.push(Instruction { line, flags, kind }),
            (kind @ Kind::Arg(_), None) => file.preamble.push(Instruction { line, flags, kind }),
            (_, None) => {
                let message = format!("{}: {} comes before the first FROM", line.place, line.keyword());
                return Err(Error::invalid(message, "put FROM IMAGE above it; only ARG may come earlier"));
            }
        }
    }
    if file.stages.is_empty() {
        let fault = if file.preamble.is_empty() { "has no instructions" } else { "has no FROM" };
        return Err(Error::invalid(format!("{name} {fault}"), "start a stage with FROM IMAGE"));
    }
    Ok(file)
}

fn holds_nul() -> Error {
    Error::invalid("the line holds a NUL byte", "remove it, and check that the file is text")
}

fn escape_directive(name: &str, text: &str) -> Result<char> {
    let comments = text.lines().map(str::trim).take_while(|line| line.starts_with('#'));
    let header: String = comments.flat_map(|line| [line, "\n"]).chain([ANY_STAGE]).collect();
    match parser::parse(&header) {
        Ok(file) => Ok(file.parser_directives.escape.map_or('\\', |directive| directive.value.value)),
        Err(error) => {
            let message = format!("{name}:{}: {}", error.line(), one_line(&format!("{error:#}")));
            Err(Error::invalid(message, "the escape character is \\ or `"))
        }
    }
}

fn parse_line(line: &Line, escape: char) -> Result<(Flags, Kind)> {
    let keyword = line.keyword();
    if keyword == "ONBUILD" {
        return Ok((Flags::default(), Kind::Onbuild));
    }
    let spans = words::spans(&line.text, escape);
    let flag_spans: Vec<_> =
        spans.into_iter().skip(1).take_while(|at| line.text[at.clone()].starts_with("--")).collect();
    let source = format!("{ANY_STAGE}{}", disguise(line, &flag_spans));
    let parsed = parser::parse(&source)
        .map_err(|error| Error::invalid(one_line(&format!("{error:#}")), usage(&keyword)))?
        .instructions
        .pop();
    let flags = Flags::parse(&keyword, flag_spans.into_iter().map(|span| &line.text[span]), escape)?;
    let kind = match parsed {
        Some(Parsed::From(from)) => {
            let name = from.as_.map(|(_, name)| stage_name(&name.value)).transpose()?;
            Kind::From { base: from.image.value.into(), name }
        }
        Some(Parsed::Arg(arg)) => Kind::Arg(declarations(&arg.arguments.value, escape)?),
        Some(Parsed::Env(env)) => Kind::Env(pairs(&keyword, &env.arguments.value, escape)?),
        Some(Parsed::Label(label)) => {
            let pairs = pairs(&keyword, &label.arguments.value, escape)?;
            Kind::Metadata(pairs.into_iter().flat_map(<[String; 2]>::from).collect())
        }
        Some(Parsed::Run(run)) => Kind::Run(command(line, &run.arguments)?),
        Some(Parsed::Cmd(cmd)) if keyword == "CMD" => Kind::Cmd(command(line, &cmd.arguments)?),
        Some(Parsed::Cmd(cmd)) => Kind::Entrypoint(command(line, &cmd.arguments)?),
        Some(Parsed::Shell(shell)) => Kind::Shell(strings(&shell.arguments)?),
        Some(Parsed::Copy(copy)) => Kind::Copy(transfer(line, &copy.src, &copy.dest)?),
        Some(Parsed::Add(add)) => Kind::Add(transfer(line, &add.src, &add.dest)?),
        Some(Parsed::User(user)) => Kind::User(user.arguments.value.into()),
        Some(Parsed::Workdir(workdir)) => Kind::Workdir(workdir.arguments.value.into()),
        Some(Parsed::Stopsignal(signal)) => Kind::Metadata(vec![signal.arguments.value.into()]),
        Some(Parsed::Expose(expose)) => Kind::Metadata(vec![strings(&expose.arguments)?.join(" ")]),
        Some(Parsed::Volume(volume)) => match &volume.arguments {
            JsonOrStringArray::Json(paths) => Kind::Metadata(strings(&paths.value)?),
            JsonOrStringArray::String(paths) => Kind::Metadata(vec![strings(paths)?.join(" ")]),
        },
        Some(Parsed::Healthcheck(_) | Parsed::Maintainer(_)) => Kind::Metadata(Vec::new()),
        _ => return Err(Error::invalid(format!("{} is not supported", one_line(&keyword)), "remove the line")),
    };
    Ok((flags, kind))
}

/// The line with all that the parser would misread covered up. Every byte stays in its place.
fn disguise(line: &Line, flags: &[Range<usize>]) -> String {
    let mut text = line.text.clone();
    // It would end a flag at a quoted space, and look for the bodies of here-documents.
    let flags = flags.iter().map(|flag| flag.start + 2..flag.end);
    for span in flags.chain(line.documents.iter().map(|document| document.span.clone())) {
        text.replace_range(span.clone(), &"_".repeat(span.len()));
    }
    match line.keyword().as_str() {
        // It refuses ENTRYPOINT [], and CMD has the same grammar.
        "ENTRYPOINT" => text.replace_range(.."ENTRYPOINT".len(), "CMD       "),
        // It takes a here-string for a here-document. A list has no <<< before its first quote.
        "RUN" if text.split('"').next().is_some_and(|start| start.contains("<<<")) => text = text.replace('<', "_"),
        _ => {}
    }
    text
}

/// Where something that the parser found is in its line.
fn in_line(span: &Range<usize>) -> Range<usize> {
    span.start - ANY_STAGE.len()..span.end - ANY_STAGE.len()
}

fn usage(keyword: &str) -> String {
    let arguments = match keyword {
        "FROM" => "IMAGE [AS NAME]",
        "ARG" => "NAME[=DEFAULT]",
        "ENV" | "LABEL" => "NAME=VALUE, with quotes around a value that has spaces",
        "RUN" | "CMD" | "ENTRYPOINT" => "COMMAND",
        "COPY" | "ADD" => "SOURCE... DESTINATION",
        "SHELL" => r#"["/bin/bash", "-c"]"#,
        "USER" => "USER[:GROUP]",
        "WORKDIR" | "VOLUME" => "PATH",
        "EXPOSE" => "PORT",
        "STOPSIGNAL" => "SIGNAL",
        "MAINTAINER" => "NAME",
        "HEALTHCHECK" => "CMD COMMAND, or HEALTHCHECK NONE",
        _ => return "check its spelling, and whether the line above should end in a backslash".into(),
    };
    format!("write {keyword} {arguments}")
}

fn stage_name(written: &str) -> Result<String> {
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    if written.starts_with(|first: char| first.is_ascii_alphabetic()) && written.chars().all(is_allowed) {
        return Ok(written.to_ascii_lowercase());
    }
    let message = format!("a stage cannot be called {}", one_line(written));
    Err(Error::invalid(message, "start with a letter, and use only letters, digits, -, _ and ."))
}

fn strings(words: &[UnescapedString]) -> Result<Vec<String>> {
    words.iter().map(string).collect()
}

fn string(word: &UnescapedString) -> Result<String> {
    // JSON can spell one.
    if word.value.contains('\0') { Err(holds_nul()) } else { Ok(word.value.to_string()) }
}

fn declarations(text: &str, escape: char) -> Result<Vec<Declaration>> {
    let declaration = |word: &str| match word.split_once('=') {
        Some(("", _)) => Err(Error::invalid("ARG has no name before its =", usage("ARG"))),
        Some((name, default)) => Ok(Declaration { name: name.into(), default: Some(default.into()) }),
        None => Ok(Declaration { name: word.into(), default: None }),
    };
    words::split(text, escape).into_iter().map(declaration).collect()
}

/// `A=1 B=2`, or the older `A all the rest`.
fn pairs(keyword: &str, text: &str, escape: char) -> Result<Vec<(String, String)>> {
    let words = words::split(text, escape);
    if let [first, _, ..] = words[..]
        && !first.contains('=')
        && let Some((name, value)) = text.split_once(char::is_whitespace)
    {
        return Ok(vec![(name.into(), value.trim_start().into())]);
    }
    let pair = |word: &str| match word.split_once('=') {
        Some(("", _)) => Err(Error::invalid(format!("{keyword} has no name before its ="), usage(keyword))),
        Some((name, value)) => Ok((name.into(), value.into())),
        None => Err(Error::invalid(format!("{keyword} has no value for {}", one_line(word)), usage(keyword))),
    };
    words.into_iter().map(pair).collect()
}

fn command(line: &Line, parsed: &parser::Command) -> Result<Command> {
    let span = match parsed {
        parser::Command::Exec(words) => return Ok(Command::Exec(strings(&words.value)?)),
        parser::Command::Shell(text) => in_line(&text.span),
        _ => return Err(Error::invalid("this form of command is not supported", usage(&line.keyword()))),
    };
    if let [document] = &line.documents[..]
        && document.span == span
    {
        return Ok(Command::Script(document.clone()));
    }
    let mut text = line.text[span].to_owned();
    if serde_json::from_str::<Vec<serde::de::IgnoredAny>>(&text).is_ok() {
        return Err(Error::invalid("a list may hold only strings", "put each item in double quotes"));
    }
    for document in &line.documents {
        text.extend(["\n", &document.body, &document.name]);
    }
    Ok(Command::Shell(text))
}

fn transfer(line: &Line, sources: &[parser::Source], destination: &UnescapedString) -> Result<Transfer> {
    let is_document = |word: &UnescapedString| {
        line.documents.binary_search_by_key(&in_line(&word.span).start, |document| document.span.start).is_ok()
    };
    if is_document(destination) {
        return Err(Error::invalid("a here-document cannot be the destination", usage(&line.keyword())));
    }
    let mut paths = Vec::new();
    for source in sources {
        if let parser::Source::Path(path) = source
            && !is_document(path)
        {
            paths.push(string(path)?);
        }
    }
    Ok(Transfer { paths, destination: string(destination)? })
}
