//! What clients send about templates.

use cinderbox_sandbox::steps::Step;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::control::bodies::{Others, size};
use crate::fleet::templates::{BuildSize, Parent, Recipe, RecipeStep, Uploads};
use crate::http::{Failure, Result};

const MAX_STEPS: usize = 500;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewBuild {
    name: Option<String>,
    /// What older SDKs call the name.
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    min_free_disk_mb: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StartBuild {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<IgnoredAny>,
    force: Option<bool>,
    steps: Option<Vec<WrittenStep>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WrittenStep {
    r#type: String,
    #[serde(default)]
    args: Vec<String>,
    force: Option<bool>,
    files_hash: Option<String>,
}

#[derive(Deserialize)]
pub struct AssignTags {
    pub target: String,
    pub tags: Vec<String>,
}

#[derive(Deserialize)]
pub struct RemoveTags {
    pub name: String,
    pub tags: Vec<String>,
}

impl NewBuild {
    pub fn into_wishes(self) -> Result<(String, Vec<String>, BuildSize)> {
        self.others.check(&["teamID"])?;
        let name = self.name.or(self.alias).ok_or_else(|| Failure::invalid("the template needs a name"))?;
        let size = size(self.cpu_count, self.memory_mib)?;
        let free_disk = self.min_free_disk_mb.map(|mib| u64::from(mib) << 20);
        Ok((name, self.tags.unwrap_or_default(), BuildSize { size, free_disk }))
    }
}

impl StartBuild {
    pub fn into_recipe(self, uploads: &Uploads) -> Result<Recipe> {
        self.others.check(&[])?;
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let from = match (given(self.from_image), given(self.from_template)) {
            (Some(name), None) => Parent::Image { name, has_login: self.from_image_registry.is_some() },
            (None, Some(template)) => Parent::Template(template),
            _ => return Err(Failure::invalid("a build needs either fromImage or fromTemplate")),
        };
        let written = self.steps.unwrap_or_default();
        if written.len() > MAX_STEPS {
            return Err(Failure::invalid(format!("a build can have at most {MAX_STEPS} steps; join some with &&")));
        }
        let steps = written.iter().zip(1..).map(|(written, number)| match written.to_step(uploads) {
            Ok(step) => Ok(RecipeStep { step, force: written.force.unwrap_or(false) }),
            Err(failure) => Err(Failure { message: format!("step {number}: {}", failure.message), ..failure }),
        });
        let (start, ready) = (given(self.start_cmd), given(self.ready_cmd));
        Ok(Recipe { from, force: self.force.unwrap_or(false), steps: steps.collect::<Result<_>>()?, start, ready })
    }
}

impl WrittenStep {
    fn to_step(&self, uploads: &Uploads) -> Result<Step> {
        let optional = |index: usize| self.args.get(index).filter(|word| !word.is_empty()).cloned();
        let takes = |arguments: &str| Err(Failure::invalid(format!("{} takes {arguments}", self.r#type)));
        match (&*self.r#type.to_ascii_uppercase(), &*self.args) {
            ("RUN", [command] | [command, _]) => Ok(Step::Run { command: command.clone(), user: optional(1) }),
            ("RUN", _) => takes("a command, and optionally a user"),
            ("COPY", [source, destination, rest @ ..]) if rest.len() <= 2 => {
                let archive = uploads.find(self.files_hash.as_deref().unwrap_or_default())?;
                let archive = archive.ok_or_else(|| Failure::invalid("its files have not been uploaded"))?;
                let permissions = optional(3).as_deref().map(permissions).transpose()?;
                let (source, destination) = (source.clone(), destination.clone());
                Ok(Step::Copy { archive, source, destination, owner: optional(2), permissions })
            }
            ("COPY", _) => takes("a source and a destination, and optionally an owner and a mode"),
            ("ENV" | "ARG", words) => match words.as_chunks() {
                (pairs, []) => Ok(Step::Env(pairs.iter().map(|[name, value]| (name.clone(), value.clone())).collect())),
                _ => takes("a value after each name"),
            },
            ("WORKDIR", [path]) => Ok(Step::Workdir(path.clone())),
            ("USER", [user]) => Ok(Step::User(user.clone())),
            ("WORKDIR" | "USER", _) => takes("one argument"),
            _ => Err(Failure::invalid("its type must be RUN, COPY, ENV, WORKDIR or USER")),
        }
    }
}

fn permissions(mode: &str) -> Result<u16> {
    let parsed = u16::from_str_radix(mode, 8).ok().filter(|mode| *mode <= 0o7777);
    parsed.ok_or_else(|| Failure::invalid("its mode must be in octal, as in 0755"))
}
