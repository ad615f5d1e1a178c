//! Runs the agent's program as a command, to read a guest's files as a layer. The guest is of no use afterwards.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cinderbox_protocol::Start;
use cinderbox_protocol::layer::{CHANGES, FOLDER, MOUNT};

use super::{HOSTNAME, Instance};
use crate::agent::{Process, copy, wake_request};
use crate::base::{Context, Error, ErrorKind, Result, Tail, format_size, random_name, to_bytes};
use crate::network::egress::Ca;
use crate::store::staging::Staging;
use crate::store::{Store, embedded};
use crate::types::{Ending, Limits};

/// A layer may take this many times as long as one answer, and once more for each GiB that it could have.
const TIMEOUTS: u32 = 20;

pub struct LayerTool<'a> {
    instance: &'a Arc<Instance>,
    program: PathBuf,
}

impl<'a> LayerTool<'a> {
    /// For a guest that this program has booted.
    pub fn of_own_agent(instance: &'a Arc<Instance>) -> Self {
        Self { instance, program: "/proc/1/exe".into() }
    }

    /// For a guest with any agent.
    pub fn copied_into(instance: &'a Arc<Instance>, store: &Store) -> Result<Self> {
        let staging = Staging::new(store)?;
        let (path, program) = (staging.path().join("agent"), PathBuf::from(format!("/dev/.agent-{}", random_name())));
        let file = File::options().write(true).create_new(true).mode(0o700).open(&path);
        file.and_then(|mut file| file.write_all(embedded::agent())).on("write", &path)?;
        copy::copy_in(instance.vm.clone(), &path, &program, Path::new("/"), None)?;
        Ok(Self { instance, program })
    }

    pub fn mount(&self, arguments: &[OsString]) -> Result<()> {
        self.run(MOUNT, arguments, &mut io::sink())
    }

    /// Writes what differs from the image. If the guest `may_have_ca`, every copy of that is left out.
    pub fn changes(&self, store: &Store, may_have_ca: bool, layer: &mut dyn Write) -> Result<()> {
        let ca = (may_have_ca && Ca::exists(store)).then(|| Ca::open(store)).transpose()?;
        self.run(CHANGES, ca.map(|ca| OsString::from(ca.pem())).as_slice(), layer)
    }

    pub fn hidden_folder(&self, name: &str, layer: &mut dyn Write) -> Result<()> {
        self.run(FOLDER, &[name.into()], layer)
    }

    fn run(&self, action: &str, arguments: &[OsString], output: &mut dyn Write) -> Result<()> {
        let vm = &self.instance.vm;
        // A renamed folder brings the image's files along, and each file has a header.
        let limit = (vm.shape.disk + vm.guest.image.len).saturating_mul(4);
        let timeouts = u32::try_from(limit >> 32).unwrap_or(u32::MAX).saturating_add(TIMEOUTS);
        let timeout = vm.monitor.limits().timeout.saturating_mul(timeouts);

        let words =
            [self.program.as_os_str(), OsStr::new(action)].into_iter().chain(arguments.iter().map(|word| &**word));
        let start = Start { argv: words.map(to_bytes).collect(), ..Start::default() };
        // Without a grant, the agent takes the CA and the rule for sudo out of the guest's files.
        let wake = Some(wake_request(HOSTNAME, &Limits::default(), None));
        let process = Process::start(self.instance.clone(), self.instance.connect()?, wake, start, Some(timeout))?;
        let (mut output, mut complaint) = (Bounded { output, left: limit, failure: None }, Tail::default());
        let report = process.wait(&mut output, &mut complaint);
        match (output.failure, report.error()) {
            (Some(error), _) => Err(Error::io("write the layer", &error)),
            _ if output.left == 0 => {
                let message = format!("the guest sent more than {}, which it cannot hold", format_size(limit));
                Err(Error::new(ErrorKind::Limit, message, ""))
            }
            _ if report.status == 0 => Ok(()),
            _ if report.ending == Ending::TimeLimit => {
                let remedy = "on a busy host, raise CINDERBOX_START_TIMEOUT";
                Err(Error::new(
                    ErrorKind::Limit,
                    format!("the guest did not send its files within {timeout:?}"),
                    remedy,
                ))
            }
            (_, Some(error)) => Err(error.clone().prefixed("cannot read the guest's files")),
            _ => Err(Error::from_guest(ErrorKind::Invalid, complaint.text().trim(), "").prefixed("in the guest")),
        }
    }
}

struct Bounded<'a> {
    output: &'a mut dyn Write,
    left: u64,
    failure: Option<io::Error>,
}

impl Write for Bounded<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.left = self.left.saturating_sub(bytes.len() as u64);
        if self.left > 0 {
            self.failure = self.output.write_all(bytes).err();
        }
        if self.left > 0 && self.failure.is_none() { Ok(bytes.len()) } else { Err(io::ErrorKind::Other.into()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
