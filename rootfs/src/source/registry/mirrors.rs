//! Where a name is pulled from, by our own variable, podman's registries.conf and Docker's daemon.json.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::places::{self, Places};
use crate::Result;
use crate::source::reference::{DOCKER_HUB, canonical_host};
use crate::source::{Reference, invalid, quoted};

const VARIABLE: &str = "CINDERBOX_REGISTRY_MIRRORS";

/// A repository on one server.
#[derive(Clone, Debug)]
pub struct Location {
    pub reference: Reference,
    pub scheme: Scheme,
    /// What precedes `/v2/` in its addresses. It is empty, or begins with a slash.
    pub root: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// On loopback this means `Either`.
    Https,
    Http,
    Either,
}

pub struct Route {
    pub mirrors: Vec<Location>,
    pub origin: Location,
}

#[derive(Deserialize)]
struct RegistriesConf {
    #[serde(default)]
    registry: Vec<Table>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Table {
    prefix: String,
    location: String,
    insecure: bool,
    mirror_by_digest_only: bool,
    mirror: Vec<Mirror>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Mirror {
    location: String,
    #[serde(default)]
    insecure: bool,
    #[serde(default)]
    pull_from_mirror: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct DaemonJson {
    registry_mirrors: Option<Vec<String>>,
}

impl Route {
    pub fn direct(reference: &Reference, plain_http: bool) -> Self {
        let scheme = if plain_http { Scheme::Http } else { Scheme::Https };
        Self { mirrors: Vec::new(), origin: Location { reference: reference.clone(), scheme, root: String::new() } }
    }

    pub fn find(reference: &Reference, plain_http: bool) -> Result<Self> {
        let mut route = Self::direct(reference, plain_http);
        if let Some(list) = std::env::var_os(VARIABLE).filter(|list| !list.is_empty()) {
            route.add_list(&list.to_string_lossy())?;
        } else {
            let added = route.add_files(&Places::of_this_host(), places::path_in("CONTAINERS_REGISTRIES_CONF"));
            let remedy = format!("correct that file, or set {VARIABLE}=none to pull without mirrors");
            added.map_err(|error| invalid(error.message, remedy))?;
        }
        Ok(route)
    }

    fn add_list(&mut self, list: &str) -> Result<()> {
        let name = full_name(&self.origin.reference);
        for entry in list.split([',', ' ', '\n']).filter(|entry| !["", "none"].contains(entry)) {
            let (prefix, mirror) = entry.split_once('=').unwrap_or((DOCKER_HUB, entry));
            let refusal = |problem| {
                let remedy = "write [REGISTRY=]MIRROR, with commas between, as in docker.io=mirror.example.org";
                invalid(format!("cannot use {VARIABLE}: {problem}"), remedy)
            };
            // A mistake must show even where it keeps the entry from matching.
            for part in [prefix, mirror].into_iter().filter(|part| !part.starts_with("*.")) {
                locate(part, "/name", false).map_err(refusal)?;
            }
            if let Some(rest) = after_prefix(&name, split_scheme(prefix).1) {
                self.mirrors.push(locate(mirror, rest, false).map_err(refusal)?);
            }
        }
        Ok(())
    }

    fn add_files(&mut self, places: &Places, chosen: Option<PathBuf>) -> Result<()> {
        let reference = self.origin.reference.clone();
        self.add_registries_conf(&registries_conf_files(places, chosen))?;
        if reference.registry == DOCKER_HUB
            && let Some(path) = places.all("docker/daemon.json").find(|path| path.exists())
        {
            self.add_daemon_json(&path, &reference)?;
        }
        Ok(())
    }

    /// The table with the longest prefix decides, and among equals the last.
    fn add_registries_conf(&mut self, files: &[PathBuf]) -> Result<()> {
        let (name, mut tables) = (full_name(&self.origin.reference), Vec::new());
        for path in files {
            let Some(text) = places::read(path)? else { continue };
            let file: RegistriesConf = toml::from_slice(&text).map_err(|error| {
                let lines = text.iter().take(error.span().map_or(0, |span| span.start)).filter(|byte| **byte == b'\n');
                places::unusable(path, &format!("line {}: {}", lines.count() + 1, quoted(error.message())))
            })?;
            tables.extend(file.registry.into_iter().map(|table| (path, table)));
        }
        let matches =
            tables.iter().filter_map(|(path, table)| Some((path, table, after_prefix(&name, table.prefix())?)));
        let Some((path, table, rest)) = matches.max_by_key(|(_, table, _)| table.prefix().len()) else { return Ok(()) };
        let locate = |place, insecure| locate(place, rest, insecure).map_err(|fault| places::unusable(path, &fault));
        let is_pinned = self.origin.reference.digest.is_some();
        for mirror in &table.mirror {
            let applies = match &*mirror.pull_from_mirror {
                "digest-only" => is_pinned,
                "tag-only" => !is_pinned,
                _ => is_pinned || !table.mirror_by_digest_only,
            };
            if applies {
                self.mirrors.push(locate(&mirror.location, mirror.insecure)?);
            }
        }
        if !table.location.is_empty() && table.location != table.prefix() {
            self.origin = locate(&table.location, table.insecure || self.origin.scheme == Scheme::Http)?;
        }
        Ok(())
    }

    fn add_daemon_json(&mut self, path: &Path, reference: &Reference) -> Result<()> {
        let Some(json) = places::read(path)? else { return Ok(()) };
        let json = json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&json);
        if json.trim_ascii().is_empty() {
            return Ok(());
        }
        // The parser's own message may quote a proxy's password.
        let DaemonJson { registry_mirrors } = serde_json::from_slice(json)
            .map_err(|error| places::unusable(path, &format!("line {} is not valid", error.line())))?;
        let name = full_name(reference);
        for url in registry_mirrors.unwrap_or_default() {
            // To Docker, a path is where the API is served, and no part of the repository's name.
            let after_scheme = split_scheme(&url).1;
            let root = after_scheme.find('/').map_or("", |at| &after_scheme[at..]);
            let mirror = locate(&url[..url.len() - root.len()], &name[DOCKER_HUB.len()..], false);
            let mirror = mirror.map_err(|fault| places::unusable(path, &fault))?;
            self.mirrors.push(Location { root: root.trim_end_matches('/').into(), ..mirror });
        }
        Ok(())
    }
}

impl Table {
    fn prefix(&self) -> &str {
        if self.prefix.is_empty() { &self.location } else { &self.prefix }
    }
}

/// In podman's order. A user's own main file hides all of the system's.
fn registries_conf_files(places: &Places, chosen: Option<PathBuf>) -> Vec<PathBuf> {
    const MAIN: &str = "containers/registries.conf";
    let drop_ins = |place: &PathBuf| places::list(&place.join("containers/registries.conf.d"), "conf");
    let own = places.user.iter().map(|place| place.join(MAIN)).find(|path| path.exists());
    let mut files = match own.filter(|_| chosen.is_none()) {
        Some(own) => vec![own],
        None => [vec![chosen.unwrap_or_else(|| places.system.join(MAIN))], drop_ins(&places.system)].concat(),
    };
    files.extend(places.user.iter().rev().flat_map(drop_ins));
    files
}

fn full_name(reference: &Reference) -> String {
    let separator = if reference.digest.is_some() { '@' } else { ':' };
    format!("{}/{}{separator}{}", reference.registry, reference.repository, reference.manifest_name())
}

/// What follows `prefix` in `name`, if it ends at a whole segment. `*.example.org` stands for any host below that one.
fn after_prefix<'a>(name: &'a str, prefix: &str) -> Option<&'a str> {
    let split = |text: &str| text.find('/').unwrap_or(text.len());
    let prefix = prefix.trim_end_matches('/');
    let ((host, path), (wanted_host, wanted_path)) = (name.split_at(split(name)), prefix.split_at(split(prefix)));
    let wanted_host = canonical_host(wanted_host);
    let is_host = match wanted_host.strip_prefix('*') {
        Some(domain) => domain.starts_with('.') && host.ends_with(domain),
        None => host == wanted_host,
    };
    let rest = path.strip_prefix(wanted_path).filter(|_| is_host)?;
    // The colon within a digest ends nothing.
    (rest.is_empty() || rest.starts_with(['/', ':', '@']) && !wanted_path.contains('@')).then_some(rest)
}

