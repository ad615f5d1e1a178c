//! What a build does, as plain values. Every variable in it has been expanded, and every path in an image is absolute.

use cinderbox_snapshot::Image;

/// A stage names only earlier ones, and the last is the result.
#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    pub stages: Vec<Stage>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Stage {
    pub base: Files,
    pub steps: Vec<Step>,
    /// How commands start in it, after its last step.
    pub settings: Image,
}

/// A tree that a step can read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Files {
    Empty,
    /// The folder that is being built, without what is ignored.
    Context,
    Image(String),
    /// By its place in the plan.
    Stage(usize),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Step {
    /// Such as `Dockerfile:7`.
    pub place: String,
    /// One line for the user.
    pub summary: String,
    pub action: Action,
}

/// Its `Debug` text is part of a step's key in the cache.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Run(Run),
    Copy(Copy),
    /// Creates the folders that are missing, for this `USER[:GROUP]` or root.
    MakeFolder {
        path: String,
        owner: Option<String>,
    },
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Run {
    pub argv: Vec<String>,
    /// All its variables, as `NAME=value`.
    pub env: Vec<String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub mounts: Vec<RunMount>,
    /// It gets none of the grants.
    pub is_offline: bool,
}

/// Something that one command sees, and that stays out of the image.
#[derive(Debug, PartialEq, Eq)]
pub enum RunMount {
    /// What is written to it is lost.
    Bind {
        from: Files,
        source: String,
        target: String,
        is_writable: bool,
    },
    /// A folder that lasts from one build to the next. The status is that of a new one.
    Cache {
        id: String,
        target: String,
        is_writable: bool,
        status: FileStatus,
    },
    Tmpfs {
        target: String,
        size: Option<u64>,
    },
    /// The placeholder of the granted secret whose variable is `id`, in a file, a variable or both.
    Secret {
        id: String,
        target: Option<String>,
        variable: Option<String>,
        is_required: bool,
        status: FileStatus,
    },
    /// An executable file.
    Script {
        target: String,
        contents: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileStatus {
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Copy {
    pub from: Files,
    pub sources: Vec<Source>,
    /// With a slash at its end if it was given as a folder.
    pub destination: String,
    /// `USER[:GROUP]`, as the image that is being built names them.
    pub owner: Option<String>,
    pub permissions: Option<u16>,
    /// A source that is a tar archive stands for its contents.
    pub unpacks: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Source {
    /// From the top of the tree, as it was written. It may have wildcards.
    Path(String),
    Inline {
        name: String,
        contents: String,
    },
}
