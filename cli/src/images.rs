//! The commands on images.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cinderbox_sandbox::{Error, ErrorKind, ImageInfo, ImageOptions, ImageSettings, Result, Store, format_size};
use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};

use crate::arguments::Format;
use crate::output;

#[derive(Subcommand)]
pub enum Action {
    /// Get an image from its registry, or refresh it
    Pull(Pull),
    /// Store an OCI layout or archive, the output of `docker save`, a root tarball or a folder; - is standard input
    Import { path: PathBuf, name: String },
    /// List images, and the disk space that they use
    #[command(alias = "list")]
    Ls(Format),
    /// Describe an image and its settings, as JSON
    Inspect {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Check images against their checksums, and remove damaged templates
    Verify {
        /// [default: all, and the guest kernel]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
    /// Remove images and their templates; sandboxes and snapshots stay whole
    Rm(Remove),
}

#[derive(Args)]
pub struct Pull {
    /// [HOST[:PORT]/]NAME[:TAG][@DIGEST]
    #[arg(value_name = "REF")]
    reference: String,
    /// Use no TLS; a registry on loopback does not need this
    #[arg(long)]
    plain_http: bool,
}

#[derive(Args)]
pub struct Remove {
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

#[derive(serde::Serialize)]
struct Inspected {
    #[serde(flatten)]
    info: ImageInfo,
    #[serde(flatten)]
    settings: ImageSettings,
}

pub fn perform(action: Action) -> Result<u8> {
    let store = Store::open()?;
    match action {
        Action::Pull(Pull { reference, plain_http }) => store_one(|mut options| {
            options.plain_http = plain_http;
            store.pull_image(&reference, &options)
        })?,
        Action::Import { path, name } if path == Path::new("-") => {
            if io::stdin().is_terminal() {
                let remedy = "pipe an archive in, or name a file";
                return Err(Error::new(ErrorKind::Invalid, "an image cannot come from a terminal", remedy));
            }
            store_one(|options| store.import_image_from(io::stdin(), &name, &options))?;
        }
        Action::Import { path, name } => store_one(|options| store.import_image(&path, &name, &options))?,
        Action::Ls(format) => list(&store, format)?,
        Action::Inspect { name, .. } => {
            output::print_json(&Inspected { info: store.image(&name)?, settings: store.image_settings(&name)? })?;
        }
        Action::Verify { names } => return verify(&store, names),
        Action::Rm(Remove { names }) => return Ok(crate::for_each(&names, |name| store.remove_image(name))),
    }
    Ok(0)
}

fn verify(store: &Store, mut names: Vec<String>) -> Result<u8> {
    let mut status = 0;
    if names.is_empty() {
        names = store.images()?.into_iter().map(|image| image.name).collect();
        status = store.verify_kernel().map_err(output::complain).map_or(crate::FAILURE, |()| 0);
    }
    let verify = |name: &str| match store.verify_image(name)? {
        0 => output::print(format_args!("{name}: ok")),
        count => output::print(format_args!("{name}: ok; damaged templates removed: {count}")),
    };
    Ok(status.max(crate::for_each(&names, verify)))
}

/// Does `work`, with a spinner until it makes progress, and then prints the image's name.
fn store_one(work: impl FnOnce(ImageOptions) -> Result<ImageInfo>) -> Result<()> {
    let image = with_bar(|options, bar| {
        bar.enable_steady_tick(Duration::from_millis(100));
        work(options)
    })?;
    output::print(image.name)
}

/// Shows the progress of `work` on a terminal. Nothing is drawn before there is some.
pub fn with_bar<T>(work: impl FnOnce(ImageOptions, &ProgressBar) -> Result<T>) -> Result<T> {
    let mut options = ImageOptions::default();
    if !io::stderr().is_terminal() {
        return work(options, &ProgressBar::hidden());
    }
    let bar = ProgressBar::new_spinner();
    let shown = bar.clone();
    options.on_progress(move |progress| {
        let (step, done) = match progress.downloaded_bytes {
            _ if progress.uploaded_bytes > 0 => ("uploading", progress.uploaded_bytes),
            bytes if bytes > 0 && Some(bytes) < progress.total_bytes => ("downloading", bytes),
            _ => ("converting", progress.converted_bytes),
        };
        if shown.message() != step {
            let template = match progress.total_bytes {
                Some(_) => "{msg:11} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}",
                None => "{spinner} {msg} {bytes}, {bytes_per_sec}",
            };
            shown.set_style(ProgressStyle::with_template(template).expect("the templates are valid"));
            shown.set_length(progress.total_bytes.unwrap_or(0));
            shown.set_message(step);
        }
        shown.set_position(done);
    });
    let outcome = work(options, &bar);
    bar.finish_and_clear();
    outcome
}

fn list(store: &Store, format: Format) -> Result<()> {
    let images = store.images()?;
    if format.json {
        return output::print_json(&images);
    }
    let rows = images.into_iter().map(|info| {
        let hex = info.digest.as_ref().and_then(|digest| digest.split(':').nth(1)).unwrap_or("-");
        let [image, templates] = [info.image_bytes, info.template_bytes].map(format_size);
        [info.name, format!("{hex:.12}"), image, templates, output::age(info.stored_at)]
    });
    output::print_table(["NAME", "DIGEST", "SIZE", "TEMPLATES", "AGE"], rows)
}
