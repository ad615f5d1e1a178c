use super::*;
use crate::build::plan::{Copy, FileStatus, Files, RunMount, Source};

#[test]
fn a_command_reaches_the_shell_as_it_was_written() {
    for (lines, script) in [
        ("  run\techo  \"$a\" # b ", "echo  \"$a\" # b"),
        ("RUN a \\ \t\n# b \\\n\n  # c\n  d\\\ne", "a   de"),
        ("RUN \\\n a \\", "a"),
        ("RUN a \\\\\nUSER b", "a \\\\"),
        ("RUN [ -e a ] && b", "[ -e a ] && b"),
        ("RUN echo '<<A' \"a <<B\" $(( 1 << 2 )) <<<c", "echo '<<A' \"a <<B\" $(( 1 << 2 )) <<<c"),
        ("RUN <<<c cat", "<<<c cat"),
        ("RUN <<EOF\n# a\n\n\tb $c \\\n EOF\nEOF", "# a\n\n\tb $c \\\n EOF\n"),
        ("RUN --network=default <<-'E F'\n\t\ta\n\tE F", "a\n"),
        ("RUN python3 <<EOF\nFROM x\nEOF", "python3 <<EOF\nFROM x\nEOF"),
        ("RUN cat << \"EOF\" \\\n > f\n$a\nEOF", "cat << \"EOF\"  > f\n$a\nEOF"),
        ("RUN <<A cat >a && cat 3<<-B\n1\nA\n\t2\n\tB", "<<A cat >a && cat 3<<-B\n1\nA\n\t2\nB"),
    ] {
        let text = format!("FROM bare\n{lines}\n");
        for text in [format!("\u{feff}{}", text.replace('\n', "\r\n")), text.trim_end_matches('\n').into(), text] {
            assert_eq!(last_run(planned(&text)).argv, ["/bin/sh", "-c", script], "{text:?}");
        }
    }
}

#[test]
fn a_step_has_the_settings_of_its_line() {
    let run = last_run(planned("FROM app\nRUN --network=none [\"a\", \\\n \"cat <<b $c\\n\"]\nUSER x\nENV a=1"));
    let Image { env, user, workdir, .. } = stored("app").unwrap();
    assert_eq!(
        run,
        Run { argv: strings(&["a", "cat <<b $c\n"]), env, user, workdir, mounts: vec![], is_offline: true }
    );

    let run = last_run(planned("FROM app\nRUN <<-EOF\n\t#!/bin/awk -f\n\t$1\nEOF"));
    assert_eq!(run.argv, ["bash", "-c", "/dev/pipes/EOF"]);
    assert_eq!(
        run.mounts,
        [RunMount::Script { target: "/dev/pipes/EOF".into(), contents: "#!/bin/awk -f\n$1\n".into() }]
    );

    let folder = last_action(planned("FROM app\nUSER $KIND:1\nWORKDIR a\nWORKDIR \"../b c/\"\nWORKDIR /"));
    assert_eq!(folder, Action::MakeFolder { path: "/srv/b c".into(), owner: Some("cache:1".into()) });
}

#[test]
fn a_summary_is_one_short_safe_line() {
    let plan = planned(&format!("FROM app\n\nrun a \\\n  \x1b[2J\nRUN <<EOF\nb\nc\nEOF\nRUN {}", "é".repeat(500)));
    let lines: Vec<_> = plan.stages[0].steps.iter().map(|step| format!("{} {}", step.place, step.summary)).collect();
    let long = format!("Dockerfile:9 RUN {}...", "é".repeat(46));
    assert_eq!(lines, ["Dockerfile:3 RUN a \\u{1b}[2J", "Dockerfile:5 RUN <<EOF b c", &long]);
}

#[test]
fn mounts_have_dockers_aliases_and_defaults() {
    let status = |permissions, uid, gid| FileStatus { permissions, uid, gid };
    let bind = |source: &str, target: &str, is_writable| RunMount::Bind {
        from: Files::Context,
        source: source.into(),
        target: target.into(),
        is_writable,
    };
    let cache =
        |id: &str, is_writable, status| RunMount::Cache { id: id.into(), target: "/c".into(), is_writable, status };
    let secret = |target: Option<&str>, variable: Option<&str>, is_required| RunMount::Secret {
        id: "K".into(),
        target: target.map(String::from),
        variable: variable.map(String::from),
        is_required,
        status: status(0o400, 0, 0),
    };
    for (options, expected) in [
        ("target=.", bind("/", "/srv", false)),
        ("type=bind,src=./a,dst=\"b c\",rw", bind("/a", "/srv/b c", true)),
        ("source=../a,Destination=/$KIND,readonly=false", bind("/a", "/cache", true)),
        ("type=cache,target=/c/,sharing=locked", cache("/c", true, status(0o755, 0, 0))),
        ("target=/c,id=x$MODE,ro,mode=0700,uid=1,gid=2,type=cache", cache("x750", false, status(0o700, 1, 2))),
        ("type=tmpfs,target=/t,size=2m", RunMount::Tmpfs { target: "/t".into(), size: Some(2 << 20) }),
        ("type=secret,id=K", secret(Some("/run/secrets/K"), None, false)),
        ("type=secret,target=a/K,required", secret(Some("/srv/a/K"), None, true)),
        ("type=secret,source=K,env=V,required=false", secret(None, Some("V"), false)),
        ("type=secret,id=K,env=V,target=/k", secret(Some("/k"), Some("V"), false)),
    ] {
        let run = last_run(planned(&format!("FROM app\nRUN --mount={options} \\\n true")));
        assert_eq!((run.mounts, &*run.argv[2]), (vec![expected], "true"), "{options}");
    }
}

#[test]
fn copies_resolve_their_destinations_and_flags() {
    let copy = |paths: &[&str], destination: &str| Copy {
        from: Files::Context,
        sources: paths.iter().map(|path| Source::Path(path.to_string())).collect(),
        destination: destination.into(),
        owner: None,
        permissions: None,
        unpacks: false,
    };
    let inline = |name: &str, contents: &str| Source::Inline { name: name.into(), contents: contents.into() };
    for (line, expected) in [
        ("COPY . .", copy(&["."], "/srv/")),
        ("COPY a* $KIND/ b/", copy(&["a*", "cache/"], "/srv/b/")),
        ("COPY --link \"a\" ../b", copy(&["a"], "/b")),
        ("COPY a ..", copy(&["a"], "/")),
        ("COPY a /b/.", copy(&["a"], "/b/")),
        ("COPY [\"a b\", \"/$KIND d\"]", copy(&["a b"], "/cache d")),
        ("COPY [ab].txt /b", copy(&["[ab].txt"], "/b")),
        ("COPY --from=scratch a /b", Copy { from: Files::Empty, ..copy(&["a"], "/b") }),
        ("ADD a.tar /b", Copy { unpacks: true, ..copy(&["a.tar"], "/b") }),
        ("ADD --unpack=false a.tar /b", copy(&["a.tar"], "/b")),
        (
            "COPY --chown=\"$KIND:0\" --chmod=4$MODE a /b",
            Copy { owner: Some("cache:0".into()), permissions: Some(0o4750), ..copy(&["a"], "/b") },
        ),
        (
            "COPY <<-a <<'b' /c/\n\t'$KIND' \\$KIND\n\ta\n\t$KIND\nb",
            Copy { sources: vec![inline("a", "'cache' $KIND\n"), inline("b", "\t$KIND\n")], ..copy(&[], "/c/") },
        ),
    ] {
        assert_eq!(last_action(planned(&format!("FROM app\n{line}"))), Action::Copy(expected), "{line}");
    }
}
