//! The default image: what it offers, and how it comes from a registry on a distribution without Debian's tools.

use std::fs;

use crate::harness::{Home, Scratch, sh};
use crate::oci::{Layer, Layout, Registry};

const VARIABLE: &str = "CINDERBOX_DEFAULT_IMAGE";

#[test]
fn it_takes_under_300_mib() {
    let images = Home::shared().json(&["image", "ls"]);
    let default = images.as_array().unwrap().iter().find(|image| image["name"] == "default").unwrap();
    assert!((1..300 << 20).contains(&default["image_bytes"].as_u64().unwrap()), "{default}");
}

#[test]
fn an_agents_first_commands_work() {
    let script = r#"
        python -Sc 'import socket, zoneinfo; print(zoneinfo.ZoneInfo("UTC"), socket.getservbyname("https"))'
        type ssh patch make less unzip xz jq ip ss nano editor >/dev/null
        test -z "$(compgen -G '/etc/ssh/*key*'; type -P sshd)"
        echo $USER $SHELL; sudo id -un"#;
    assert_eq!(sh(&[], script).ok(), "UTC 443\nroot /bin/bash\nroot\n");
}

#[test]
fn the_account_user_knows_its_name_and_cannot_become_root() {
    let outcome = sh(&["-u", "user"], "echo $USER $SHELL; sudo -n id").finish();
    assert_eq!(outcome.exited(1).said("password is required").text(), "user /bin/bash\n");
}

#[test]
fn setup_pulls_a_named_image_once_and_adds_the_user_to_its_accounts() {
    let (home, scratch) = (Home::without_templates(), Scratch::new());
    let bash = crate::image_trees::gather(&["bash"], &scratch.path("bin"));
    let mut root = Layer::new().file("etc/passwd", "root:x:0:0::/root:\nann:x:7:8::/srv:\n");
    root = root.file("etc/group", "root:x:0:\n");
    for path in bash {
        let name = path.file_name().unwrap().to_str().unwrap();
        let folder = if name.starts_with("ld-") { "lib64" } else { "opt" };
        root = root.file(format!("{folder}/{name}"), fs::read(&path).unwrap());
    }
    let layout = Layout(scratch.path("layout"));
    let config = "--config.env PATH=/opt --config.env LD_LIBRARY_PATH=/opt --config.cmd other";
    layout.add("1", [root], &config.split(' ').collect::<Vec<_>>());
    let registry = Registry::start(&scratch.path("registry"), &[]);
    layout.copy("1", &format!("docker://{}/base:1", registry.host), &[]);
    let relay = registry.relay(|_, answer| answer);
    let setup = |tag| home.cinderbox(&["setup"]).env(VARIABLE, format!("{}/base:{tag}", relay.host));

    let before = home.image();
    setup(2).finish().exited(125).said(VARIABLE).said("has no tag 2");
    assert_eq!(home.image(), before);

    setup(1).on_terminal().finish().exited(0).said("Pulling").said("converting");
    let (listing, requests) = (home.listing(), relay.count(""));
    setup(1).ok();
    assert_eq!((home.listing(), relay.count("")), (listing, requests));

    let script = "echo $UID $GROUPS $HOME $LANG $USER >~/note; echo \"$(<~/note)\" ~ann";
    let output = home.run(&["--cold", "-i", "-u", "user"], &[]).input(script).ok();
    assert_eq!(output, "1000 1000 /home/user C.UTF-8 user /srv\n");
}
