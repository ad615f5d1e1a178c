//! Adding a user.

use crate::items::*;
use crate::{Image, add};

fn with_user(items: &[Item]) -> Image {
    Image::build(|builder| add(builder, &[items]).and_then(|()| builder.add_user("user", 1000)))
}

#[test]
fn a_user_joins_the_accounts_that_the_image_has() {
    let passwd = "users:x:1000:5::/:/bin/sh\n".repeat(200);
    let image = with_user(&[
        file("etc/passwd", &passwd),
        file("lib/group", "staff:x:5:"),
        symlink("etc/group", "../lib/group"),
        file("etc/shadow", "users:*:1::::::\n").mode(0o640).owner(0, 42),
    ]);
    assert_eq!(image.at("etc/passwd").data, format!("{passwd}user:x:1000:1000::/home/user:/bin/bash\n").as_bytes());
    assert_eq!(image.at("etc/group").data, b"staff:x:5:\nuser:x:1000:\n");
    let shadow = image.at("etc/shadow");
    assert_eq!(
        (&shadow.data[..], shadow.mode, shadow.owner),
        (&b"users:*:1::::::\nuser:!:::::::\n"[..], 0o640, (0, 42))
    );
    assert_eq!((image.at("home").owner, image.at("home/user").owner), ((0, 0), (1000, 1000)));
}

#[test]
fn an_image_with_no_accounts_gets_root_as_well() {
    let expected = "etc/ etc/group=root:x:0:\\nuser:x:1000:\\n \
        etc/passwd=root:x:0:0::/root:/bin/sh\\nuser:x:1000:1000::/home/user:/bin/bash\\n home/ home/user/";
    assert_eq!(with_user(&[]).outline(), expected);
}

#[test]
fn an_image_that_has_the_user_stays_as_it_is() {
    let items = [file("etc/passwd", "root:x:0:0:::\nuser:x:7:7::/srv:\n")];
    assert!(with_user(&items).bytes == Image::of(&[&items]).bytes);
}