fn split_scheme(address: &str) -> (Option<&str>, &str) {
    address.split_once("://").map_or((None, address), |(scheme, rest)| (Some(scheme), rest))
}

/// The name that ends in `rest` at `place`, which is `[SCHEME://]HOST[:PORT][/PATH]`.
fn locate(place: &str, rest: &str, insecure: bool) -> std::result::Result<Location, String> {
    let refusal = || match place.contains('@') {
        true => "an address holds a login, which belongs in `docker login`".to_owned(),
        false => format!("\"{}\" is not the address of a registry", quoted(place)),
    };
    let (scheme, address) = match split_scheme(place) {
        (None, address) if insecure => (Scheme::Either, address),
        (None | Some("https"), address) => (Scheme::Https, address),
        (Some("http"), address) => (Scheme::Http, address),
        _ => return Err(refusal()),
    };
    let reference = Reference::parse_with_host(&format!("{}{rest}", address.trim_end_matches('/')));
    Ok(Location { reference: reference.map_err(|_| refusal())?, scheme, root: String::new() })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::source::Digest;

    /// The route of `name`, as text, after `add` has changed it.
    fn route(name: &str, add: impl FnOnce(&mut Route) -> Result<()>) -> String {
        let mut route = Route::direct(&Reference::parse(name).unwrap(), false);
        if let Err(error) = add(&mut route) {
            return error.message;
        }
        let show = |it: &Location| format!("{:?}{} {}", it.scheme, it.root, full_name(&it.reference));
        route.mirrors.iter().chain([&route.origin]).map(show).collect::<Vec<_>>().join(", ")
    }

    fn with_files(name: &str, files: &[(&str, &str)]) -> String {
        let folder = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = folder.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        }
        let places = Places { user: vec![folder.path().join("user")], system: folder.path().join("etc") };
        route(name, |route| route.add_files(&places, None))
    }

    #[test]
    fn dockers_mirrors_serve_docker_hub_alone() {
        let system = ("etc/docker/daemon.json", r#"{"registry-mirrors": ["https://a.invalid/", "http://b:1/hub/"]}"#);
        let expected =
            "Https a.invalid/library/app:1, Http/hub b:1/library/app:1, Https docker.io/library/app:1".to_owned();
        assert_eq!(with_files("app:1", &[system]), expected);
        assert_eq!(with_files("c.invalid/app:1", &[system]), "Https c.invalid/app:1");
        assert_eq!(with_files("a/b:1", &[system, ("user/docker/daemon.json", "")]), "Https docker.io/a/b:1");
        assert!(with_files("app", &[(system.0, "{\n,")]).ends_with("daemon.json: line 2 is not valid"));
    }

    #[test]
    fn podmans_longest_prefix_decides_at_whole_segments() {
        let conf = r#"
            unqualified-search-registries = ["o.invalid"]
            [[registry]]
            location = "o.invalid"
            mirror = [{location = "all.invalid/o", insecure = true}, {location = "d.invalid", pull-from-mirror = "digest-only"}]
            [[registry]]
            prefix = "o.invalid/team"
            location = "moved.invalid/t"
            mirror-by-digest-only = true
            mirror = [{location = "team.invalid"}]
            [[registry]]
            prefix = "*.o.invalid"
            mirror = [{location = "any.invalid", pull-from-mirror = "tag-only"}]"#;
        let route = |name: &str| {
            let digest = Digest::of(b"").to_string();
            with_files(&name.replace("DIGEST", &digest), &[("etc/containers/registries.conf", conf)])
                .replace(&digest, "DIGEST")
        };
        assert_eq!(route("o.invalid/teams/a:1"), "Either all.invalid/o/teams/a:1, Https o.invalid/teams/a:1");
        assert!(route("o.invalid/a@DIGEST").contains("Https d.invalid/a@DIGEST"));
        assert_eq!(route("o.invalid/team/a:1"), "Https moved.invalid/t/a:1");
        assert_eq!(route("o.invalid/team/a@DIGEST"), "Https team.invalid/a@DIGEST, Https moved.invalid/t/a@DIGEST");
        assert_eq!(route("x.y.o.invalid/a:1"), "Https any.invalid/a:1, Https x.y.o.invalid/a:1");
        for name in ["x.o.invalid/a@DIGEST", "o.invalid:5000/a:1", "xo.invalid/a:1"] {
            assert_eq!(route(name), format!("Https {name}"));
        }
    }

    #[test]
    fn drop_ins_override_and_a_users_file_hides_the_systems() {
        let [a, b] = ["a", "b"].map(|it| format!("[[registry]]\nprefix='o.invalid'\nlocation='{it}.invalid'"));
        let (main, drop_in) = ("etc/containers/registries.conf", "etc/containers/registries.conf.d/1.conf");
        assert_eq!(with_files("o.invalid/x:1", &[(main, &a), (drop_in, &b)]), "Https b.invalid/x:1");
        let own = ("user/containers/registries.conf", "");
        assert_eq!(with_files("o.invalid/x:1", &[(main, &a), (drop_in, &b), own]), "Https o.invalid/x:1");
        assert!(with_files("o.invalid/x:1", &[(main, "\n[[registry")]).contains("registries.conf: line 2: "));
    }

    #[test]
    fn the_variable_lists_mirrors_in_order_and_quotes_no_password() {
        let listed = |name, list: &str| route(name, |route| route.add_list(list));
        let list = "http://cache:5000, o.invalid/a=m.invalid/b,index.docker.io=n.invalid";
        assert_eq!(listed("a/b:1", list), "Http cache:5000/a/b:1, Https n.invalid/a/b:1, Https docker.io/a/b:1");
        assert_eq!(listed("o.invalid/a:1", list), "Https m.invalid/b:1, Https o.invalid/a:1");
        assert_eq!(listed("a/b:1", "none"), "Https docker.io/a/b:1");
        for list in ["o.invalid=", "=m.invalid", "ftp://m.invalid", "https://ann:secret@m.invalid"] {
            let message = listed("x.invalid/a", list);
            assert!(message.contains(VARIABLE) && !message.contains("secret"), "{message}");
        }
    }
}
