//! The user's credentials, from podman's auth.json, Docker's config.json and the helpers that they name.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::Deserialize;

use super::places::{Places, path_in};
use crate::source::reference::{DOCKER_HUB, canonical_host};
use crate::source::{Reference, quoted, words};

/// A helper may ask for a pass phrase.
const HELPER_DEADLINE: Duration = Duration::from_secs(120);
const MAX_HELPER_OUTPUT: u64 = 1 << 20;

pub struct Found {
    pub login: Login,
    pub file: Option<PathBuf>,
}

pub enum Login {
    Anonymous,
    /// Why the credentials could not be read. That matters only if the image is not public.
    Unreadable(String),
    Password {
        user: String,
        password: String,
    },
    /// To be exchanged for access tokens.
    IdentityToken(String),
    AccessToken(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConfigFile {
    auths: Option<BTreeMap<String, StoredLogin>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct StoredLogin {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
    registrytoken: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperAnswer {
    username: String,
    secret: String,
}

impl Found {
    /// The first file that has a login for the repository decides.
    pub fn find(reference: &Reference) -> Self {
        let mut unreadable = None;
        for path in files() {
            let login = match fs::read(&path) {
                Ok(json) => Login::from_config(&json, reference),
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                Err(error) => Err(words(&error)),
            };
            match login {
                Ok(Login::Anonymous) => {}
                Ok(login) => return Self { login, file: Some(path) },
                Err(problem) => unreadable = unreadable.or(Some(format!("{}: {problem}", path.display()))),
            }
        }
        Self { login: unreadable.map_or(Login::Anonymous, Login::Unreadable), file: None }
    }
}

/// In the order of containers-auth.json(5), except that a forgotten login of podman's cannot hide one of Docker's,
/// which was once the only kind.
fn files() -> impl Iterator<Item = PathBuf> {
    const PODMANS: &str = "containers/auth.json";
    let without_session = || PathBuf::from(format!("/run/containers/{}/auth.json", rustix::process::getuid().as_raw()));
    let chosen = path_in("REGISTRY_AUTH_FILE");
    let of_session = path_in("XDG_RUNTIME_DIR").map(|folder| folder.join(PODMANS));
    let of_session =
        of_session.or_else(|| Some(without_session()).filter(|path| path.exists())).filter(|_| chosen.is_none());
    let lasting = Places::of_this_host().user.into_iter().map(|place| place.join(PODMANS));
    let docker = path_in("DOCKER_CONFIG").or_else(|| Some(path_in("HOME")?.join(".docker")));
    chosen.into_iter().chain(docker.map(|folder| folder.join("config.json"))).chain(of_session).chain(lasting)
}

impl Login {
    fn from_config(json: &[u8], reference: &Reference) -> Result<Self, String> {
        let json = json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json);
        if json.trim_ascii().is_empty() {
            return Ok(Self::Anonymous);
        }
        // The parser's own message may quote a secret.
        let ConfigFile { auths, creds_store, cred_helpers } =
            serde_json::from_slice(json).map_err(|error| format!("line {} is not valid", error.line()))?;
        let mut entries = auths.unwrap_or_default();
        // Docker leaves an empty entry for a login that a helper keeps.
        entries.retain(|_, entry| !matches!(Self::from_entry(entry), Ok(Self::Anonymous)));
        let entry = longest_match(entries, reference);
        let stored = || entry.as_ref().map_or(Ok(Self::Anonymous), |(_, entry)| Self::from_entry(entry));
        let helper = longest_match(cred_helpers.unwrap_or_default(), reference).or(creds_store.map(|name| (0, name)));
        let entry_len = entry.as_ref().map_or(0, |(len, _)| *len);
        let helper = helper.filter(|(len, name)| !name.is_empty() && *len >= entry_len);
        match helper.map(|(_, name)| Self::from_helper(&name, &reference.registry)) {
            None | Some(Ok(Self::Anonymous)) => stored(),
            Some(answer) => answer,
        }
    }

    fn from_entry(entry: &StoredLogin) -> Result<Self, String> {
        let tokens = given(&entry.registrytoken).map(Self::AccessToken);
        if let Some(token) = tokens.or(given(&entry.identitytoken).map(Self::IdentityToken)) {
            return Ok(token);
        }
        let Some(encoded) = given(&entry.auth) else {
            let pair = given(&entry.username).zip(entry.password.clone());
            return Ok(pair.map_or(Self::Anonymous, |(user, password)| Self::Password { user, password }));
        };
        let decoded = STANDARD_NO_PAD.decode(encoded.replace(['\n', '\r', '='], "")).ok();
        let decoded = decoded.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
        let (user, password) = decoded.split_once(':').ok_or("its \"auth\" is not USER:PASSWORD in base64")?;
        Ok(Self::Password { user: user.into(), password: password.into() })
    }

    fn from_helper(helper: &str, registry: &str) -> Result<Self, String> {
        let program = format!("docker-credential-{helper}");
        let failed = |problem: String| format!("its helper {} failed: {problem}", quoted(&program));
        if helper.contains('/') {
            return Err(failed("its name holds a slash".into()));
        }
        let server = if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry };
        let output = ask(&program, server).map_err(|error| failed(words(&error)))?;
        match serde_json::from_slice(&output) {
            Ok(HelperAnswer { secret, .. }) if secret.is_empty() => Ok(Self::Anonymous),
            Ok(HelperAnswer { username, secret }) if username == "<token>" => Ok(Self::IdentityToken(secret)),
            Ok(HelperAnswer { username, secret }) => Ok(Self::Password { user: username, password: secret }),
            Err(_) if output.starts_with(b"credentials not found") => Ok(Self::Anonymous),
            Err(_) if output.is_empty() || output.contains(&b'{') => Err(failed("its answer is not valid".into())),
            Err(_) => Err(failed(quoted(&String::from_utf8_lossy(&output)))),
        }
    }
}

fn given(text: &Option<String>) -> Option<String> {
    text.clone().filter(|text| !text.is_empty())
}

/// The value whose key covers most of the repository's path, with the length of that part.
fn longest_match<T>(map: BTreeMap<String, T>, reference: &Reference) -> Option<(usize, T)> {
    let matches = map.into_iter().filter_map(|(key, value)| Some((covered(&key, reference)?, key, value)));
    // Among equals, the plain spelling wins.
    let best = matches.max_by_key(|(len, key, _)| (*len, key.starts_with(&reference.registry)));
    best.map(|(len, _, value)| (len, value))
}

/// The length of the path in `key`, if that names the repository, a namespace above it or its registry.
fn covered(key: &str, reference: &Reference) -> Option<usize> {
    let address = key.split_once("://").map_or(key, |(_, address)| address);
    let (host, path) = address.split_once('/').unwrap_or((address, ""));
    // Older versions of Docker wrote the URL of the API.
    let is_url = address != key || key.ends_with('/');
    let path = match path.split_once('/').unwrap_or((path, "")) {
        ("v1" | "v2", rest) if is_url => rest.trim_end_matches('/'),
        _ => path.trim_end_matches('/'),
    };
    let rest = reference.repository.strip_prefix(path)?;
    let is_whole = path.is_empty() || rest.is_empty() || rest.starts_with('/');
    (is_whole && canonical_host(host) == reference.registry).then_some(path.len())
}

/// Helpers write their failures to standard output too.
fn ask(program: &str, server: &str) -> io::Result<Vec<u8>> {
    let mut child =
        Command::new(program).arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    // One that has left without reading is judged by its answer.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(server.as_bytes()));
    let (stdout, (sender, answer)) = (child.stdout.take(), mpsc::channel());
    let reader = thread::Builder::new().name("credentials".into()).spawn(move || {
        let mut output = Vec::new();
        let _ = stdout.map(|stdout| stdout.take(MAX_HELPER_OUTPUT).read_to_end(&mut output));
        sender.send(output)
    });
    let output = reader.and_then(|_| answer.recv_timeout(HELPER_DEADLINE).map_err(|_| io::ErrorKind::TimedOut.into()));
    let _ = child.kill().and_then(|()| child.wait());
    output
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(json: &str, name: &str) -> String {
        match Login::from_config(json.as_bytes(), &Reference::parse(name).unwrap()) {
            Ok(Login::Password { user, password }) => format!("{user} {password}"),
            Ok(_) => String::new(),
            Err(problem) => problem,
        }
    }

    #[test]
    fn an_entry_serves_its_own_host_under_any_spelling_and_no_other() {
        let json =
            r#"{"auths":{"https://index.docker.io/v1/":{"auth":"YTpiOmM="},"h:1":{"username":"u","password":"p"}}}"#;
        assert_eq!(["a", "h:1/a", "h.h/a", "h:11/a"].map(|name| login(json, name)), ["a b:c", "u p", "", ""]);
    }

    #[test]
    fn a_path_serves_only_what_is_below_it_however_it_is_spelt() {
        for key in ["h:1/org", "h:1/org/", "https://h:1/org", "https://H:1/v2/org/"] {
            let json = format!(r#"{{"auths":{{"{key}":{{"username":"u","password":"p"}},"h:1/org/a":{{}}}}}}"#);
            let names = ["h:1/org", "h:1/org/a/b", "h:1/org2/a", "h:1/or", "h:1/x/org", "h:2/org"];
            assert_eq!(names.map(|name| login(&json, name)), ["u p", "u p", "", "", "", ""], "{key}");
        }
        let json = r#"{"credsStore":"a/b","auths":{"h:1/org":{"username":"u","password":"p"}}}"#;
        assert_eq!(login(json, "h:1/org/a"), "u p");
        assert!(login(json, "h:1/other").contains("docker-credential-a/b"));
        assert_eq!(login(r#"{"credHelpers":{"h:1/org":"a/b"}}"#, "h:1/other"), "");
    }

    #[test]
    fn a_malformed_file_is_not_quoted() {
        assert_eq!(login(r#"{"auths":"secret"}"#, "h"), "line 1 is not valid");
    }
}
