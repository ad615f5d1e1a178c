//! `bench`: its own options and those of `run`, in any order.

use std::ffi::{OsStr, OsString};

use cinderbox_sandbox::Result;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

use crate::arguments::Run;
use crate::output;

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    arguments: cinderbox_bench::Arguments,
    #[command(flatten)]
    run: RunWords,
}

pub fn run(Bench { mut arguments, run }: Bench) -> Result<()> {
    (arguments.run_options, arguments.argv) = (run.options, run.argv);
    arguments.commit = option_env!("CINDERBOX_COMMIT");
    cinderbox_bench::run(&arguments, |text| output::print(text))
}

/// The arguments of `run`, checked and then turned back into words, since each sample is a process of its own.
struct RunWords {
    options: Vec<OsString>,
    argv: Vec<OsString>,
}

/// `bench` has an `--out` of its own.
fn run_arguments() -> Vec<Arg> {
    let run = Run::augment_args(Command::new("run"));
    run.get_arguments().filter(|argument| argument.get_long() != Some("out")).cloned().collect()
}

impl Args for RunWords {
    fn augment_args(command: Command) -> Command {
        const HELP: &str = "Measure this command. Any option of `run` but --out may be given too";
        command.args(run_arguments().into_iter().map(|argument| match argument.is_positional() {
            true => argument.help(HELP),
            false => argument.hide(true),
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for RunWords {
    fn from_arg_matches(matches: &ArgMatches) -> std::result::Result<Self, clap::Error> {
        let (mut options, mut argv) = (Vec::new(), Vec::new());
        for argument in run_arguments() {
            let id = argument.get_id().as_str();
            if matches.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            let values = matches.get_raw(id).into_iter().flatten();
            match argument.get_long().map(|name| OsString::from(format!("--{name}"))) {
                None => argv.extend(values.map(OsString::from)),
                Some(flag) if !argument.get_action().takes_values() => options.push(flag),
                Some(option) => options.extend(values.map(|value| [&option, value].join(OsStr::new("=")))),
            }
        }
        Ok(Self { options, argv })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> std::result::Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|words| *self = words)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::arguments::{Action, Arguments};

    fn run_words(line: &str) -> [OsString; 2] {
        let Action::Bench(bench) = Arguments::try_parse_from(line.split(' ')).unwrap().action else { unreachable!() };
        [bench.run.options, bench.run.argv].map(|words| words.join(OsStr::new(" ")))
    }

    #[test]
    fn options_mix_until_the_command_begins() {
        let mixed = "cinderbox bench --memory 1G -n 5 -e A=1 --only cold --cold -e B --out x -- echo -n --cold";
        assert_eq!(run_words(mixed), ["--cold --memory=1G --env=A=1 --env=B", "echo -n --cold"]);
        assert_eq!(run_words("cinderbox bench -n 5 echo -n 6"), ["", "echo -n 6"]);
        assert_eq!(run_words("cinderbox bench -n 5"), ["", ""]);
    }
}
