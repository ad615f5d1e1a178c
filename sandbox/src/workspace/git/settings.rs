//! The settings of the guest's repository: those that decide what `git status` and `git commit` do, and no others.
//! The rest can hold credentials, programs and paths of the host's.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::config::{Config, render};
use super::patterns::{Syntax, rebase};
use super::{GitEnvironment, Repository, read};
use crate::base::path_from_bytes;

const KEYS: [&str; 17] = [
    "core.autocrlf",
    "core.eol",
    "core.filemode",
    "core.ignorecase",
    "core.quotepath",
    "core.safecrlf",
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "core.symlinks",
    "diff.ignoresubmodules",
    "diff.renames",
    "extensions.objectformat",
    "index.sparse",
    "status.renames",
    "status.showuntrackedfiles",
    "user.email",
    "user.name",
];
const LFS_FILTER: &str = r#"sh "$(git rev-parse --git-common-dir)/cinderbox/lfs-filter""#;

pub struct Settings<'a> {
    environment: &'a GitEnvironment,
    repository: &'a Repository,
    global: Config,
    pub local: Config,
}

impl<'a> Settings<'a> {
    pub fn read(environment: &'a GitEnvironment, repository: &'a Repository) -> Self {
        Self {
            environment,
            repository,
            global: Config::global(environment, repository),
            local: Config::local(repository),
        }
    }

    /// The guest's `config`.
    pub fn for_guest(&self, is_subfolder: bool, has_lfs: bool) -> Vec<u8> {
        let version: &[u8] = if self.repository.uses_sha256() { b"1" } else { b"0" };
        let mut text = [render("core.repositoryformatversion", version), render("core.bare", b"false")].concat();
        // A submodule counts as initialised by its URL otherwise.
        text.extend(render("submodule.active", b"."));
        text.extend(self.variable("EMAIL", "user.email"));
        for (key, value) in self.global.0.iter().chain(&self.local.0) {
            let is_of_submodule = key.starts_with("submodule.") && key.ends_with(".ignore");
            let is_sparse = key.contains("sparse");
            let is_format = key.starts_with("extensions.");
            if (KEYS.contains(&key.as_str()) || is_of_submodule)
                && !(is_subfolder && is_sparse)
                && !(is_format && version == b"0")
            {
                text.extend(render(key, value));
            }
        }
        for role in ["author", "committer"] {
            for part in ["name", "email"] {
                text.extend(self.variable(&format!("GIT_{role}_{part}").to_uppercase(), &format!("{role}.{part}")));
            }
        }
        if has_lfs {
            for action in ["clean", "smudge"] {
                text.extend(render(&format!("filter.lfs.{action}"), format!("{LFS_FILTER} {action}").as_bytes()));
            }
            text.extend(render("filter.lfs.required", b"true"));
        }
        text
    }

    /// The guest's `info/exclude`. `within` leads from the top of the checkout to the folder that the guest gets.
    pub fn excludes(&self, within: &Path) -> Vec<u8> {
        let of_repository = self.repository.common.join("info/exclude");
        let mut files =
            vec![(self.users_file("core.excludesfile", "ignore"), within), (read_inside(&of_repository), within)];
        files.extend(self.above(within, ".gitignore"));
        files.into_iter().flat_map(|(text, within)| rebase(&text, Syntax::Ignore, within)).collect()
    }

    /// The guest's `info/attributes`, and then the attributes that its own files override.
    pub fn attributes(&self, within: &Path) -> [Vec<u8>; 2] {
        let mut files = vec![(self.users_file("core.attributesfile", "attributes"), within)];
        files.extend(self.above(within, ".gitattributes"));
        let of_repository = read_inside(&self.repository.common.join("info/attributes"));
        let inherited = files.into_iter().flat_map(|(text, within)| rebase(&text, Syntax::Attributes, within));
        [rebase(&of_repository, Syntax::Attributes, within), inherited.collect()]
    }

    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.local.get(key).or_else(|| self.global.get(key))
    }

    /// The names of the filters that the repository has set up, and of those of the user's that its attributes name.
    pub fn filters(&self, within: &Path) -> BTreeSet<&str> {
        fn names(config: &Config) -> BTreeSet<&str> {
            config.0.iter().filter_map(|(key, _)| Some(key.strip_prefix("filter.")?.rsplit_once('.')?.0)).collect()
        }
        let (mut filters, of_user) = (names(&self.local), names(&self.global));
        if !of_user.is_empty() {
            let (top, tracked) = (&self.repository.top, self.repository.tracked());
            let files =
                tracked.iter().map(|path| path_from_bytes(path)).filter(|path| path.ends_with(".gitattributes"));
            let files = files.map(|path| top.join(path)).chain([top.join(within).join(".gitattributes")]);
            for text in files.filter_map(|file| read(&file)).chain(self.attributes(within)) {
                let named = text.split(u8::is_ascii_whitespace).filter_map(|word| word.strip_prefix(b"filter="));
                filters.extend(named.filter_map(|name| of_user.get(str::from_utf8(name).ok()?)));
            }
        }
        filters
    }

    fn variable(&self, name: &str, key: &str) -> Vec<u8> {
        self.environment.get(name).map(|value| render(key, value.as_os_str().as_bytes())).unwrap_or_default()
    }

    /// Only the user's own settings can name it. A repository's could name any file of the host's.
    fn users_file(&self, key: &str, usual_name: &str) -> Vec<u8> {
        let named = self.global.get(key).map(|path| self.environment.expand(path));
        let path = named.or_else(|| self.environment.in_config_folder(usual_name));
        path.and_then(|path| read(&path.canonicalize().ok()?)).unwrap_or_default()
    }

    /// The files called `name` in the folders above `within`, outermost first, each with the way down from it.
    fn above<'p>(&self, within: &'p Path, name: &str) -> Vec<(Vec<u8>, &'p Path)> {
        let mut folders: Vec<_> = within.ancestors().skip(1).collect();
        folders.reverse();
        let file = |folder: &Path| read(&self.repository.top.join(folder).join(name)).unwrap_or_default();
        folders.into_iter().map(|folder| (file(folder), within.strip_prefix(folder).unwrap_or(within))).collect()
    }
}

/// `path` is in a folder of the repository, which must not be a link to one of the user's.
fn read_inside(path: &Path) -> Vec<u8> {
    path.parent().filter(|folder| !folder.is_symlink()).and_then(|_| read(path)).unwrap_or_default()
}
