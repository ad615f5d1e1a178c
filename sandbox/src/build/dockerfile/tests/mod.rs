mod refusals;
mod stages;
mod steps;
mod variables;

use cinderbox_snapshot::Image;

use super::{Request, plan};
use crate::base::{Error, Result};
use crate::build::plan::{Action, Plan, Run};

fn strings(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| word.to_string()).collect()
}

fn stored(name: &str) -> Result<Image> {
    let app = Image {
        env: strings(&["PATH=/bin", "MODE=750", "KIND=cache"]),
        user: Some("app".into()),
        workdir: Some("/srv".into()),
        command: strings(&["init", "--", "serve"]),
        entrypoint_len: Some(2),
        shell: Some(strings(&["bash", "-c"])),
        ..Image::default()
    };
    match name {
        "app" => Ok(app),
        "old" => Ok(Image { entrypoint_len: None, ..app }),
        "missing" => Err(Error::invalid("no image is called missing", "pull it")),
        _ => Ok(Image::default()),
    }
}

struct Outcome {
    result: Result<(Plan, Vec<String>)>,
    /// The images that were asked for.
    images: Vec<String>,
}

fn attempt(text: &str, args: &[(&str, &str)], target: Option<&str>) -> Outcome {
    let build_args: Vec<_> = args.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    let mut images = Vec::new();
    let result = plan(&Request { name: "Dockerfile", text, build_args: &build_args, target }, &mut |name| {
        images.push(name.to_owned());
        stored(name)
    });
    Outcome { result, images }
}

fn planned(text: &str) -> Plan {
    attempt(text, &[], None).result.unwrap_or_else(|error| panic!("{text}\n{error}")).0
}

fn settings(text: &str) -> Image {
    planned(text).stages.pop().unwrap().settings
}

fn last_action(mut plan: Plan) -> Action {
    plan.stages.pop().unwrap().steps.pop().unwrap().action
}

fn last_run(plan: Plan) -> Run {
    match last_action(plan) {
        Action::Run(run) => run,
        other => panic!("{other:?}"),
    }
}
