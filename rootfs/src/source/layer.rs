//! One stored layer into the builder: hashing, decompression and writing each have a thread.

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use super::stream::{self, CHUNK, Counted, Section};
use super::{Digest, Work, cannot_read};
use crate::{Builder, Error, ErrorKind, Result};

pub enum Check {
    /// Its digest was checked as it arrived.
    Done,
    Stored(Digest),
    Uncompressed(Digest),
}

/// Adds the layer at `index`, counted from 0.
pub fn add(builder: &mut Builder, index: usize, layer: Section, check: &Check, work: &Work) -> Result<()> {
    let what = &format!("layer {}", index + 1);
    let abandoned = AtomicBool::new(false);
    thread::scope(|scope| {
        let copy = layer.clone();
        let checker = stream::spawn(scope, "digest", || verify(what, copy, check, &abandoned))?;
        let counted = Counted(layer, |len| work.advance(|progress| progress.converted += len));
        let added = stream::decompress(what, counted).and_then(|(tar, _)| {
            let added = stream::read_ahead(tar, |tar| builder.add_layer(tar));
            added.map_err(|error| Error { message: format!("{what}: {}", error.message), ..error })
        });
        // Damage explains a malformed layer better than its symptom does, so the check goes on then.
        abandoned.store(added.as_ref().is_err_and(|error| error.kind == ErrorKind::Limit), Ordering::Relaxed);
        checker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(added)
    })
}

fn verify(what: &str, layer: Section, check: &Check, abandoned: &AtomicBool) -> Result<()> {
    let (digest, input) = match check {
        Check::Done => return Ok(()),
        Check::Stored(digest) => (digest, Box::new(layer) as stream::Stream),
        Check::Uncompressed(digest) => (digest, stream::decompress(what, layer)?.0),
    };
    let (mut input, mut hasher, mut buffer) = (input.take(super::MAX_PACKED), digest.hasher(), vec![0; CHUNK]);
    while !abandoned.load(Ordering::Relaxed) {
        match input.read(&mut buffer).map_err(|error| cannot_read(what, &error))? {
            0 => return digest.check_hashed(what, hasher),
            len => hasher.update(&buffer[..len]),
        }
    }
    Ok(())
}
