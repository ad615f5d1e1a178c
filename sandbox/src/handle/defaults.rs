//! A sandbox's variables, user and folder, as an image or a snapshot keeps them.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cinderbox_protocol::{TRUST_BUNDLE, TRUST_VARIABLES};
use cinderbox_rootfs::source::MAX_SETTINGS;
use cinderbox_snapshot::Image;

use super::Sandbox;
use crate::base::{Error, ErrorKind, Result, path_from_bytes, to_bytes};
use crate::network::egress::Egress;
use crate::network::variables;
use crate::store::Store;
use crate::supervisor::wire::Terms;
use crate::types::policy::{holds_placeholder, keeping_placeholders};
use crate::types::{Grants, SET_USER};

impl Sandbox {
    /// Its image's settings with its own on top, and the names of all the variables. Those of its image may have come
    /// from an earlier sandbox.
    pub(super) fn kept_defaults(&self) -> Result<(Image, Vec<String>)> {
        merge(&self.record.image, &self.record.terms)
    }
}

/// Gives commands the variables for the secrets of `grants`, in place of those for the earlier ones, which come first.
pub fn replace_secrets(store: &Store, terms: &mut Terms, grants: &Grants) -> Result<()> {
    let mut env = if grants.secrets.is_empty() { Vec::new() } else { variables(&Egress::new(store, grants)?) };
    env.extend(variables_of(terms).into_iter().skip_while(is_granted));
    terms.env = keeping_placeholders(&env).map(|(name, value)| (to_bytes(name), to_bytes(value))).collect();
    Ok(())
}

fn variables_of(terms: &Terms) -> Vec<(OsString, OsString)> {
    terms.env.iter().map(|(name, value)| (path_from_bytes(name).into(), path_from_bytes(value).into())).collect()
}

fn is_granted((name, value): &(OsString, OsString)) -> bool {
    holds_placeholder(value) || value == TRUST_BUNDLE && TRUST_VARIABLES.iter().any(|known| name == known)
}

fn merge(image: &Image, terms: &Terms) -> Result<(Image, Vec<String>)> {
    let own = variables_of(terms);
    let own = last_of_each(keeping_placeholders(&own).filter(|variable| !is_granted(variable)), |it| it.0.as_bytes());

    let mut entries = Vec::new();
    for (name, value) in own {
        let (Some(name), Some(value)) = (name.to_str(), value.to_str()) else {
            return Err(not_text(&format!("the variable {:.100}", name.to_string_lossy())));
        };
        entries.push(format!("{name}={value}"));
    }
    let mut kept = image.clone();
    let env = last_of_each(image.env.iter().chain(&entries), |it| it.split('=').next().unwrap_or(it).as_bytes());
    kept.env = env.into_iter().cloned().collect();
    kept.user = terms.user.clone().or(kept.user);
    if let Some(workdir) = &terms.workdir {
        // The agent starts a relative one at the root.
        let workdir: PathBuf = Path::new("/").join(path_from_bytes(workdir)).components().collect();
        kept.workdir = Some(workdir.to_str().ok_or_else(|| not_text("the working folder"))?.into());
    }

    let commands = kept.command.iter().chain(kept.shell.iter().flatten());
    let words = kept.env.iter().chain(&kept.user).chain(&kept.workdir).chain(commands);
    if words.map(|word| word.len() + 8).sum::<usize>() > MAX_SETTINGS {
        let message = "cannot keep the sandbox's variables: with the image's settings they are over 256 KiB";
        return Err(Error::new(ErrorKind::Limit, message, "put large data in files"));
    }
    let variables = kept.env.iter().filter(|variable| *variable != SET_USER);
    let names = variables.filter_map(|variable| Some(variable.split_once('=')?.0.into())).collect();
    Ok((kept, names))
}

/// The last entry for each name, in the place of the first.
fn last_of_each<'a, T>(entries: impl Iterator<Item = &'a T>, name: impl Fn(&'a T) -> &'a [u8]) -> Vec<&'a T> {
    let (mut kept, mut places) = (Vec::new(), HashMap::new());
    for entry in entries {
        let place = *places.entry(name(entry)).or_insert(kept.len());
        match kept.get_mut(place) {
            Some(earlier) => *earlier = entry,
            None => kept.push(entry),
        }
    }
    kept
}

fn not_text(what: &str) -> Error {
    Error::invalid(format!("cannot keep {what}: it is not UTF-8 text"), "give it to each command instead")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::Secret;

    fn terms(env: &[(&str, &[u8])]) -> Terms {
        let env = env.iter().map(|(name, value)| (name.as_bytes().to_vec().into(), value.to_vec().into())).collect();
        Terms { env, ..Terms::default() }
    }

    #[test]
    fn the_sandboxs_own_settings_win_and_what_was_granted_is_dropped() {
        let env = ["PATH=/bin", "A=0", "SSL_CERT_FILE=/image.pem", "A=1"].map(String::from).into();
        let image = Image { env, user: Some("app".into()), workdir: Some("/app".into()), ..Image::default() };
        let placeholder = Secret::new("TOKEN", "example.org", "real").unwrap().placeholder();
        let (prefixed, inside) = (format!("sk-{placeholder}"), format!("Bearer {placeholder};"));
        let mut terms = terms(&[
            ("SSL_CERT_FILE", TRUST_BUNDLE.as_bytes()),
            ("PIP_CERT", TRUST_BUNDLE.as_bytes()),
            ("TOKEN", prefixed.as_bytes()),
            ("B", b"\xff"),
            ("TOKEN", b"real"),
            ("HEADER", inside.as_bytes()),
            ("PATH", b"/venv/bin:/bin"),
            ("PIP_CERT", b"/own.pem"),
            ("B", b"x=y"),
        ]);
        let (kept, names) = merge(&image, &terms).unwrap();
        assert_eq!(kept.env, ["PATH=/venv/bin:/bin", "A=1", "SSL_CERT_FILE=/image.pem", "B=x=y", "PIP_CERT=/own.pem"]);
        assert_eq!(names, ["PATH", "A", "SSL_CERT_FILE", "B", "PIP_CERT"]);
        assert_eq!((kept.user, kept.workdir), (image.user.clone(), image.workdir.clone()));

        (terms.user, terms.workdir) = (Some("1:2".into()), Some(b"./src/".to_vec().into()));
        let (kept, _) = merge(&image, &terms).unwrap();
        assert_eq!((kept.user.as_deref(), kept.workdir.as_deref()), (Some("1:2"), Some("/src")));
    }

    #[test]
    fn what_no_image_can_hold_is_refused_without_its_value() {
        let refusal = |terms| merge(&Image::default(), &terms).unwrap_err().message();
        assert_eq!(refusal(terms(&[("A", b"hidden\xff")])), "cannot keep the variable A: it is not UTF-8 text");
        assert!(refusal(terms(&[("A", &vec![b'x'; MAX_SETTINGS])])).contains("256 KiB"));
        assert!(refusal(Terms { workdir: Some(vec![0xff].into()), ..Terms::default() }).contains("working folder"));
    }
}
