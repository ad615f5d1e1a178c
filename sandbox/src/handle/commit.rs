//! Making an image of a sandbox.

use std::io::{BufWriter, Seek, Write};

use cinderbox_snapshot::Snapshot;

use super::Sandbox;
use crate::base::{Context, Result};
use crate::instance::layers::LayerTool;
use crate::instance::{Instance, Spec};
use crate::store::image::{self, Assembly};
use crate::types::Limits;
use crate::vm::{Source, host};

impl Sandbox {
    /// Stores the sandbox's files, variables, user and working folder as an image, in place of any called `name`.
    /// The sandbox goes on. Returns the names of the variables that the image keeps.
    ///
    /// Mounts, secrets' placeholders and the store's CA are left out.
    pub fn commit(&self, name: &str) -> Result<Vec<String>> {
        let committed = self.commit_as(&image::own_name(name)?).inspect_err(|error| self.log_failure(error));
        committed.map_err(|error| error.prefixed(format_args!("cannot commit {}", self.name())))
    }

    /// The files are read from a copy of the sandbox, in which they stand still and nothing is granted.
    fn commit_as(&self, name: &str) -> Result<Vec<String>> {
        let (store, (settings, variables)) = (&self.store, self.kept_defaults()?);
        let saved = self.capture(true)?;
        let snapshot = Snapshot::open(&saved.path())?;
        let mut assembly = Assembly::new(store, Some((&snapshot.image, &snapshot.manifest.guest.image)))?;

        let limits = Limits { pids: None, cpu_time: None, ..self.record.terms.limits };
        let source = Source::Restore(snapshot.into());
        let (copy, _) = Instance::start(store, &host::open_kvm(true)?, source, Spec { limits, ..Spec::default() })?;
        let mut layer = store.scratch_file()?;
        let mut output = BufWriter::with_capacity(256 << 10, &layer);
        LayerTool::copied_into(&copy, store)?.changes(store, true, &mut output)?;
        output.flush().to("write the layer")?;
        drop((output, copy, saved));

        layer.rewind().to("read the layer")?;
        assembly.builder.add_layer(&mut layer)?;
        assembly.install(store, name, &settings, None)?;
        Ok(variables)
    }
}
