//! Docker's flags and commands that cinderbox lacks, each with our way. `docs/from-docker.md` has the main ones.

/// The commands that take the options of a new machine.
const START: &str = "run create mcp build";
const PROCESS: &str = "run create mcp exec";
const LISTS: &str = "ls images inspect stats";

/// Commands, their flags, and our way. The first row that fits is taken.
const FLAGS: &[(&str, &str, &str)] = &[
    (
        "run",
        "-v --volume --volumes-from",
        "no folder is shared; use --workspace DIR for a copy (--apply brings changes back), --in and --out for files, \
         or --mount IMAGE:PATH for read-only data",
    ),
    (
        "create mcp",
        "-v --volume --volumes-from",
        "no folder is shared; use --workspace DIR for a copy, `cinderbox cp` for files, or --mount IMAGE:PATH for \
         read-only data",
    ),
    (
        PROCESS,
        "--privileged --cap-add",
        "leave it out; root (-u root) already has every capability in the guest's own kernel, and none on the host",
    ),
    (
        PROCESS,
        "--cap-drop --security-opt --userns",
        "leave it out, since the virtual machine is the boundary; -u USER runs a command without root's powers",
    ),
    (
        "run",
        "-d --detach",
        "start a sandbox with `cinderbox create --name NAME`, and a job in it with `cinderbox exec -d NAME CMD`",
    ),
    (
        "run",
        "--name --hostname",
        "only a lasting sandbox has a name; use `cinderbox create --name NAME`, then `cinderbox exec NAME CMD`",
    ),
    ("run", "-l --label", "only a lasting sandbox has labels; use `cinderbox create --label KEY=VALUE`"),
    ("run", "-a --attach --sig-proxy", "leave it out; output and signals are always passed on, and input with -i"),
    (
        "run",
        "--entrypoint",
        "give the program as the command, as in `cinderbox run --image IMAGE PROGRAM`; the image's entry point gets \
         it only with --with-entrypoint",
    ),
    ("create", "--rm", "remove it with `cinderbox rm` or --ttl DURATION, or use `cinderbox run` for one command"),
    (
        "create",
        "-i --interactive -t --tty -d --detach --entrypoint",
        "a sandbox stays up without a command; afterwards, use `cinderbox exec [-it] NAME CMD`",
    ),
    ("create mcp", "--hostname", "its --name is its host name"),
    (START, "--gpus --device", "a guest gets none of the host's devices; leave it out, and compute on --cpus N"),
    (START, "--restart", "nothing restarts by itself; loop in the command, or run cinderbox from a service manager"),
    (START, "--init", "leave it out; the guest's agent is PID 1, and already reaps orphans and passes signals on"),
    ("run create mcp build pull", "--platform", "leave it out; every image and guest is linux/amd64"),
    ("run create mcp build", "--pull", "a missing image is pulled, and `cinderbox pull IMAGE` refreshes a stored one"),
    (
        START,
        "-c --cpu-shares --cpu-period --cpu-quota --cpuset-cpus",
        "give whole vCPUs with --cpus N, and cap their use with --cpu-time DURATION",
    ),
    (
        START,
        "--memory-swap --memory-reservation --memory-swappiness --oom-kill-disable",
        "-m SIZE is all of the guest's memory, and it has no swap",
    ),
    (START, "--shm-size --tmpfs", "use /dev/shm, a tmpfs of about half the memory, and raise -m SIZE for more"),
    (START, "--read-only", "leave it out; the image never changes, and writes go to a scratch disk of --disk SIZE"),
    (START, "--storage-opt", "--disk SIZE sets the room for what the guest writes"),
    (START, "--ulimit --sysctl", "the guest has its own kernel, so use `ulimit` or `sysctl` in the command"),
    (START, "--pid --ipc --uts --cgroupns --runtime", "leave it out; every sandbox is a virtual machine of its own"),
    (START, "-P --publish-all --expose", "publish each port with -p [HOSTPORT:]PORT"),
    (
        START,
        "--add-host --dns --link --network-alias --ip",
        "the host resolves names and connects for the guest; grant each with --allow HOST[:PORT]",
    ),
    (PROCESS, "--group-add", "give the group with -u USER:GROUP"),
    ("build", "--rm --force-rm --load --progress", "leave it out; a build prints its steps, and stores only its image"),
    ("kill", "-1 -2 -3 -9 -I -K -H -T -U", "name the signal with -s, as in `cinderbox kill -s TERM NAME JOB`"),
    ("exec", "--rm", "leave it out; `cinderbox rm NAME` removes the sandbox"),
    ("stop", "-t --time --timeout -s --signal", "leave it out; processes are saved as they are, and get no signal"),
    ("start", "-a --attach -i --interactive", "start it, then use `cinderbox exec -it NAME CMD`"),
    ("rm", "-v --volumes", "leave it out; a sandbox's disk is always removed with it"),
    ("rmi", "-f --force", "leave it out; an image can always be removed, and its sandboxes stay whole"),
    (LISTS, "--format --no-trunc", "use --json, and pick the fields with a tool such as jq"),
    ("inspect", "-f", "it prints JSON; pick the fields with a tool such as jq"),
    ("images", "-q --quiet -f --filter", "use --json, and pick the images with a tool such as jq"),
    ("images stats", "-a --all", "leave it out; all are shown"),
    ("logs", "-n --tail", "pipe its output to `tail`"),
    (
        "update",
        "-m --memory --cpus",
        "a machine's size is fixed; `cinderbox commit` its files, and `cinderbox create` another from that image",
    ),
];

