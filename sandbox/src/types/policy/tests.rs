use std::net::IpAddr;
use std::time::Duration;

use super::*;
use crate::types::Options;

fn parse(rules: &str) -> Vec<Rule> {
    rules.split_whitespace().map(|rule| rule.parse().unwrap()).collect()
}

fn addresses(text: &str) -> Vec<IpAddr> {
    text.split_whitespace().map(|address| address.parse().unwrap()).collect()
}

fn load(bytes: impl AsRef<[u8]>) -> (tempfile::TempDir, crate::base::Result<Policy>) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("p.toml"), bytes).unwrap();
    let policy = Policy::load(folder.path().join("p.toml"));
    (folder, policy)
}

#[test]
fn rules_take_the_usual_spellings_and_read_back() {
    for (text, meaning) in [
        (" Example.ORG. ", "example.org"),
        ("HTTPS://example.org/", "example.org:443"),
        ("http://[::1]:8080", "[::1]:8080"),
        ("*.A_b.org:*", "*.a_b.org:*"),
        ("*:22", "*:22"),
        ("**.example.org:443", "*.example.org:443"),
        ("**", "*"),
        (".Example.org", ".example.org"),
        ("*://*.example.org/*", "*.example.org"),
        ("tcp://example.org:5432", "example.org:5432"),
        ("ssh://example.org", "example.org:22"),
        ("10.0.0.0/8:5432", "10.0.0.0/8:5432"),
        ("fd00::/8:22", "[fd00::/8]:22"),
        ("2001:db8::80", "2001:db8::80"),
        ("::ffff:10.0.0.1", "10.0.0.1"),
        ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
    ] {
        let rule: Rule = text.parse().unwrap();
        assert_eq!((rule.to_string().as_str(), meaning.parse::<Rule>().unwrap()), (meaning, rule));
    }
}

#[test]
fn a_bad_rule_is_refused_with_its_cause() {
    for (texts, cause) in [
        (&["", ":80"][..], "names no host"),
        (&["a.org:0", "a.org:65536", "a.org:+1", "a.org:"], "port"),
        (&["https://a.org/v1", "a.org/v1", "a.org:443/v1"], "path"),
        (&["https://me:hunter2@a.org"], "password"),
        (&["bücher.de"], "xn--"),
        (&["a.*.org", "*a.org", "***.a.org", "**a.org", ".*.org", "*.*.org"], "wildcard"),
        (&["127.1", "0x7f000001", "2130706433", "010.0.0.1", "*.0.0.1"], "neither a name nor a whole address"),
        (&["10.0.0.1/8"], "write 10.0.0.0/8 for the range"),
        (&["10.0.0.0/33"], "prefix"),
        (&["a.org,b.org"], "of its own"),
        (&["host.cinderbox.internal"], "needs the port"),
        (&["a..org", "-a.org"], "empty, or begins"),
        (&["a\x1b.org"], "only letters"),
    ] {
        for text in texts {
            let message = text.parse::<Rule>().unwrap_err().summary();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{text}: {message}");
        }
    }
}

#[test]
fn a_rule_allows_its_hosts_and_ports_and_no_others() {
    for (rules, allowed, denied) in [
        ("a.org", "a.org:80 A.org.:443", "a.org:22 b.a.org:80 aa.org:80 a.org.b:80"),
        ("*.a.org:22", "b.a.org:22 c.b.a.org:22", "a.org:22 ba.org:22 b.a.org:443"),
        ("* *.internal", "a.org:80 8.8.8.8:443", "a.org:22 localhost:80 host.cinderbox.internal:80 10.0.0.1:80"),
        ("10.0.0.0/8:*", "10.9.9.9:1 [::ffff:10.0.0.1]:2", "11.0.0.0:1 a.org:1"),
        ("10.0.0.0/7", "11.0.0.1:80", "10.0.0.1:80"),
        ("localhost:81", "127.0.0.1:81 [::1]:81 host.cinderbox.internal:81", "127.0.0.2:81 localhost:80"),
        ("host.cinderbox.internal:81", "host.cinderbox.internal:81", "host.cinderbox.internal:82 127.0.0.1:81"),
    ] {
        let allows = |place: &str| {
            let (target, port) = Target::from_authority(place.as_bytes()).unwrap();
            Rules::new(&parse(rules), &[]).allow(&target, port.unwrap())
        };
        allowed.split(' ').for_each(|place| assert!(allows(place), "{rules} denies {place}"));
        denied.split(' ').for_each(|place| assert!(!allows(place), "{rules} allows {place}"));
    }
}

