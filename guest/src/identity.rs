//! What tells a guest from its clones: the time, the kernel's random state and the host name.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use cinderbox_protocol::Wake;
use rustix::time::ClockId;

use crate::error::{Context, Error, Result, check};

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
const LOCALHOST: &[u8] = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";

pub struct Identity {
    random: File,
    hosts_file: File,
    hostname_file: File,
    hostname: String,
}

impl Identity {
    /// Takes the empty files that appear as `/etc/hosts` and `/etc/hostname`, and fills them.
    pub fn new(hosts_file: File, hostname_file: File) -> Result<Self> {
        let random = File::open("/dev/urandom").or_cannot("open /dev/urandom")?;
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let identity = Self { random, hosts_file, hostname_file, hostname };
        identity.publish(LOCALHOST, &identity.hostname)?;
        Ok(identity)
    }

    pub fn assume(&mut self, wake: &Wake) -> Result<()> {
        let now =
            Duration::from_nanos(wake.time_ns).try_into().map_err(|_| Error::other("the time is out of range"))?;
        rustix::time::clock_settime(ClockId::Realtime, now).or_cannot("set the clock")?;
        self.reseed(&wake.entropy).or_cannot("reseed the random number generator")?;
        if wake.hostname != self.hostname {
            self.rename(&wake.hostname)?;
        }
        Ok(())
    }

    fn reseed(&self, entropy: &[u8]) -> rustix::io::Result<()> {
        let bits = i32::try_from(entropy.len() * 8).map_err(|_| rustix::io::Errno::INVAL)?;
        let pool_info = [&bits.to_ne_bytes(), &(bits / 8).to_ne_bytes(), entropy].concat();
        // SAFETY: `pool_info` is a `struct rand_pool_info`, followed by as many bytes as it declares.
        check(unsafe { libc::ioctl(self.random.as_raw_fd(), RNDADDENTROPY, pool_info.as_ptr()) })?;
        // SAFETY: this request takes no argument.
        check(unsafe { libc::ioctl(self.random.as_raw_fd(), RNDRESEEDCRNG, 0) }).map(drop)
    }

    fn rename(&mut self, name: &str) -> Result<()> {
        rustix::system::sethostname(name.as_bytes()).or_cannot(format_args!("set the host name to {name:?}"))?;
        let mut hosts = Vec::new();
        self.hosts_file.rewind().and_then(|()| self.hosts_file.read_to_end(&mut hosts)).or_cannot("read /etc/hosts")?;
        self.publish(&hosts, name)?;
        name.clone_into(&mut self.hostname);
        Ok(())
    }

    fn publish(&self, hosts: &[u8], name: &str) -> Result<()> {
        overwrite(&self.hosts_file, &renamed_in(hosts, &self.hostname, name)).or_cannot("write /etc/hosts")?;
        overwrite(&self.hostname_file, format!("{name}\n").as_bytes()).or_cannot("write /etc/hostname")
    }
}

fn overwrite(file: &File, contents: &[u8]) -> io::Result<()> {
    file.write_all_at(contents, 0)?;
    file.set_len(contents.len() as u64)
}

/// `hosts` with the agent's line for `old` replaced by one for `new`. The user's own lines stay.
fn renamed_in(hosts: &[u8], old: &str, new: &str) -> Vec<u8> {
    let line_for = |name| format!("127.0.1.1\t{name}\n").into_bytes();
    let old_line = line_for(old);
    let mut result = Vec::new();
    for line in hosts.split_inclusive(|&byte| byte == b'\n').filter(|line| *line != old_line) {
        result.extend_from_slice(line);
    }
    if result.last().is_some_and(|&byte| byte != b'\n') {
        result.push(b'\n');
    }
    result.extend_from_slice(&line_for(new));
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_replaces_the_old_and_keeps_the_users_lines() {
        let hosts = b"127.0.0.1\tlocalhost\n127.0.1.1\told\n127.0.0.7 db";
        assert_eq!(renamed_in(hosts, "old", "new"), b"127.0.0.1\tlocalhost\n127.0.0.7 db\n127.0.1.1\tnew\n");
    }
}