/// Commands, and our way.
const COMMANDS: &[(&[&str], &str)] = &[
    (
        &["restart"],
        "`cinderbox stop` and `cinderbox start` keep its processes; for fresh ones, `cinderbox rm` and \
         `cinderbox create` it",
    ),
    (&["attach"], "get a shell with `cinderbox exec -it NAME sh`, or follow a job with `cinderbox logs -f NAME JOB`"),
    (
        &["pause", "unpause"],
        "`cinderbox stop NAME` saves a sandbox with its processes, and `cinderbox start` resumes it",
    ),
    (&["container"], "leave that word out, as in `cinderbox ls`, `cinderbox run` and `cinderbox rm`"),
    (&["top"], "use `cinderbox stats NAME`, `cinderbox jobs NAME` or `cinderbox exec NAME ps`"),
    (&["port"], "`cinderbox inspect NAME` lists the published ports"),
    (&["system", "prune", "image prune"], "`cinderbox gc` cleans up the store, and `cinderbox rmi` removes images"),
    (&["info"], "`cinderbox doctor` describes this host"),
    (&["version"], "use `cinderbox --version`"),
    (&["login", "logout"], "cinderbox reads the logins that `docker login` and `podman login` have stored"),
    (&["load", "import", "image load"], "use `cinderbox image import FILE NAME`"),
    (
        &["save", "export", "image save"],
        "use `cinderbox snapshot save NAME SNAP`, then `cinderbox snapshot export SNAP FILE`",
    ),
    (&["push", "image push"], "only snapshots are pushed, with `cinderbox snapshot push SNAP REF`"),
    (&["tag", "image tag"], "an image is named when it is made, as with `cinderbox build -t NAME`"),
    (&["buildx", "image build"], "use `cinderbox build -t NAME DIR`"),
    (&["volume"], "use --workspace DIR for a copy of a folder, or --mount IMAGE:PATH for read-only data"),
    (&["network"], "a sandbox has no network but what --allow HOST[:PORT] and -p PORT grant it"),
    (&["compose"], "start each sandbox with `cinderbox create`, from a script"),
];

pub fn for_flag(command: &str, flag: &str) -> Option<&'static str> {
    let has = |list: &str, word: &str| list.split(' ').any(|entry| entry == word);
    FLAGS.iter().find(|(commands, flags, _)| has(commands, command) && has(flags, flag)).map(|(_, _, way)| *way)
}

pub fn for_command(name: &str) -> Option<&'static str> {
    COMMANDS.iter().find(|(names, _)| names.contains(&name)).map(|(_, way)| *way)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::arguments::Arguments;

    #[test]
    fn no_lesson_is_about_something_that_exists() {
        let all = Arguments::command();
        for (commands, flags, _) in FLAGS {
            for name in commands.split(' ') {
                for option in all.find_subcommand(name).unwrap().get_arguments() {
                    let short = option.get_short().map(|short| format!("-{short}"));
                    for flag in short.into_iter().chain(option.get_long().map(|long| format!("--{long}"))) {
                        assert!(!flags.split(' ').any(|taught| taught == flag), "{name} {flag}");
                    }
                }
            }
        }
        for name in COMMANDS.iter().flat_map(|(names, _)| *names) {
            assert!(name.split(' ').try_fold(&all, |command, word| command.find_subcommand(word)).is_none(), "{name}");
        }
    }
}
