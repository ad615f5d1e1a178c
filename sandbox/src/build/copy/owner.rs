//! Looks a `USER[:GROUP]` up in the image that is being built.

use std::io::Read;

use crate::base::{Context, Error, Result, one_line};
use crate::build::tree::{Tree, resolve};

const MAX_ACCOUNTS: u64 = 16 << 20;

/// Without a group, a name gets its account's, and a number the same number.
pub fn look_up(image: &mut dyn Tree, owner: &str) -> Result<(u32, u32)> {
    let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
    let (uid, own_group) = match user.parse() {
        Ok(uid) => (uid, Some(uid)),
        Err(_) if user.is_empty() => (0, None),
        Err(_) => numbers(image, "user", "/etc/passwd", user)?,
    };
    let gid = match group.parse() {
        Ok(gid) => gid,
        Err(_) if group.is_empty() => own_group.unwrap_or(uid),
        Err(_) => numbers(image, "group", "/etc/group", group)?.0,
    };
    Ok((uid, gid))
}

/// The text of a file such as /etc/passwd. One that is missing is empty.
pub fn read_accounts(image: &mut dyn Tree, file: &str) -> Result<String> {
    let (path, mut bytes) = (resolve(image, file.as_bytes())?, Vec::new());
    image.open(&path)?.take(MAX_ACCOUNTS).read_to_end(&mut bytes).on("read the image's", file.as_ref())?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The third and fourth fields of the line for `name`.
fn numbers(image: &mut dyn Tree, kind: &str, file: &str, name: &str) -> Result<(u32, Option<u32>)> {
    let text = read_accounts(image, file)?;
    let found = text.lines().find_map(|line| {
        let mut fields = line.strip_prefix(name)?.strip_prefix(':')?.split(':').skip(1).map(|field| field.parse().ok());
        Some((fields.next()??, fields.next().flatten()))
    });
    found.or((name == "root").then_some((0, Some(0)))).ok_or_else(|| {
        let message = format!("the image has no {kind} {} in {file}", one_line(name));
        Error::invalid(message, format!("create the {kind} in an earlier step, or give its number"))
    })
}
