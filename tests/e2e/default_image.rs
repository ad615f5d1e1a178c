//! The default image from a registry, as on a distribution without Debian's tools.

use std::fs;

use crate::harness::{Home, Scratch};
use crate::oci::{Layer, Layout, Registry};

const VARIABLE: &str = "CINDERBOX_DEFAULT_IMAGE";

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

    let script = "echo $UID $GROUPS $HOME $LANG >~/note; echo \"$(<~/note)\" ~ann";
    let output = home.run(&["--cold", "-i", "-u", "user"], &[]).input(script).ok();
    assert_eq!(output, "1000 1000 /home/user C.UTF-8 /srv\n");
}
