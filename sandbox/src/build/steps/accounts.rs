//! Users of the image that is being built. They are added on the host, so the image needs no `useradd`.

use std::collections::HashSet;
use std::io::Write;

use cinderbox_rootfs::{Builder, Kind};

use crate::base::{Error, Result, one_line};
use crate::build::copy::owner::read_accounts;
use crate::build::tree::{self, Tree, join, resolve};

const FIRST_ID: u32 = 1000;

/// The name in a `USER[:GROUP]`, unless that is root or a number, which need no account.
pub fn name_to_add(user: &str) -> Result<Option<&str>> {
    let name = user.split(':').next().unwrap_or_default();
    if name == "root" || name.parse::<u32>().is_ok() {
        return Ok(None);
    }
    let allowed =
        |(index, byte): (usize, u8)| byte.is_ascii_alphanumeric() || byte == b'_' || index > 0 && b".-".contains(&byte);
    if !(1..=32).contains(&name.len()) || !name.bytes().enumerate().all(allowed) {
        let remedy = "give a number, or up to 32 letters, digits, dots, dashes and underscores";
        return Err(Error::invalid(format!("{:?} cannot name a user", one_line(name)), remedy));
    }
    Ok(Some(name))
}

/// Writes the layer that gives `name` an account, a group and a home. It is empty if the image has that account.
pub fn add(layer: &mut dyn Write, image: &mut Builder, name: &str) -> Result<()> {
    let (users, groups) = (read_accounts(image, "/etc/passwd")?, read_accounts(image, "/etc/group")?);
    if users.lines().any(|line| field(line, 0) == name) {
        return Ok(());
    }
    let taken: HashSet<u32> =
        users.lines().chain(groups.lines()).filter_map(|line| field(line, 2).parse().ok()).collect();
    let id = (FIRST_ID..).find(|id| !taken.contains(id)).expect("the files are too short to hold every number");
    image.preview(|image| {
        image.add_user(name, id)?;
        for file in ["etc/passwd", "etc/group", "etc/shadow", "etc/gshadow"] {
            let path = resolve(image, file.as_bytes())?;
            tree::walk(image, &path, &mut |_, item, contents| tree::write(layer, item.entry, contents))?;
        }
        Ok::<_, Error>(())
    })?;
    add_home(layer, image, name, id)
}

/// A new home gets the files of /etc/skel. One that is there already only changes its owner.
fn add_home(layer: &mut dyn Write, image: &mut dyn Tree, name: &str, id: u32) -> Result<()> {
    let home = resolve(image, format!("home/{name}").as_bytes())?;
    let is_new = image.item(&home)?.is_none();
    tree::write(layer, tree::new_entry(home.clone(), Kind::Folder, 0o755, (id, id)), &mut std::io::empty())?;
    let skeleton = resolve(image, b"etc/skel")?;
    tree::walk(image, &skeleton, &mut |below, mut item, contents| {
        (item.entry.path, item.entry.status.uid, item.entry.status.gid) = (join(&home, below), id, id);
        if is_new && !below.is_empty() { tree::write(layer, item.entry, contents) } else { Ok(()) }
    })
}

/// That of a `USER[:GROUP]`, or of root. A user without one has the root folder.
pub fn home(image: &mut dyn Tree, user: Option<&str>) -> Result<String> {
    let (users, user) = (read_accounts(image, "/etc/passwd")?, field(user.unwrap_or("0"), 0));
    let account = users.lines().find(|line| field(line, 0) == user || field(line, 2) == user);
    Ok(account.map(|line| field(line, 5)).filter(|home| home.starts_with('/')).unwrap_or("/").into())
}

fn field(line: &str, index: usize) -> &str {
    line.split(':').nth(index).unwrap_or_default()
}
