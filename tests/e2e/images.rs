//! Guests from container images. `cli/tests/images` covers pulling and importing themselves.
//!
//! Every name here is on loopback or is `default`, so that no other registry is ever asked.

use std::fs;

use cinderbox_sandbox::{Command, ErrorKind, Options, Store};

use crate::harness::{Home, Scratch};
use crate::oci::{Layer, Layout, Registry, Server, tool};

const MUSL: &str = "/lib/ld-musl-x86_64.so.1";

/// `fixtures/probe.c`, built with musl.
fn probe(scratch: &Scratch, options: &[&str]) -> Vec<u8> {
    let (source, program) = (scratch.file("probe.c", include_str!("../fixtures/probe.c")), scratch.path("probe"));
    tool("musl-gcc", &[options, &[&source, "-o", &program]].concat());
    fs::read(program).unwrap()
}

#[test]
fn a_first_use_pulls_and_the_images_settings_apply_until_flags_replace_them() {
    let (home, scratch) = (Home::without_templates(), Scratch::new());
    let layout = Layout(scratch.path("layout"));
    let system = Layer::new().file(&MUSL[1..], fs::read(MUSL).unwrap()).file("etc/passwd", "ann:x:7:8::/:\n");
    let settings = "--config.env PATH=/opt --config.env WORD=image --config.user ann --config.workingdir /in/no/layer \
                    --config.entrypoint probe --config.entrypoint entry --config.cmd cmd";
    let layers = [system, Layer::new().file("opt/probe", probe(&scratch, &[]))];
    layout.add("1", layers, &settings.split(' ').collect::<Vec<_>>());
    let registry = Registry::start(&scratch.path("registry"), &[]);
    let relay = registry.relay(|_, answer| answer);
    layout.copy("1", &format!("docker://{}/app:1", registry.host), &[]);
    let name = &format!("{}/app:1", relay.host);
    let image = ["--image", name];

    let mut options = Options::default();
    (options.image, options.no_pull) = (Some(name.clone()), true);
    let refusal = Store::at(home.root()).unwrap().run(&options, &Command::default()).err().unwrap();
    assert_eq!((refusal.kind(), relay.count("")), (ErrorKind::NotFound, 0));
    home.run(&["--image", &name.replace("app:1", "app:2")], &[]).finish().failed("has no tag 2", "name and tag");

    let first = home.run(&image, &[]).reported().finish();
    assert_eq!(first.ok(), "run 1 as 7:8 in /in/no/layer with image: entry cmd");
    assert_eq!(first.report["start"], "restored");
    let requests = relay.count("");
    assert_eq!(home.run(&image, &["probe", "own"]).ok(), "run 1 as 7:8 in /in/no/layer with image: own");
    let flags = ["-e", "WORD=flag", "-u", "0", "-w", "/etc"];
    assert_eq!(home.run(&[&image[..], &flags].concat(), &[]).ok(), "run 1 as 0:0 in /etc with flag: entry cmd");

    let guest = home.create(&image);
    assert_eq!(guest.exec(&[], &["probe"]).ok(), "run 1 as 7:8 in /in/no/layer with image:");
    assert_eq!(guest.exec(&flags, &["probe"]).ok(), "run 2 as 0:0 in /etc with flag:");
    guest.exec(&[], &["sh"]).finish().exited(127);
    assert_eq!(relay.count(""), requests);

    guest.save("saved");
    home.cinderbox(&["image", "rm", name]).ok();
    home.cinderbox(&["gc"]).ok();
    assert_eq!(fs::read_dir(home.root().join("images")).unwrap().count(), 1);
    assert_eq!(guest.exec(&[], &["probe"]).ok(), "run 3 as 7:8 in /in/no/layer with image:");
    drop(guest);
    home.cinderbox(&["snapshot", "verify", "saved"]).ok();
    assert_eq!(home.run(&["--from", "saved"], &[]).ok(), "run 3 as 7:8 in /in/no/layer with image: entry cmd");

    // The name is in /etc/hosts, which glibc would not reach if it tried to load the module.
    let switch = scratch.file("nsswitch.conf", "hosts: absent [UNAVAIL=return] files\n");
    let hosts = scratch.file("hosts", "127.0.0.1 registry.invalid\n");
    let host = registry.host.replace("127.0.0.1", "registry.invalid");
    let pull = home.cinderbox(&["image", "pull", "--plain-http", &format!("{host}/app:1")]);
    let pull = pull.env("HTTP_PROXY", &relay.host).env("NO_PROXY", &host);
    pull.after_mounting(&format!("mount --bind {switch} /etc/nsswitch.conf; mount --bind {hosts} /etc/hosts")).ok();
    assert_eq!(relay.count(""), requests);
}

#[test]
fn one_static_file_runs_under_a_local_name_and_its_templates_are_collected_when_outdated() {
    let (home, scratch) = (Home::without_templates(), Scratch::new());
    let registry = Server::start(|_| Vec::new());
    let name = &format!("{}/app:1", registry.host);
    let root = Layer::new().file("probe", probe(&scratch, &["-static"]));
    home.cinderbox(&["image", "import", "-", name])
        .input(root.bytes())
        .on_terminal()
        .finish()
        .exited(0)
        .said("converting");
    for (options, start) in [(&["--image", name][..], "restored"), (&["--image", name, "--cold"], "booted")] {
        let outcome = home.run(options, &["/probe", "a"]).reported().finish();
        assert_eq!((&*outcome.ok(), &outcome.report["start"]), ("run 1 as 0:0 in / with nothing: a", &start.into()));
    }
    home.run(&["--image", name], &[]).finish().failed("the image names none", "--");
    assert_eq!(registry.count(""), 0);

    let template_bytes = || {
        home.cinderbox(&["gc"]).ok();
        home.json(&["image", "ls"])[0]["template_bytes"].as_u64().unwrap()
    };
    assert!(template_bytes() > 1 << 20);
    // As when `setup` replaces the kernel.
    drop(home.detach(&home.kernel()));
    assert_eq!(template_bytes(), 0);
}

#[test]
fn flags_rescue_an_image_whose_user_does_not_exist() {
    let (home, scratch) = (Home::without_templates(), Scratch::new());
    let layout = Layout(scratch.path("layout"));
    layout.add("1", [Layer::new().file("probe", probe(&scratch, &["-static"]))], &["--config.user", "gone"]);
    home.cinderbox(&["image", "import", &layout.0, "default"]).ok();
    home.run(&[], &["/probe"]).finish().failed("no user \"gone\"", "-u");
    assert_eq!(home.run(&["-u", "5"], &["/probe"]).ok(), "run 1 as 5:0 in / with nothing:");
}