#[test]
fn special_addresses_and_the_hosts_own_need_a_rule_that_names_them() {
    let own = addresses("9.9.9.9");
    let special = addresses(
        "0.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.9.9.9 168.63.129.16 169.254.169.254 172.16.0.0
        172.31.255.255 192.0.0.8 192.0.2.1 192.88.99.1 192.168.0.1 198.19.255.255 198.51.100.1 203.0.113.1 224.0.0.1
        240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 100::1 2001::1
        2001:db8::1 2002:7f00:1:: 3fff::1 5f00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1 9.9.9.9",
    );
    let public = addresses(
        "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 192.0.1.1 198.20.0.0
        223.255.255.255 2001:200::1 2003::1 2606:4700::1",
    );
    let dialable = |rules: &str, found: &[IpAddr]| Rules::new(&parse(rules), &[]).dialable_from(&own, found, 443);
    assert_eq!(dialable("* 0.0.0.0/0 ::/0 9.9.9.0/24", &[special.clone(), public.clone()].concat()), public);
    special.iter().for_each(|address| assert_eq!(dialable(&address.to_string(), &special), [address.to_canonical()]));
    assert!(address::own().contains(&Rules::LOOPBACK[0]));
}

#[test]
fn an_intersection_is_what_both_lists_allow() {
    let own = addresses("9.9.9.9");
    for (first, second, common) in [
        ("a.org b.org:22 *.c.org", "*", "a.org *.c.org"),
        ("*.a.org:* a.org", "*.b.a.org:443 c.a.org", "*.b.a.org:443 c.a.org"),
        ("*:* 0.0.0.0/0:*", "10.0.0.0/8 localhost host.cinderbox.internal:80 9.9.9.9 8.8.8.0/24", "8.8.8.0/24"),
        ("10.1.0.0/16:22 10.0.0.0/7:22", "10.0.0.0/8:*", "10.1.0.0/16:22"),
        ("localhost:*", "host.cinderbox.internal:81 127.0.0.1", "host.cinderbox.internal:81 127.0.0.1"),
        (".a.org .b.org", "a.org *.a.org .c.a.org ca.org *.org:22", "a.org *.a.org .c.a.org"),
        ("*.a.org", ".a.org", "*.a.org"),
        ("*", "", ""),
    ] {
        assert_eq!(Rule::intersection_on(&own, &parse(first), &parse(second)), parse(common));
        assert_eq!(Rule::intersection_on(&own, &parse(second), &parse(first)), parse(common));
    }
}

#[test]
fn a_bad_secret_is_refused_and_no_secret_is_shown() {
    for (variable, host, value, cause) in [
        ("K", "a.org", "", "is empty"),
        ("K", "a.org", "hunter2\n", "line break"),
        ("K", "a.org", "hunter2\0", "control character"),
        ("K", "a.org", "hunter2 ", "space"),
        ("K", "*.a.org", "hunter2", "more than one"),
        ("K", "a.org:*", "hunter2", "more than one"),
        ("K", "http://a.org", "hunter2", "has no TLS"),
        ("K=hunter2", "a.org", "hunter2", "VAR@HOST"),
    ] {
        let message = Secret::new(variable, host, value).unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
    }
    assert!(Secret::from_env("CINDERBOX_UNSET@a.org").unwrap_err().to_string().contains("is not set"));
    let secret = Secret::new("K", "A.org", "hunter2").unwrap();
    assert_eq!(format!("{secret:?}"), "Secret(K@a.org:443)");
    // Snapshots hold it, so it can never change.
    assert_eq!(secret.placeholder(), "cinderbox_secret_86be9a55762d316a3026c283");
}

#[test]
fn ports_take_one_number_or_two() {
    let ports = ["80", "8080:80", "0:80", "127.0.0.1:81:80/tcp"].map(|text| text.parse::<Port>().unwrap());
    assert_eq!(ports, [80, 8080, 0, 81].map(|host| Port::new(host, 80)));
    assert!(["", "0", "80:0", "65536", "0.0.0.0:80:80", "53/udp"].iter().all(|text| text.parse::<Port>().is_err()));
}

