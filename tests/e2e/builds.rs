//! `build` and `commit`. The library's own tests cover copies and the cache, and `scripts/test-builds` real projects.

use std::fs;

use serde_json::json;

use crate::harness::https::{header, read_head, reply, say, serve_tls};
use crate::harness::{Home, Outcome, Scratch};

const HOST: &str = "host.cinderbox.internal";
/// Every path outside the base's and the agent's folders, with its type, mode, owner and number of names.
const LISTING: &str = "cd /; find $(ls | grep -vxE 'bin|dev|etc|proc|sys|tmp') | sort | xargs stat -c '%n %A %u %h'";

/// A store with the image `small`, which is BusyBox, and a context.
fn project() -> (Home, Scratch) {
    let (home, scratch) = (Home::without_templates(), Scratch::new());
    scratch.sh("mkdir -p root/{bin,etc} context; cp $(type -P busybox) root/bin; echo ann:x:7:8::/: >root/etc/passwd");
    scratch.sh("python3 -c \"import os, sys; [os.symlink('busybox', 'root/bin/' + name) for name in sys.argv[1:]]\" \\
        sh cat chmod chown cp cut echo find grep id ln ls mkdir mv rm sleep sort stat touch truncate wget xargs");
    home.cinderbox(&["image", "import", &scratch.path("root"), "small"]).ok();
    (home, scratch)
}

fn build(home: &Home, scratch: &Scratch, options: &[&str], dockerfile: &str) -> Outcome {
    scratch.file("context/Dockerfile", dockerfile);
    let arguments = [&["build", "-t", "built", "--memory", "128M"], options].concat();
    home.cinderbox(&[&arguments[..], &[&scratch.path("context")]].concat()).finish()
}

fn in_image(home: &Home, image: &str, script: &str) -> String {
    home.run(&["--image", image, "--cold", "--memory", "128M"], &["sh", "-ec", script]).ok()
}

#[test]
fn a_run_lines_changes_of_every_kind_reach_the_image_and_an_unchanged_rebuild_needs_no_kernel() {
    let (home, scratch) = project();
    scratch.file("context/given", "given\n");
    let dockerfile = r#"FROM small
RUN mkdir -p /a/moved/in /a/emptied /a/gone /b; echo 1 >/a/moved/in/f; touch /a/emptied/old /a/gone/f /a/file; \
    echo old >/a/first; ln /a/first /b/second; ln -s a /link; sleep 1000 &
ARG WORD=plain
ENV KEPT=$WORD
WORKDIR /b
RUN --mount=source=given,target=/src/given --mount=type=cache,target=/var/cache/x --mount=type=tmpfs,target=/run/t <<END
#!/bin/sh -e
mv /a/moved /a/renamed; rm -r /a/emptied /a/gone /a/file /link; mkdir /a/emptied /a/file /link
echo new >/a/first; rm /a/first; cp /src/given .; chown 7 given; chmod 4711 given
touch /src/given 2>/dev/null || echo -e "$WORD \033[2J"; touch /var/cache/x/kept /run/t/lost; truncate -s 32M sparse
END
USER ann
ENTRYPOINT ["echo", "entry"]
CMD ["default"]
"#;
    let first = build(&home, &scratch, &["--build-arg", "WORD=chosen"], dockerfile);
    assert_eq!(first.exited(0).said("[3/3] RUN").said("  | chosen \\u{1b}[2J").text(), "built\n");
    let expected = "a drwxr-xr-x 0 5\na/emptied drwxr-xr-x 0 2\na/file drwxr-xr-x 0 2\na/renamed drwxr-xr-x 0 3\n\
        a/renamed/in drwxr-xr-x 0 2\na/renamed/in/f -rw-r--r-- 0 1\nb drwxr-xr-x 0 2\nb/given -rws--x--x 7 1\n\
        b/second -rw-r--r-- 0 1\nb/sparse -rw-r--r-- 0 1\nlink drwxr-xr-x 0 2\nnew\n33554432\n";
    assert_eq!(in_image(&home, "built", &format!("{LISTING}; cat b/second; stat -c %s b/sparse")), expected);
    let inspected = home.json(&["image", "inspect", "built"]);
    let settings = ["user", "workdir", "entrypoint", "cmd"].map(|key| inspected[key].clone());
    assert_eq!(json!(settings), json!(["ann", "/b", ["echo", "entry"], ["default"]]));
    assert!(
        inspected["env"].as_array().unwrap().contains(&json!("KEPT=chosen"))
            && inspected["image_bytes"].as_u64() < Some(16 << 20)
    );
    assert_eq!(home.run(&["--image", "built", "--cold", "--with-entrypoint"], &["own"]).ok(), "entry own\n");

    let failing = "FROM small\nRUN --mount=type=cache,target=/var/cache/x ls /var/cache/x; exit 3";
    build(&home, &scratch, &[], failing)
        .exited(125)
        .said("  | kept\n")
        .said("Dockerfile:2: the command failed with status 3");
    fs::remove_file(home.kernel()).unwrap();
    let again = build(&home, &scratch, &["--build-arg", "WORD=chosen"], dockerfile);
    assert_eq!(again.exited(0).stderr.matches("(cached)").count(), 3);
    assert_eq!(home.json(&["image", "inspect", "built"])["digest"], inspected["digest"]);
}

#[test]
fn a_commit_has_the_files_and_the_settings_and_leaves_the_sandbox_as_it_was() {
    let (home, _scratch) = project();
    let secret = format!("TOKEN@{HOST}:443");
    let options = ["--image", "small", "--cold", "--secret", &secret, "-e", "WORD=kept", "-w", "/etc", "-u", "0"];
    let guest = home.guest(home.cinderbox(&[&["create"], &options[..]].concat()).env("TOKEN", "value").ok().trim());
    let script =
        "mkdir /d; echo mine >/d/f; cat /d/f /usr/local/share/ca-certificates/* >/d/bundle; rm /bin/wget; sleep 1000 &";
    guest.exec(&[], &["sh", "-ec", script]).ok();
    let committed = home.cinderbox(&["commit", &guest.name, "kept"]).finish();
    assert_eq!(committed.exited(0).said("with their values: WORD\n").text(), "kept\n");
    guest.exec(&[], &["sh", "-ec", "grep -q BEGIN /d/bundle $SSL_CERT_FILE; grep -qs sleep /proc/*/comm"]).ok();

    let script = format!("echo $PWD $WORD $TOKEN $SSL_CERT_FILE; ls; test ! -e /bin/wget; cat /d/bundle; {LISTING}");
    let expected = "/etc kept\nhostname\nhosts\npasswd\nresolv.conf\nmine\nd drwxr-xr-x 0 2\nd/bundle -rw-r--r-- 0 1\nd/f -rw-r--r-- 0 1\n";
    assert_eq!(in_image(&home, "kept", &script), expected);
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_run_line_reaches_only_what_is_granted_and_the_image_has_no_secret_and_no_ca() {
    let (home, scratch) = (Home::without_templates(), Scratch::new());
    let port = serve_tls(HOST, scratch.path("root.pem").as_ref(), |tls| {
        while let Some(head) = read_head(tls) {
            say(
                tls,
                reply("200 OK", if header(&head, "authorization") == Some("the-real-value") { "yes" } else { "no" }),
            );
        }
    });
    let dockerfile = format!(
        "FROM default\nRUN --mount=type=secret,id=token curl -sSH \"Authorization: $(cat /run/secrets/token)\" \
         https://{HOST}:{port} >/answer; cp /etc/ssl/certs/ca-certificates.crt /copy; \
         python3 -c 'import os; os.setxattr(\"/answer\", \"user.kept\", b\"yes\")'"
    );
    let context = scratch.root().join("context");
    fs::create_dir(&context).unwrap();
    build(&home, &scratch, &[], &dockerfile).exited(0).said("cinderbox: denied");
    let secret = format!("TOKEN@{HOST}:{port}");
    let granted = home.cinderbox(&["build", "-t", "built", "--secret", &secret, context.to_str().unwrap()]);
    granted.env("TOKEN", "the-real-value").env("SSL_CERT_FILE", scratch.path("root.pem")).finish().exited(0);

    let script = r#"cat /answer; cmp /copy /etc/ssl/certs/ca-certificates.crt; test ! -e /run/secrets
        python3 -c 'import os; print(os.getxattr("/answer", "user.kept"))'"#;
    assert_eq!(in_image(&home, "built", script), "yesb'yes'\n");
    let ca = fs::read_to_string(home.root().join("authority/certificate.pem")).unwrap();
    let image = fs::read(home.root().join("tags/built/image")).unwrap();
    for text in [ca.lines().nth(4).unwrap(), "the-real-value", "cinderbox_secret_", "cinderbox-ca", "cinderbox.crt"] {
        assert!(memchr::memmem::find(&image, text.as_bytes()).is_none(), "{text}");
    }
    assert!(!home.json(&["image", "inspect", "built"])["env"].to_string().contains("cinderbox"));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_run_line_that_cannot_end_well_is_named_and_caches_nothing() {
    let (home, scratch) = project();
    for (line, words) in [
        ("RUN sleep 1000", "time limit"),
        ("RUN [\"absent\"]", "not found"),
        ("RUN touch /.wh.bin", "marks a removal"),
        ("RUN /bin/busybox poweroff -f", "guest"),
        ("RUN --mount=type=secret,id=x,required ls", "--secret x@HOST"),
    ] {
        build(&home, &scratch, &["--timeout", "5s"], &format!("FROM small\n{line}"))
            .exited(125)
            .said("Dockerfile:2: ")
            .said(words);
    }
    assert!(!home.root().join("build-cache").exists());
    assert_eq!(home.names(&["image", "ls"]), ["default", "small"]);
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_cache_mount_lasts_inside_another_mount_and_with_a_socket_until_no_cache() {
    let (home, scratch) = (Home::without_templates(), Scratch::new());
    fs::create_dir(scratch.path("context")).unwrap();
    let line = "FROM default\nRUN --mount=type=cache,target=/src/cache --mount=target=/src,rw cd /src/cache; ";
    let fill = r#"touch kept; python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("socket")'"#;
    build(&home, &scratch, &[], &format!("{line}{fill}")).exited(0);
    build(&home, &scratch, &[], &format!("{line}echo has *")).exited(0).said("| has kept\n");
    build(&home, &scratch, &["--no-cache"], &format!("{line}echo has *")).exited(0).said("| has *\n");
}
