//! Users and groups, from the guest's own `/etc/passwd` and `/etc/group`, by Docker's rules.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

use rustix::process::{Gid, Uid};

use crate::error::{Error, Result};

const MAX_FILE_LEN: u64 = 4 << 20;

#[derive(Debug, PartialEq, Eq)]
pub struct Account {
    pub uid: Uid,
    pub gid: Gid,
    /// The supplementary groups, beginning with `gid`.
    pub groups: Vec<Gid>,
    pub home: Vec<u8>,
}

impl Account {
    /// Resolves `USER[:GROUP]`. An empty user is root.
    pub fn look_up(spec: &str) -> Result<Self> {
        Self::resolve(spec, &read("/etc/passwd"), &read("/etc/group"))
    }

    fn resolve(spec: &str, passwd: &[u8], group_file: &[u8]) -> Result<Self> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let user = if user.is_empty() { "0" } else { user };
        let wanted_uid = number(user.as_bytes());
        let entry = records(passwd).find_map(|[name, _, uid, gid, _, home]| {
            let (uid, gid) = (number(uid)?, number(gid)?);
            wanted_uid.map_or(name == user.as_bytes(), |wanted| wanted == uid).then_some((Some(name), uid, gid, home))
        });
        let (name, uid, mut gid, home) = entry
            .or(wanted_uid.map(|uid| (None, uid, 0, &[][..])))
            .ok_or_else(|| Error::other(format!("there is no user {user:?} in the guest's /etc/passwd")))?;

        let mut groups = records(group_file).filter_map(|[name, _, gid, members]| Some((name, number(gid)?, members)));
        if !group.is_empty() {
            gid = number(group.as_bytes())
                .or_else(|| groups.find(|(name, ..)| *name == group.as_bytes()).map(|(_, gid, _)| gid))
                .ok_or_else(|| Error::other(format!("there is no group {group:?} in the guest's /etc/group")))?;
        }
        let mut memberships = vec![Gid::from_raw(gid)];
        // A group that is asked for replaces all of the user's own.
        if let Some(name) = name.filter(|_| group.is_empty()) {
            for (_, other, members) in groups {
                if other != gid && members.split(|&byte| byte == b',').any(|member| member == name) {
                    memberships.push(Gid::from_raw(other));
                }
            }
        }
        let home = if home.is_empty() { b"/" } else { home }.to_vec();
        Ok(Self { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups: memberships, home })
    }
}

/// The names of users and groups. One that has none goes by its number.
pub struct Names {
    passwd: Vec<u8>,
    groups: Vec<u8>,
}

impl Names {
    pub fn read() -> Self {
        Self { passwd: read("/etc/passwd"), groups: read("/etc/group") }
    }

    pub fn user(&self, id: u32) -> String {
        name_in(&self.passwd, id)
    }

    pub fn group(&self, id: u32) -> String {
        name_in(&self.groups, id)
    }
}

fn name_in(file: &[u8], wanted: u32) -> String {
    let entry = records(file).find(|[_, _, id]| number(id) == Some(wanted));
    entry.map_or_else(|| wanted.to_string(), |[name, ..]| String::from_utf8_lossy(name).into())
}

/// A file that is missing has no entries. One that is a FIFO or endless must not hang the agent.
fn read(path: &str) -> Vec<u8> {
    let mut contents = Vec::with_capacity(4096);
    if let Ok(file) = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path) {
        let _ = file.take(MAX_FILE_LEN).read_to_end(&mut contents);
    }
    contents
}

/// The first `N` fields of each line that is no comment. Missing fields are empty.
fn records<const N: usize>(file: &[u8]) -> impl Iterator<Item = [&[u8]; N]> {
    file.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.starts_with(b"#")).map(|line| {
        let mut fields = line.split(|&byte| byte == b':');
        std::array::from_fn(|_| fields.next().unwrap_or_default())
    })
}

/// To the kernel the largest id means "no change", which would leave the process as root.
fn number(text: &[u8]) -> Option<u32> {
    str::from_utf8(text).ok()?.parse().ok().filter(|&id| id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &[u8] =
        b"#old:x:1000:1::/old:\nroot:x:0:0:root:/root:/bin/sh\nbroken\n\nann:x:1000:100:\xff:/home/ann:";
    const GROUP: &[u8] = b"root:x:0:\nusers:x:100:ann\naudio:x:29:bob,ann\nvideo:x:44:anna\n";

    fn resolve(spec: &str) -> Result<Account> {
        Account::resolve(spec, PASSWD, GROUP)
    }

    fn account(uid: u32, groups: &[u32], home: &str) -> Result<Account> {
        let groups: Vec<_> = groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
        Ok(Account { uid: Uid::from_raw(uid), gid: groups[0], groups, home: home.into() })
    }

    #[test]
    fn a_user_gets_its_home_and_groups_by_name_or_number() {
        assert_eq!(resolve("ann"), account(1000, &[100, 29], "/home/ann"));
        assert_eq!(resolve("1000"), account(1000, &[100, 29], "/home/ann"));
        assert_eq!(resolve(""), account(0, &[0], "/root"));
    }

    #[test]
    fn a_named_group_replaces_the_users_groups() {
        assert_eq!(resolve("ann:video"), account(1000, &[44], "/home/ann"));
        assert_eq!(resolve("ann:7"), account(1000, &[7], "/home/ann"));
    }

    #[test]
    fn a_number_needs_no_entry() {
        assert_eq!(resolve("4242"), account(4242, &[0], "/"));
        assert_eq!(Account::resolve("", b"", b""), account(0, &[0], "/"));
    }

    #[test]
    fn unknown_names_and_the_reserved_id_are_refused_by_name() {
        for (spec, culprit) in [("bob", "user \"bob\""), ("ann:x", "group \"x\""), ("4294967295", "4294967295")] {
            assert!(resolve(spec).unwrap_err().message.contains(culprit), "{spec}");
        }
    }
}
