//! Secrets, which a guest uses and never holds, and policy files.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::mpsc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Pid;

use crate::harness::https::{header, read_head, reply, say, serve_tls};
use crate::harness::{Call, Home, Scratch, sh};

const HOST: &str = "host.cinderbox.internal";
const VALUE: &str = "sk-4f1d-the-real-value";
const PLACEHOLDER: &str = "cinderbox_secret_";
const CURL: &str = r#"curl -sS -H "Authorization: Bearer $TOKEN" $URL"#;

/// An HTTPS server that repeats each `Authorization`, and has a Git repository for those who send one.
struct Api {
    scratch: Scratch,
    port: u16,
    logins: mpsc::Receiver<String>,
}

impl Api {
    fn start() -> Self {
        let (scratch, (seen, logins)) = (Scratch::new(), mpsc::channel());
        let port = serve_tls(HOST, scratch.path("root.pem").as_ref(), move |tls| {
            while let Some(head) = read_head(tls) {
                let login = header(&head, "authorization").inspect(|login| seen.send(login.to_string()).unwrap());
                let len = header(&head, "content-length").map_or(0, |len| len.parse().unwrap());
                tls.read_exact(&mut vec![0; len]).unwrap();
                let answer = match login {
                    None => reply("401 Who\r\nWWW-Authenticate: Basic realm=\"git\"", ""),
                    Some(_) if head.contains("/info/refs") => {
                        reply("200 OK", &("1".repeat(40) + "\trefs/heads/main\n"))
                    }
                    Some(_) if head.contains("/HEAD") => reply("200 OK", "ref: refs/heads/main\n"),
                    Some(login) => reply("200 OK", &format!("{login}\n")),
                };
                say(tls, answer);
            }
        });
        Self { scratch, port, logins }
    }

    /// `cinderbox ACTION` with the secret and the server's URL.
    fn call(&self, home: &Home, action: &str, arguments: &[&str], value: &str) -> Call {
        let (secret, url) = (format!("TOKEN@{HOST}:{}", self.port), format!("URL=https://{HOST}:{}", self.port));
        let call = home.cinderbox(&[&[action, "--secret", &secret, "-e", &url], arguments].concat());
        call.env("TOKEN", value).env("SSL_CERT_FILE", self.scratch.path("root.pem"))
    }

    /// Those since the last call, with repeats left out.
    fn logins(&self) -> Vec<String> {
        let mut logins: Vec<_> = self.logins.try_iter().collect();
        logins.dedup();
        logins
    }
}

fn masked(value: &str) -> String {
    format!("Bearer {}\n", "*".repeat(value.len()))
}

