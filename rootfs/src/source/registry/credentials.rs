//! The user's credentials, from Docker's config.json and the helpers that it names.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::Deserialize;

use crate::source::reference::{DOCKER_HUB, canonical_host};
use crate::source::{quoted, words};

/// A helper may ask for a pass phrase.
const HELPER_DEADLINE: Duration = Duration::from_secs(120);
const MAX_HELPER_OUTPUT: u64 = 1 << 20;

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

impl Login {
    pub fn find(registry: &str) -> Self {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let Some(folder) = variable("DOCKER_CONFIG").or_else(|| Some(variable("HOME")?.join(".docker"))) else {
            return Self::Anonymous;
        };
        let path = folder.join("config.json");
        let login = match fs::read(&path) {
            Ok(json) => Self::from_config(&json, registry),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::Anonymous),
            Err(error) => Err(words(&error)),
        };
        login.unwrap_or_else(|problem| Self::Unreadable(format!("{}: {problem}", path.display())))
    }

    fn from_config(json: &[u8], registry: &str) -> Result<Self, String> {
        let json = json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json);
        if json.trim_ascii().is_empty() {
            return Ok(Self::Anonymous);
        }
        // The parser's own message may quote a secret.
        let ConfigFile { auths, creds_store, cred_helpers } =
            serde_json::from_slice(json).map_err(|error| format!("line {} is not valid", error.line()))?;
        let entry = take(auths, registry);
        let stored = || entry.as_ref().map_or(Ok(Self::Anonymous), Self::from_entry);
        match given(&take(cred_helpers, registry).or(creds_store)).map(|helper| Self::from_helper(&helper, registry)) {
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

/// Keys may be URLs, as older versions of Docker wrote them.
fn take<T>(map: Option<BTreeMap<String, T>>, registry: &str) -> Option<T> {
    let mut map = map?;
    let host = |key: &str| canonical_host(key.rsplit("://").next().and_then(|it| it.split('/').next()).unwrap_or(key));
    map.remove(registry).or_else(|| map.into_iter().find(|(key, _)| host(key) == registry).map(|(_, value)| value))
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

    #[test]
    fn an_entry_serves_its_own_host_under_any_spelling_and_no_other() {
        let json =
            br#"{"auths":{"https://index.docker.io/v1/":{"auth":"YTpiOmM="},"h:1":{"username":"u","password":"p"}}}"#;
        let pair = |registry| match Login::from_config(json, registry) {
            Ok(Login::Password { user, password }) => format!("{user} {password}"),
            _ => String::new(),
        };
        assert_eq!(["docker.io", "h:1", "h", "h:11"].map(pair), ["a b:c", "u p", "", ""]);
    }

    #[test]
    fn a_malformed_file_is_not_quoted() {
        assert_eq!(Login::from_config(br#"{"auths":"secret"}"#, "h").err().unwrap(), "line 1 is not valid");
    }
}
