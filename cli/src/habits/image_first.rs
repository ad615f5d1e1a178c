//! `run ubuntu bash` and `create ubuntu`: an image's name where Docker takes one. No registry is asked about it.

use std::ffi::OsString;

use cinderbox_sandbox::{Ending, Report, Store};

const WELL_KNOWN: &str = "almalinux alpine amazonlinux archlinux busybox caddy centos debian eclipse-temurin elixir \
    fedora gcc golang gradle haskell hello-world httpd mariadb maven memcached mongo mysql nginx node openjdk perl php \
    postgres pypy python rabbitmq redis rockylinux ruby rust ubuntu";
const SHELLS: [&str; 4] = ["ash", "bash", "sh", "zsh"];

/// For a run of the default image. If the guest had no program `argv[0]`, and that looks like an image, the remedy in
/// `report` becomes `--image`.
pub fn explain_missing_program(report: &mut Report, argv: &[OsString]) {
    let (Ending::NotFound, Some(message)) = (report.ending, &report.message) else { return };
    let words: Vec<_> = argv.iter().map(|word| word.to_string_lossy()).collect();
    let Some((name, rest)) = words.split_first() else { return };
    if !is_image(name, rest.first().map(|word| &**word)) {
        return;
    }
    // In `run node app.js`, what follows is no command by itself.
    let is_program = |word: &str| word.starts_with('/') || !(word.starts_with('-') || word.contains('.'));
    let command = match rest {
        [] => String::new(),
        [program, ..] if is_program(program) && rest.iter().all(|word| is_plain(word)) => {
            format!(" {}", rest.join(" "))
        }
        _ => " CMD...".into(),
    };
    let (cause, remedies) = message.split_once('\n').unwrap_or((message, ""));
    // Lines after the first remedy are about other things, such as the workspace.
    let others = remedies.find('\n').map_or("", |end| &remedies[end..]);
    report.message = Some(format!("{cause}; if it is an image, use `cinderbox run --image {name}{command}`{others}"));
}

/// `word` is the first among the command line's `words` that is no option.
pub fn explain_to_create(word: &str, words: &[String]) -> String {
    if words.iter().any(|word| matches!(word.split('=').next(), Some("--image" | "--from"))) {
        return "`create` takes only options: name the sandbox with --name, then use `cinderbox exec NAME CMD`".into();
    }
    let image = if is_plain(word) { word } else { "IMAGE" };
    format!("`create` takes only options: use `cinderbox create --image {image}` for an image, and --name for a name")
}

fn is_image(name: &str, next: Option<&str>) -> bool {
    if !is_plain(name) || !name.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        return false;
    }
    let has_registry = name.split_once('/').is_some_and(|(host, _)| host.contains('.') || host == "localhost");
    has_registry
        || name.contains(':')
        || WELL_KNOWN.split(' ').any(|known| known == last_part(name))
        || next.is_some_and(|next| SHELLS.contains(&last_part(next)))
        || Store::open().is_ok_and(|store| store.image(name).is_ok())
}

fn last_part(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Whether a shell and a terminal take `word` as it is.
fn is_plain(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./:@=".contains(&byte))
}

#[cfg(test)]
mod tests {
    use cinderbox_sandbox::{Error, ErrorKind};

    use super::*;

    fn explained(ending: Ending, line: &str) -> String {
        let mut report = Report::from(&Error::new(ErrorKind::NotFound, "missing", "check it\nnothing was applied"));
        report.ending = ending;
        explain_missing_program(&mut report, &line.split(' ').map(OsString::from).collect::<Vec<_>>());
        report.message.unwrap()
    }

    #[test]
    fn an_image_in_the_programs_place_gets_the_command_line_to_use() {
        for (line, advised) in [
            ("ubuntu", "ubuntu"),
            ("ubuntu bash", "ubuntu bash"),
            ("python:3.12 python -V", "python:3.12 python -V"),
            ("ghcr.io/x/y cmd", "ghcr.io/x/y cmd"),
            ("bitnami/redis", "bitnami/redis"),
            ("our/tools /bin/sh", "our/tools /bin/sh"),
            ("node app.js", "node CMD..."),
            ("alpine echo $(id)\x1b", "alpine CMD..."),
        ] {
            let advice = format!("if it is an image, use `cinderbox run --image {advised}`");
            assert_eq!(explained(Ending::NotFound, line), format!("missing; {advice}\n  nothing was applied"));
        }
    }

    #[test]
    fn other_programs_and_endings_keep_their_message() {
        const KEPT: &str = "missing\n  check it\n  nothing was applied";
        for line in ["/usr/bin/node", "./ubuntu bash", "a:b;c"] {
            assert_eq!(explained(Ending::NotFound, line), KEPT, "{line}");
        }
        assert_eq!(explained(Ending::Failure, "ubuntu bash"), KEPT);
    }
}
