//! COPY and ADD.

use super::expand;
use super::flags::{self, Flags};
use super::graph::Node;
use super::scope::is_known;
use super::state::State;
use super::syntax::{Instruction, Kind, Transfer};
use crate::base::{Error, Result, one_line};
use crate::build::patterns::NamePattern;
use crate::build::plan::{Copy, Files, Source};

pub fn plan(instruction: &Instruction, transfer: &Transfer, node: &Node, state: &State) -> Result<Copy> {
    let Instruction { line, flags, kind } = instruction;
    let keyword = line.keyword();
    let mut sources = Vec::new();
    for path in &transfer.paths {
        let path = expand::word(path, &state.scope)?;
        check_source(&keyword, &path)?;
        sources.push(Source::Path(if path.is_empty() { ".".into() } else { path }));
    }
    check_flags(&keyword, flags)?;
    for document in &line.documents {
        if document.name.contains('/') || matches!(document.name.as_str(), "." | "..") {
            let message = format!("the here-document {} is not named like a file", one_line(&document.name));
            return Err(Error::invalid(message, "choose a name such as EOF"));
        }
        let text = document.contents();
        let contents = if document.is_quoted { text } else { expand::document(&text, &state.scope)? };
        sources.push(Source::Inline { name: document.name.clone(), contents });
    }
    let flag = |name| expand::word(flags.get(name).unwrap_or_default(), &state.scope);
    Ok(Copy {
        from: flags.get("from").and_then(|name| node.origins.get(name)).cloned().unwrap_or(Files::Context),
        sources,
        destination: destination(&expand::word(&transfer.destination, &state.scope)?, state),
        owner: Some(flag("chown")?).filter(|owner| !owner.is_empty()),
        permissions: permissions(&keyword, &flag("chmod")?)?,
        unpacks: flags.switch("unpack").unwrap_or(matches!(kind, Kind::Add(_))),
    })
}

fn check_flags(keyword: &str, flags: &Flags) -> Result<()> {
    let refusals = [
        ("parents", "copy each folder to its own destination"),
        ("exclude", "list what to leave out in .dockerignore"),
        ("checksum", "check the file with RUN sha256sum"),
        ("keep-git-dir", "use RUN git clone, and grant its host with --allow"),
    ];
    match refusals.iter().find(|(name, _)| flags.get(name).is_some() && flags.switch(name) != Some(false)) {
        Some((name, remedy)) => Err(Error::invalid(format!("{keyword} --{name} is not supported"), remedy)),
        None => Ok(()),
    }
}

fn check_source(keyword: &str, path: &str) -> Result<()> {
    let starts_with = |prefixes: &[&str]| prefixes.iter().any(|prefix| path.starts_with(prefix));
    let is_url = starts_with(&["http://", "https://"]);
    // The address stays out of the message, since it may hold a password.
    if starts_with(&["git@", "git://", "ssh://"]) || is_url && (path.ends_with(".git") || path.contains(".git#")) {
        let message = format!("{keyword} of a git repository is not supported");
        return Err(Error::invalid(message, "use RUN git clone, and grant its host with --allow"));
    }
    if is_url {
        let message = format!("{keyword} of a URL is not supported");
        return Err(Error::invalid(message, "download it with RUN curl, and grant its host with --allow"));
    }
    for name in path.split('/').filter(|name| is_known(name)) {
        NamePattern::parse(name)?;
    }
    Ok(())
}

fn destination(written: &str, state: &State) -> String {
    let mut path = state.resolve(written);
    if matches!(written.rsplit('/').next(), Some("" | "." | "..")) && path != "/" {
        path.push('/');
    }
    path
}

fn permissions(keyword: &str, mode: &str) -> Result<Option<u16>> {
    if mode.is_empty() || !is_known(mode) {
        return Ok(None);
    }
    let message = format!("{keyword} --chmod={} is not supported", one_line(mode));
    flags::permissions(mode).map(Some).ok_or_else(|| Error::invalid(message, "write the mode in octal, as in 755"))
}
