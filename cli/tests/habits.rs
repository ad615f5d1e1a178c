//! Docker's habits work or teach. The store is empty, so no guest starts.

use std::process::Command;

#[derive(Debug, PartialEq)]
struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
}

struct Home(tempfile::TempDir);

impl Home {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn cinderbox(&self, line: &str) -> Outcome {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cinderbox"));
        command.args(line.split(' ')).current_dir(&self.0).env("CINDERBOX_HOME", self.0.path().join("store"));
        let output = command.env("TOKEN", "a-token-of-some-length").env_remove("CINDERBOX_EMULATE").output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Outcome { status: output.status.code().unwrap(), stdout, stderr }
    }

    #[track_caller]
    fn teaches(&self, line: &str, way: &str) {
        let Outcome { status, stdout, stderr } = self.cinderbox(line);
        assert_eq!((status, &*stdout, stderr.lines().count()), (125, "", 1), "{line}: {stderr}");
        assert!(stderr.starts_with("cinderbox: ") && stderr.contains(way), "{line}: {stderr}");
    }
}

#[test]
fn dockers_spelling_does_what_ours_does() {
    let home = Home::new();
    std::fs::create_dir(home.0.path().join("root")).unwrap();
    std::fs::write(home.0.path().join("root/file"), "text").unwrap();
    assert_eq!(home.cinderbox("image import root one").stderr, "");
    assert_eq!(home.cinderbox("images --json"), home.cinderbox("image ls --json"));
    assert!(home.cinderbox("images").stdout.contains("\none "));
    assert_eq!(home.cinderbox("rmi one").status, 0);
    for (dockers, ours) in [
        ("run --rm -m 512m --network none --cpus 2.0 --pids-limit 9 true", "run true"),
        ("run --net=none -m1g true", "run true"),
        ("run -m 16m true", "run --memory 16M true"),
        ("create --network=none -m=1g", "create"),
        ("pull --plain-http NOT//VALID", "image pull --plain-http NOT//VALID"),
        ("rmi one", "image rm one"),
        ("ps -a", "ls"),
        ("ps -aq --filter label=a=b -f label=c", "ls -q"),
    ] {
        let outcome = home.cinderbox(dockers);
        assert!(!outcome.stderr.contains("--help"), "{dockers}: {outcome:?}");
        assert_eq!(outcome, home.cinderbox(ours), "{dockers}");
    }
}

#[test]
fn what_we_lack_gets_one_line_with_our_way() {
    let home = Home::new();
    for (line, way) in [
        ("run --rm -it -v /a:/b ubuntu bash", "--workspace DIR"),
        ("run -v/a:/b true", "--workspace DIR"),
        ("create --volume=/a:/b", "--workspace DIR"),
        ("run --mount type=bind,source=/a,target=/b true", "--workspace DIR"),
        ("run --mount src=a,dst=/b true", "--mount IMAGE:PATH"),
        ("run --privileged true", "every capability"),
        ("exec --privileged box true", "every capability"),
        ("run --cap-add=SYS_ADMIN true", "every capability"),
        ("run --cpus 0.5 true", "--cpu-time"),
        ("create --cpus=1.5", "whole"),
        ("run --cpus .25 true", "whole"),
        ("run -itd true", "cinderbox exec -d"),
        ("run --name a true", "cinderbox create --name"),
        ("run --entrypoint sh true", "--with-entrypoint"),
        ("run --network host true", "--allow"),
        ("run --net=bridge --net=none true", "--allow"),
        ("run --gpus all true", "devices"),
        ("run --platform linux/arm64 true", "linux/amd64"),
        ("image pull --platform linux/arm64 NOT//VALID", "linux/amd64"),
        ("run --restart=always true", "service manager"),
        ("run --init true", "PID 1"),
        ("create ubuntu", "`cinderbox create --image ubuntu`"),
        ("create a\n\x1b[31m", "--image IMAGE"),
        ("create --image=../a sleep 9", "cinderbox exec"),
        ("create -it ubuntu", "cinderbox exec"),
        ("create --rm", "--ttl"),
        ("ps --filter status=exited", "label=KEY"),
        ("ps --format {{.ID}}", "--json"),
        ("stop -t 0 box", "saved"),
        ("restart box", "cinderbox stop"),
        ("attach box", "cinderbox exec -it"),
        ("container ls", "cinderbox ls"),
        ("image prune", "cinderbox gc"),
    ] {
        home.teaches(line, way);
    }
}

#[test]
fn no_network_does_not_go_with_a_grant_of_one() {
    let home = Home::new();
    std::fs::write(home.0.path().join("policy.toml"), "allow = ['localhost:1']").unwrap();
    for grant in ["--allow localhost:1", "-p 0:80", "--secret TOKEN@localhost:1", "--policy policy.toml"] {
        home.teaches(&format!("run --network none {grant} true"), "--network none contradicts");
        home.teaches(&format!("create {grant} --net=none"), "--network none contradicts");
    }
}

#[test]
fn no_unknown_flag_is_advised_as_a_value() {
    let home = Home::new();
    for line in ["run --unheard-of true", "run -Z true", "exec --unheard-of a true", "rm -Z a", "image rm --what a"] {
        let Outcome { status, stderr, .. } = home.cinderbox(line);
        assert!(status == 125 && stderr.contains("--help") && !stderr.contains("tip:"), "{line}: {stderr}");
    }
    let stderr = home.cinderbox("run --memroy 1g true").stderr;
    assert!(stderr.contains("'--memory'") && !stderr.contains("'-- "), "{stderr}");
}

#[test]
fn a_lesson_is_in_the_report_too() {
    let outcome = Home::new().cinderbox("run --report - --privileged true");
    let report: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(format!("cinderbox: {}\n", report["message"].as_str().unwrap()), outcome.stderr);
}
