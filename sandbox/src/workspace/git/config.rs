//! Reads git's settings, in the syntax of git-config(1).

use std::iter::Peekable;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;

use super::{GitEnvironment, Repository, read};
use crate::base::path_from_bytes;

const MAX_INCLUDE_DEPTH: usize = 10;

/// Keys such as `user.name` or `filter.lfs.clean`, in lower case but for the middle part. The last for a key wins.
#[derive(Clone, Default)]
pub struct Config(pub Vec<(String, Vec<u8>)>);

impl Config {
    /// The repository's own. It may be a stranger's, so it cannot include a file of the user's.
    pub fn local(repository: &Repository) -> Self {
        let files = [repository.common.join("config"), repository.own.join("config.worktree")];
        Self(files.iter().filter_map(|file| read(file)).flat_map(|text| parse(&text)).collect())
    }

    /// The system's and the user's, with what they include for `repository`.
    pub fn global(environment: &GitEnvironment, repository: &Repository) -> Self {
        let system = environment.get("GIT_CONFIG_SYSTEM").unwrap_or("/etc/gitconfig".as_ref());
        let mut files = Vec::from_iter(environment.get("GIT_CONFIG_NOSYSTEM").is_none().then(|| system.to_owned()));
        match environment.get("GIT_CONFIG_GLOBAL") {
            Some(file) => files.push(file.into()),
            None => {
                files.extend(environment.in_config_folder("config"));
                files.extend(environment.get("HOME").map(|home| home.join(".gitconfig")));
            }
        }
        let mut config = Self::default();
        files.iter().for_each(|file| config.include(file, environment, repository, 0));
        config
    }

    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.iter().rfind(|(name, _)| name == key).map(|(_, value)| value.as_slice())
    }

    fn include(&mut self, file: &Path, environment: &GitEnvironment, repository: &Repository, depth: usize) {
        let Some(text) = file.canonicalize().ok().and_then(|file| read(&file)) else { return };
        let folder = file.parent().unwrap_or(file);
        for (key, value) in parse(&text) {
            let condition = key.strip_prefix("includeif.").and_then(|rest| rest.strip_suffix(".path"));
            let applies = |condition| holds(condition, folder, environment, repository);
            if depth < MAX_INCLUDE_DEPTH && (key == "include.path" || condition.is_some_and(applies)) {
                self.include(&folder.join(environment.expand(&value)), environment, repository, depth + 1);
            }
            self.0.push((key, value));
        }
    }
}

impl GitEnvironment {
    pub(super) fn in_config_folder(&self, name: &str) -> Option<PathBuf> {
        let folder = self.get("XDG_CONFIG_HOME").map(PathBuf::from).or_else(|| Some(self.get("HOME")?.join(".config")));
        Some(folder?.join("git").join(name))
    }

    /// Puts the home folder in place of `~/`.
    pub(super) fn expand(&self, path: &[u8]) -> PathBuf {
        match path.strip_prefix(b"~/").zip(self.get("HOME")) {
            Some((rest, home)) => home.join(path_from_bytes(rest)),
            None => path_from_bytes(path).into(),
        }
    }
}

/// Whether the `condition` of an `includeIf`, in a file in `folder`, holds. People choose their address by these.
fn holds(condition: &str, folder: &Path, environment: &GitEnvironment, repository: &Repository) -> bool {
    let Some((kind, pattern)) = condition.split_once(':') else { return false };
    let matches = |pattern: &str, text: &Path| {
        let pattern = if pattern.ends_with('/') { format!("{pattern}**") } else { pattern.into() };
        let glob = GlobBuilder::new(&pattern).literal_separator(true).case_insensitive(kind == "gitdir/i").build();
        glob.is_ok_and(|glob| glob.compile_matcher().is_match(text))
    };
    match kind {
        "gitdir" | "gitdir/i" => {
            let path =
                pattern.strip_prefix("./").map_or_else(|| environment.expand(pattern.as_bytes()), |it| folder.join(it));
            let anywhere = if path.is_absolute() { "" } else { "**/" };
            matches(&format!("{anywhere}{}", path.display()), &repository.own)
        }
        "onbranch" => {
            let head = read(&repository.own.join("HEAD")).unwrap_or_default();
            let branch = head.trim_ascii_end().strip_prefix(b"ref: refs/heads/");
            branch.is_some_and(|branch| matches(pattern, path_from_bytes(branch)))
        }
        "hasconfig" => pattern.strip_prefix("remote.*.url:").is_some_and(|pattern| {
            let is_url = |key: &str| key.starts_with("remote.") && key.ends_with(".url");
            Config::local(repository).0.iter().any(|(key, url)| is_url(key) && matches(pattern, path_from_bytes(url)))
        }),
        _ => false,
    }
}