/// The files that hold `text`. The kernel and the image are older than any secret.
fn files_with(text: &str, paths: &[&str]) -> String {
    let mut grep = Command::new("grep");
    let output = grep.args(["-rlF", "--exclude=vmlinux", "--exclude=image", text]).args(paths).output().unwrap();
    assert!(output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Copies the pages that a process has in memory or swap to `file`.
fn dump_memory(pid: Pid, file: &str) {
    let path = |name: &str| format!("/proc/{}/{name}", pid.as_raw_pid());
    let (memory, pagemap) = (File::open(path("mem")).unwrap(), File::open(path("pagemap")).unwrap());
    let mut dump = Vec::new();
    for line in fs::read_to_string(path("maps")).unwrap().lines().filter(|line| line.contains(" rw")) {
        let mut bounds = line.split(['-', ' ']).map(|hex| u64::from_str_radix(hex, 16).unwrap() / 4096);
        let pages = bounds.next().unwrap()..bounds.next().unwrap();
        let mut entries = vec![0; 8 * pages.clone().count()];
        pagemap.read_exact_at(&mut entries, 8 * pages.start).unwrap();
        for (page, _) in pages.zip(entries.chunks(8)).filter(|(_, entry)| entry[7] >> 6 != 0) {
            let mut bytes = [0; 4096];
            // KVM's own mappings cannot be read.
            if memory.read_exact_at(&mut bytes, page * 4096).is_ok() {
                dump.extend_from_slice(&bytes);
            }
        }
    }
    fs::write(file, dump).unwrap();
}

#[test]
fn curl_git_and_python_use_a_secret_that_nothing_saved_holds() {
    let (api, home) = (Api::start(), Home::with_template());
    let audit = api.scratch.path("audit");
    // Passing the variable on as well is an easy mistake, and changes nothing.
    let guest = home.guest(api.call(&home, "create", &["--audit", &audit, "-e", "TOKEN"], VALUE).ok().trim());
    let script = format!(
        r#"{CURL} | tee /reply
        git ls-remote "${{URL/:\/\//://me:$TOKEN@}}/repo" main | cut -f2
        python3 -c 'import os, urllib.request as web
request = web.Request(os.environ["URL"], headers={{"Authorization": "Bearer " + os.environ["TOKEN"]}})
print(web.urlopen(request).read().decode(), end="")'
        env > /environment; sync"#
    );
    let answers = guest.exec(&["-e", "TOKEN"], &["bash", "-ec", &script]).env("TOKEN", VALUE).ok();
    assert_eq!(answers, format!("{0}refs/heads/main\n{0}", masked(VALUE)));
    let (bearer, basic) = (format!("Bearer {VALUE}"), BASE64_STANDARD.encode(format!("me:{VALUE}")));
    assert_eq!(api.logins(), [&*bearer, &format!("Basic {basic}"), &bearer]);

    let elsewhere =
        guest.exec(&[], &["bash", "-c", &format!("{CURL} -H 'Host: other.test' -w '%{{http_code}}'")]).finish();
    assert!(elsewhere.exited(0).text().ends_with("names another host\n403"));
    assert!(api.logins().is_empty());

    guest.save("used");
    let fork = guest.fork(1).remove(0);
    assert_eq!((fork.sh(CURL), api.logins()), (masked(VALUE), vec![bearer]));
    let mut places = vec![home.root().to_str().unwrap().to_owned(), audit];
    places.push(api.scratch.file("inspected", guest.inspect().to_string()));
    for pid in [&guest, &fork].iter().flat_map(|guest| ["supervisor", "monitor"].map(|role| guest.pid(role))) {
        places.extend(["cmdline", "environ"].map(|file| format!("/proc/{}/{file}", pid.as_raw_pid())));
    }
    let places: Vec<_> = places.iter().map(String::as_str).collect();
    assert!(files_with(PLACEHOLDER, &places).contains("snapshots/used/layer"));
    assert_eq!(files_with(&format!("{VALUE}\n{basic}"), &places), "");

    // A restore has what it is given: no value at all, or a new one for the placeholder that it remembers.
    let remembered = format!("eval $(grep -E '^(TOKEN|URL)=' /environment); {CURL} -k");
    let allow = format!("{HOST}:{}", api.port);
    let answer = home.sh(&["--from", "used", "--allow", &allow], &remembered).env("TOKEN", VALUE).ok();
    assert!(answer.contains(PLACEHOLDER) && api.logins() == [answer.trim()], "{answer}");
    let answer = api.call(&home, "run", &["--from", "used", "bash", "-ec", &remembered], "rotated").ok();
    assert_eq!((answer, api.logins()), (masked("rotated"), vec!["Bearer rotated".into()]));
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn the_ca_is_added_to_the_guests_own_trust_and_only_while_it_has_a_secret() {
    const TRUST: &str = "echo ${TOKEN:+token} $(grep -c BEGIN /etc/ssl/certs/ca-certificates.crt)
        find /etc /usr/local/share/ca-certificates -name '*cinderbox*' -o -name '*.0' -type f | wc -l";
    let (api, home) = (Api::start(), Home::with_template());
    let plain = home.sh(&[], TRUST).ok();
    let roots: u32 = plain.strip_suffix("\n0\n").unwrap().parse().unwrap();
    let trusting = format!("token {}\n5\n", roots + 1);
    assert_eq!(api.call(&home, "run", &["--cold", "sh", "-c", TRUST], VALUE).ok(), trusting);

    let guest = home.guest(api.call(&home, "create", &[], VALUE).ok().trim());
    let clients = r#"/usr/lib/apt/apt-helper download-file "${URL/:\/\//://me:x@}/a" /tmp/a >/dev/null; cut -c-5 /tmp/a
        su - user -c "curl -sS -w '%{http_code}\n' $URL; echo \$NODE_EXTRA_CA_CERTS"
        env -i curl -sS -w '%{http_code}\n' --cacert /etc/ssl/certs/ISRG_Root_X1.pem --capath /etc/ssl/certs $URL
        printf 'company root' >/company.pem"#;
    assert_eq!(guest.sh(clients), "Basic\n401\n/dev/cinderbox-ca.pem\n401\n");
    let own = ["sh", "-c", "head -n2 $NODE_EXTRA_CA_CERTS; cat /company.pem"];
    let named = guest.exec(&["-e", "NODE_EXTRA_CA_CERTS=/company.pem"], &own).ok();
    assert_eq!(named, "company root\n-----BEGIN CERTIFICATE-----\ncompany root");

    let fork = guest.fork(1).remove(0);
    assert_eq!((fork.sh(TRUST), fork.inspect()["grants"]["secrets"].as_array().unwrap().len()), (trusting.clone(), 1));
    guest.save("s");
    let ca_line = fs::read_to_string(home.root().join("authority/certificate.pem")).unwrap();
    let search =
        format!("! grep -rlF -- {} /etc/ssl /usr/local/share /dev/cinderbox*", ca_line.lines().nth(1).unwrap());
    assert_eq!(home.sh(&["--from", "s"], &format!("{TRUST}; {search}")).ok(), plain);
    assert_eq!(api.call(&home, "run", &["--from", "s", "sh", "-c", TRUST], VALUE).ok(), trusting);

    // Without a bundle, clients have the public roots built in, and must keep them.
    let bare = home.create(&[]);
    bare.sh("rm /etc/ssl/certs/ca-certificates.crt");
    bare.save("bare");
    let script = "curl -sS -w '%{http_code} ' $URL; openssl storeutl -noout $SSL_CERT_FILE | grep -c ^100:";
    assert_eq!(api.call(&home, "run", &["--from", "bare", "sh", "-c", script], VALUE).ok(), "401 1\n");
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_policy_file_chooses_a_prefix_and_the_query_and_a_placeholder_in_a_body_gets_a_warning() {
    let (api, home) = (Api::start(), Home::shared());
    let secret = format!("secrets = [{{ secret = 'KEY@{HOST}:{}', query = true, prefix = 'sk-' }}]", api.port);
    let (policy, audit) = (api.scratch.file("policy.toml", secret), api.scratch.path("audit"));
    let script = r#"echo ${KEY:0:20}; curl -sS -H "Authorization: $KEY" -d $TOKEN "$URL/?key=$KEY""#;
    let call = api.call(&home, "run", &["--policy", &policy, "--audit", &audit, "bash", "-ec", script], VALUE);
    let outcome = call.env("KEY", "sk-key").finish();
    assert_eq!(outcome.exited(0).text(), format!("sk-{PLACEHOLDER}\n******\n"));
    assert_eq!(outcome.said("got the placeholder of TOKEN and not its value").stderr.lines().count(), 1);
    assert_eq!(api.logins(), ["sk-key"]);
    assert!(fs::read_to_string(audit).unwrap().contains(r#""event":"unreplaced_placeholder","variable":"TOKEN""#));
}

#[test]
fn the_value_is_in_the_supervisors_memory_and_not_in_the_monitors() {
    let (api, home) = (Api::start(), Home::shared());
    let mut job = api.call(&home, "run", &["-e", "TOKEN", "bash", "-ec", &format!("{CURL}; sleep 300")], VALUE).spawn();
    job.expect_line(masked(VALUE).trim());
    assert_eq!(api.logins(), [format!("Bearer {VALUE}")]);
    let supervisor = job.processes().into_iter().find(|process| process.name == "cinderbox").unwrap();
    let dumps = [("supervisor", supervisor.pid), ("monitor", job.monitor().pid)].map(|(name, pid)| {
        dump_memory(pid, &api.scratch.path(name));
        api.scratch.path(name)
    });
    assert_eq!(files_with(VALUE, &[&dumps[0], &dumps[1]]).trim(), dumps[0]);
    assert_eq!(files_with(PLACEHOLDER, &[&dumps[1]]).trim(), dumps[1]);
}

#[test]
fn a_policy_files_grants_and_time_limit_hold_for_run_and_for_create() {
    let (scratch, home) = (Scratch::new(), Home::shared());
    let policy = scratch.file("policy.toml", "\u{feff}secrets = ['TOKEN@API.test']\r\ntimeout = '1ms'\r\n");
    sh(&["--policy", &policy], "true")
        .after("unset TOKEN")
        .finish()
        .failed("line 1: the secret TOKEN is not set", "export");
    sh(&["--policy", &policy], "sleep 300").env("TOKEN", VALUE).finish().exited(124);
    let guest = home.guest(home.cinderbox(&["create", "--policy", &policy]).env("TOKEN", VALUE).ok().trim());
    guest.exec(&[], &["sleep", "300"]).finish().exited(124);
    assert!(guest.exec(&["--timeout", "1h"], &["printenv", "TOKEN"]).ok().starts_with(PLACEHOLDER));
}
