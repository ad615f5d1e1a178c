//! What a run copies into its guest.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cinderbox_protocol::Request;
use cinderbox_protocol::tree::{Source, abridge};

use super::{check_paths, last_name};
use crate::agent::{Copied, Files, Transport, copy};
use crate::base::{Context, Error, ErrorKind, Result, one_line, to_bytes};
use crate::types::Transfer;

pub struct Inputs<'a>(Vec<Input<'a>>);

struct Input<'a> {
    transfer: &'a Transfer,
    /// The source without symlinks, which would lead nowhere in the guest.
    real: PathBuf,
    is_folder: bool,
}

impl<'a> Inputs<'a> {
    /// Refuses an input that is missing or cannot be read.
    pub fn check(transfers: &'a [Transfer]) -> Result<Self> {
        transfers.iter().map(Input::check).collect::<Result<_>>().map(Self)
    }

    /// The host's files and folders, without symlinks.
    pub fn sources(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|input| input.real.as_path())
    }

    /// Copies them in order, and returns warnings. What is created belongs to `owner`, a `USER[:GROUP]`.
    pub fn send(&self, transport: &Arc<dyn Transport>, workdir: &Path, owner: Option<&str>) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for input in &self.0 {
            let source = abridge(&input.transfer.source);
            let sent = input.send(transport, workdir, owner);
            let copied = sent.map_err(|error| error.prefixed(format_args!("cannot copy the input {source}")))?;
            if let Some(skipped) = copied.describe_skipped() {
                warnings.push(one_line(&format!("the input {source} {skipped}")));
            }
        }
        Ok(warnings)
    }
}

impl<'a> Input<'a> {
    fn check(transfer: &'a Transfer) -> Result<Self> {
        check_paths(transfer)?;
        let source = &transfer.source;
        let about = source.metadata().on("read the input", source)?;
        if !about.is_file() && !about.is_dir() {
            let problem = format!("the input {} is a device, a pipe or a socket", abridge(source));
            return Err(Error::invalid(problem, "name a file or a folder, or pass a stream on standard input with -i"));
        }
        let real = source.canonicalize().on("read the input", source)?;
        Source::open(&real).map_err(copy::on_the_host)?;
        Ok(Self { transfer, real, is_folder: about.is_dir() })
    }

    fn send(&self, transport: &Arc<dyn Transport>, workdir: &Path, owner: Option<&str>) -> Result<Copied> {
        let Transfer { source, destination } = self.transfer;
        let goes_inside = last_name(destination).is_none();
        let destination = workdir.join(destination);
        let folder = if goes_inside { Some(destination.as_path()) } else { destination.parent() };
        if let Some(folder) = folder {
            let files = Files { transport: Arc::clone(transport), user: owner.map(String::from) };
            match files.create_dir(folder) {
                Err(error) if error.kind() != ErrorKind::Exists => return Err(error.prefixed("in the sandbox")),
                _ => {}
            }
        }
        let name = last_name(source).filter(|_| goes_inside || !self.is_folder);
        let request = Request::CopyIn {
            destination: to_bytes(destination),
            name: name.map(|name| name.to_vec().into()),
            owner: owner.map(String::from),
        };
        copy::send(transport, &self.real, request)
    }
}