fn parse(text: &[u8]) -> Vec<(String, Vec<u8>)> {
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    let mut bytes = text.iter().copied().filter(|byte| *byte != b'\r').peekable();
    let (mut section, mut settings) = (String::new(), Vec::new());
    while let Some(&byte) = bytes.peek() {
        if byte == b'[' {
            bytes.next();
            let name = word(&mut bytes);
            let subsection = String::from_utf8_lossy(&value(&mut bytes, b']')).into_owned();
            section = if subsection.is_empty() { name } else { format!("{name}.{subsection}") };
        } else if byte.is_ascii_alphabetic() {
            let key = format!("{section}.{}", word(&mut bytes));
            let rest = value(&mut bytes, b'\n');
            // A key alone means true.
            settings.push((key, rest.strip_prefix(b"=").map_or(&b"true"[..], <[u8]>::trim_ascii_start).into()));
        } else if byte.is_ascii_whitespace() {
            bytes.next();
        } else {
            bytes.find(|byte| *byte == b'\n');
        }
    }
    settings
}

fn word(bytes: &mut Peekable<impl Iterator<Item = u8>>) -> String {
    let letters = std::iter::from_fn(|| bytes.next_if(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(byte)));
    letters.map(|byte| char::from(byte.to_ascii_lowercase())).collect()
}

/// Reads up to `end`, and undoes quotes and escapes. A comment or the line's end ends it too.
fn value(bytes: &mut impl Iterator<Item = u8>, end: u8) -> Vec<u8> {
    let (mut value, mut is_quoted) = (Vec::new(), false);
    while let Some(byte) = bytes.next().filter(|byte| *byte != b'\n' && (is_quoted || *byte != end)) {
        match byte {
            b'"' => is_quoted = !is_quoted,
            b'\\' => value.extend(bytes.next().filter(|next| *next != b'\n').map(|next| match next {
                b'n' => b'\n',
                b't' => b'\t',
                other => other,
            })),
            b'#' | b';' if !is_quoted => {
                bytes.find(|byte| *byte == b'\n');
                break;
            }
            _ => value.push(byte),
        }
    }
    value.trim_ascii().into()
}

/// One setting as the lines of a file. Whatever `key` and `value` hold, they stay one setting.
pub fn render(key: &str, value: &[u8]) -> Vec<u8> {
    let quote = |text: &[u8]| {
        let mut quoted = vec![b'"'];
        for &byte in text.iter().filter(|byte| !byte.is_ascii_control()) {
            quoted.extend(b"\"\\".contains(&byte).then_some(b'\\'));
            quoted.push(byte);
        }
        quoted.push(b'"');
        quoted
    };
    let (header, name) = key.rsplit_once('.').unwrap_or_default();
    let header = match header.split_once('.') {
        Some((section, subsection)) => [section.as_bytes(), b" ", &quote(subsection.as_bytes())].concat(),
        None => header.into(),
    };
    [b"[", &header[..], b"]\n\t", name.as_bytes(), b" = ", &quote(value), b"\n"].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_as_git_reads_them_and_written_back_whole() {
        let text = "\u{feff}# a [comment]\r\n[User] Name = \"Ann; \\\"A\\\"\" B ; c\r\n[filter \"x]Y\"]\n\trequired\n clean=a \\\nb\n";
        let expected = [("user.name", "Ann; \"A\" B"), ("filter.x]Y.required", "true"), ("filter.x]Y.clean", "a b")];
        let expected = expected.map(|(key, value)| (key.to_owned(), value.as_bytes().to_vec()));
        assert_eq!(parse(text.as_bytes()), expected);
        assert_eq!(parse(&expected.each_ref().map(|(key, value)| render(key, value)).concat()), expected);
        assert_eq!(parse(&render("user.name", b"a\n[core]\npager = evil")).len(), 1);
    }
}