#[test]
fn flags_add_to_a_files_grants_and_override_its_limits_however_it_was_saved() {
    let text = "# é\nallow = [\n  'A.org',\n]\nsecrets = 'PATH@b.org'\nports = [80, '1:2']\nworkspace = 'src'\n\
        cpus = 2\nmemory = '1G'\ndisk = 1_024\npids = 9\ncpu-time = 1.5\ntimeout = '2m'\n";
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let spellings = [text.into(), format!("\u{feff}{}", text.replace('\n', "\r\n")), text.replace('\n', "\r")];
    for bytes in spellings.map(String::into_bytes).into_iter().chain([utf16]) {
        let (folder, policy) = load(bytes);
        let (policy, mut options) = (policy.unwrap(), Options::default());
        (options.cpus, options.grants.allow) = (Some(4), parse("c.org"));
        policy.apply_to(&mut options);
        let Grants { allow, secrets, ports, workspace, .. } = options.grants;
        assert_eq!((allow, ports), (parse("a.org c.org"), vec![Port::new(80, 80), Port::new(1, 2)]));
        assert_eq!((secrets[0].variable(), workspace), ("PATH", Some(folder.path().join("src"))));
        assert_eq!((options.cpus, options.memory, options.disk), (Some(4), Some(1 << 30), Some(1024)));
        assert_eq!((options.pids, options.cpu_time), (Some(9), Some(Duration::from_millis(1500))));
        assert_eq!(policy.timeout, Some(Duration::from_secs(120)));
    }
}

#[test]
fn a_mistake_in_a_file_is_named_with_its_line() {
    for (text, cause) in [
        ("\nalow = []", "line 3: unknown key \"alow\""),
        ("[limits]\npids = 1", "line 2: unknown key \"limits\""),
        ("allow = [\n'a.org',\n'a.org/x']", "line 4: \"a.org/x\" is not a host"),
        ("allow = [“a.org”]", "curly quotes"),
        ("memory = 1G", "line 2: it is not TOML"),
        ("pids = 0", "line 2: \"0\" is not valid"),
        ("timeout = true", "line 2: unexpected boolean"),
        ("sudo = 'yes'", "line 2: unexpected string"),
        ("base-images = ['py*']", "line 2: \"py*\" is not a pattern of images"),
        ("cpus = 2", "line 2: it is not TOML: duplicate key"),
    ] {
        let message = load(format!("cpus = 1\r\n{text}")).1.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_server_gets_no_base_image_and_no_sudo_unless_the_file_says_so() {
    let (silent, explicit) = (load("").1.unwrap(), load("sudo = true\nbase-images = 'python'").1.unwrap());
    assert!(!silent.sudo && silent.base_images.is_empty());
    assert!(explicit.sudo && explicit.base_images[0].matches("python:3.12"));
}

#[test]
fn every_bad_line_is_named_at_once() {
    let text = "allow = [\n'a.org/x',\n'b.org',\n'c.org:0',\n]\nmemory = 1G\npids = 0\nalow = 1\n";
    let error = load(text).1.unwrap_err();
    let lines: Vec<_> = error.message().lines().map(|it| it.split("line ").nth(1).unwrap()[..1].to_owned()).collect();
    assert_eq!(lines, ["2", "4", "6", "7", "8"], "{error}");
    assert_eq!(error.remedy().unwrap().matches("write HOST").count(), 1);
    let flood = load(format!("allow = [{}]", "'/',\n".repeat(100_000))).1.unwrap_err();
    assert_eq!(flood.message().lines().count(), 101);
}

#[test]
fn a_secrets_table_sets_its_options() {
    let inline = "secrets = ['PATH@a.org', { secret = 'PATH@b.org', query = true, prefix = 'sk-' }]";
    let tables = "[[secrets]]\nsecret = 'PATH@a.org'\n[[secrets]]\nsecret = 'PATH@b.org'\nquery = true\nprefix = 'sk-'";
    for text in [inline, tables] {
        let secrets = Secret::with_one_prefix_each(&load(text).1.unwrap().grants.secrets);
        assert!(secrets.iter().all(|secret| secret.placeholder().starts_with("sk-cinderbox_secret_")));
        assert_eq!(secrets.iter().map(|secret| secret.replacement().in_query).collect::<Vec<_>>(), [false, true]);
        let env = [secrets[0].placeholder(), "the value".into()].map(|value| ("PATH".into(), value.into()));
        assert_eq!(keeping_placeholders(&env).count(), 1);
    }
    for (options, cause) in
        [("prefix = 'a b'", "prefix"), ("query = 'yes'", "unexpected string"), ("body = true", "unknown key")]
    {
        let error = load(format!("secrets = [{{ secret = 'PATH@a.org', {options} }}]")).1.unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}
