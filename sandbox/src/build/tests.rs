//! Builds that need no guest: copies, the context and the cache. `tests/e2e/builds.rs` has RUN.

use std::fs::{self, File};
use std::process::Command;
use std::sync::{Arc, Mutex};

use cinderbox_rootfs::{Builder, Entry, Kind};
use tempfile::TempDir;

use super::{BuildOptions, tree};
use crate::base::Result;
use crate::store::{Store, entries, image};

pub struct Project {
    pub folder: TempDir,
    pub store: Store,
}

impl Project {
    /// The store lies inside the context, as it does for someone who builds their home.
    pub fn new(script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let project = Self { store: Store::at(folder.path().join("store")).unwrap(), folder };
        project.sh(script);
        project
    }

    pub fn sh(&self, script: &str) {
        let status =
            Command::new("bash").args(["-ec", &format!("umask 022; {script}")]).current_dir(&self.folder).status();
        assert!(status.unwrap().success(), "{script}");
    }

    /// Returns for each step whether it was cached.
    fn build(&self, name: &str, text: &str) -> Result<Vec<bool>> {
        let (file, steps) = (tempfile::NamedTempFile::new().unwrap(), Arc::<Mutex<Vec<bool>>>::default());
        fs::write(&file, text).unwrap();
        let (mut options, seen) = (BuildOptions::default(), Arc::clone(&steps));
        options.dockerfile = Some(file.path().into());
        options.machine.no_pull = true;
        options.on_log(move |line| seen.lock().unwrap().push(line.ends_with("(cached)")));
        self.store.build_image(&self.folder, name, &options)?;
        Ok(steps.lock().unwrap().clone())
    }

    #[track_caller]
    fn outline(&self, text: &str) -> String {
        self.build("built", text).unwrap();
        self.entries("built").join(" ")
    }

    /// Each is `folder/`, `link>target`, `name==first name` or `file=contents`, with what is unusual in its status.
    pub fn entries(&self, name: &str) -> Vec<String> {
        let mut builder = Builder::new(tempfile::tempfile().unwrap());
        builder.add_image(&File::open(image::find(&self.store, name).unwrap().join("image")).unwrap()).unwrap();
        let (mut lines, mut first_names) = (Vec::new(), std::collections::HashMap::new());
        let walked = tree::walk(&mut builder, b"", &mut |path, item, contents| {
            let (path, Entry { kind, status, .. }) = (tree::shown(path), item.entry);
            let (mut line, usual) = match kind {
                _ if let Some(first) = first_names.get(&item.identity) => {
                    (format!("{path}=={first}"), status.permissions)
                }
                Kind::Folder => (format!("{path}/"), 0o755),
                Kind::Symlink { target } => (format!("{path}>{}", tree::shown(&target)), 0o777),
                _ => (format!("{path}={}", std::io::read_to_string(contents).unwrap().trim()), 0o644),
            };
            line.extend((status.permissions != usual).then(|| format!("({:o})", status.permissions)));
            line.extend(((status.uid, status.gid) != (0, 0)).then(|| format!("({}:{})", status.uid, status.gid)));
            first_names.insert(item.identity, path);
            lines.push(line);
            Ok(())
        });
        walked.map(|()| lines.split_off(1)).unwrap()
    }
}

#[test]
fn a_copy_puts_files_where_docker_does() {
    let project = Project::new(
        "mkdir -p d/e; echo 1 >a.txt; echo 2 >b.txt; echo 3 >d/e/f; chmod 700 d d/e; ln d/e/f d/g; ln -s /a.txt d/l
        ln -s ../../../a.txt up; ln -s d/e short; echo x:x:5:6::: >passwd; echo y:x:7: >group",
    );
    for (lines, expected) in [
        ("COPY a.txt /x", "x=1"),
        ("COPY a.txt /x/", "x/ x/a.txt=1"),
        ("WORKDIR /x\nCOPY a.txt /x", "x/ x/a.txt=1"),
        ("COPY *.txt none* /x/", "x/ x/a.txt=1 x/b.txt=2"),
        ("COPY d /x", "x/ x/e/(700) x/e/f=3 x/g==x/e/f x/l>/a.txt"),
        ("COPY up ../a.txt short/f d/l /", "a.txt=1 f=3 l=1 up=1"),
        ("COPY --chown=3 --chmod=4750 d/e /x/y", "x/(3:3) x/y/(3:3) x/y/f=3(4750)(3:3)"),
        ("COPY <<END /x\nhello\nEND", "x=hello"),
        ("COPY --chown=3:4 d/e /in\nFROM scratch\nCOPY --from=0 /in /out", "out/ out/f=3(3:4)"),
        (
            "COPY passwd group /etc/\nCOPY --chown=x a.txt /\nCOPY --chown=x:y b.txt /",
            "a.txt=1(5:6) b.txt=2(5:7) etc/ etc/group=y:x:7: etc/passwd=x:x:5:6:::",
        ),
    ] {
        assert_eq!(project.outline(&format!("FROM scratch\n{lines}")), expected, "{lines}");
    }
}

#[test]
fn a_copy_follows_the_images_links_and_keeps_them() {
    let project = Project::new("mkdir -p base/usr/bin more/bin; ln -s usr/bin base/bin; echo 1 >more/bin/a; echo 2 >b");
    let outline = project.outline("FROM scratch\nCOPY base /\nCOPY more /\nCOPY b /bin\nCOPY b /bin/new/");
    assert_eq!(outline, "bin>usr/bin usr/ usr/bin/ usr/bin/a=1 usr/bin/b=2 usr/bin/new/ usr/bin/new/b=2");
}

#[test]
fn add_unpacks_every_kind_of_archive_inside_its_destination_and_copies_other_files() {
    let project = Project::new(
        "mkdir s; echo 1 >s/f; ln s/f s/g; tar cf a.tar --owner 5 --group 6 --sort name -P --transform 's,^s,../../s,' s
        gzip -k a.tar; xz -k a.tar; zstd -q a.tar; echo plain >plain.tar.gz
        python3 -c \"import bz2; open('a.tar.bz2', 'wb').write(bz2.compress(open('a.tar', 'rb').read()))\"",
    );
    for name in ["a.tar", "a.tar.gz", "a.tar.xz", "a.tar.zst", "a.tar.bz2"] {
        let outline = project.outline(&format!("FROM scratch\nADD {name} plain.tar.gz /x/"));
        assert_eq!(outline, "x/ x/plain.tar.gz=plain x/s/(5:6) x/s/f=1(5:6) x/s/g==x/s/f(5:6)", "{name}");
    }
}

#[test]
fn the_context_lacks_what_is_ignored_and_the_store() {
    let project = Project::new(
        "mkdir -p a/b c; touch a/b/kept a/b/other c/other top; ln -s c/other link
        printf '\\xef\\xbb\\xbfa\\r\\nc\\r\\n.dockerignore\\r\\n!**/kept\\r\\n' >.dockerignore",
    );
    assert_eq!(project.outline("FROM scratch\nCOPY . /"), "a/ a/b/ a/b/kept= link>c/other top=");
}

#[test]
fn a_step_that_cannot_be_done_is_named_and_the_image_stays() {
    let project = Project::new(
        "mkdir d; touch f hidden .wh.x; echo hidden >.dockerignore; ln -s /etc/passwd out; ln -s loop loop; truncate -s 999 f; tar c f | head -c 600 >cut.tar",
    );
    project.build("built", "FROM scratch\nCOPY f /").unwrap();
    let before = image::find(&project.store, "built").unwrap();
    for (line, words) in [
        ("COPY none /", "there is no none"),
        ("COPY hidden /", ".dockerignore leaves it out"),
        ("COPY out /", "there is no out"),
        ("COPY loop /", "loop of links"),
        ("COPY .wh.x /", "marks a removal"),
        ("COPY --chown=ann f /", "no user ann in /etc/passwd"),
        ("COPY d /f", "/f is not a folder"),
        ("WORKDIR /f/g", "/f is not a folder"),
        ("ADD cut.tar /", "cannot unpack cut.tar"),
    ] {
        let error = project.build("built", &format!("FROM scratch\nCOPY f /\n{line}")).unwrap_err().to_string();
        assert!(error.contains(":3: ") && error.contains(words), "{line}: {error}");
    }
    assert_eq!(image::find(&project.store, "built").unwrap(), before);
    assert!(entries(&project.store.root().join("tmp")).unwrap().is_empty());
}

#[test]
fn only_the_steps_from_a_change_on_are_done_again() {
    let project = Project::new("mkdir d; echo 1 >a; echo 2 >d/b; echo 3 >c");
    let build = || project.build("built", "FROM scratch\nCOPY a /\nCOPY d /\nCOPY c /").unwrap();
    let folder = || image::find(&project.store, "built").unwrap();
    assert_eq!(build(), [false; 3]);
    let first = folder();
    project.sh("touch -d yesterday a d/b; echo >unused");
    assert_eq!((build(), folder()), (vec![true; 3], first));
    for change in ["echo 4 >d/b", "chmod +x d/b", "mv d/b d/e", "mkdir d/f", "ln -s x d/l", "ln -sfn y d/l"] {
        project.sh(change);
        assert_eq!(build(), [true, false, false], "{change}");
    }

    project.sh("for layer in store/build-cache/*/layer; do printf X | dd of=$layer seek=512 bs=1 conv=notrunc status=none; done");
    assert_eq!(build(), [false; 3]);
    assert!(project.store.collect_garbage().unwrap().build_layers >= 3);
    assert!(entries(&project.store.root().join("build-cache")).unwrap().is_empty());
    assert_eq!(project.outline("FROM built"), "a=1 c=3 e=4(755) f/ l>y");
}

#[test]
fn a_new_base_is_built_on_again_and_a_damaged_one_is_refused() {
    let project = Project::new("echo 1 >a; echo 2 >b");
    for (base, expected) in [("a", "x=1 y=2"), ("b", "x=2 y=2")] {
        project.build("base", &format!("FROM scratch\nCOPY {base} /x")).unwrap();
        assert_eq!(project.outline("FROM base\nCOPY b /y"), expected);
    }
    project.sh("printf X | dd of=store/tags/base/image seek=100 bs=1 conv=notrunc status=none");
    assert!(project.build("built", "FROM base\nCOPY a /z").unwrap_err().to_string().contains("base is damaged"));
}

#[test]
fn holes_take_no_room_in_the_cache() {
    let project = Project::new("truncate -s 32M sparse");
    project.build("built", "FROM scratch\nCOPY sparse /").unwrap();
    project.sh("test $(du -sk store | cut -f1) -lt 2000; test $(stat -Lc %s store/tags/built/image) -gt 33554432");
}

#[test]
fn a_base_with_onbuild_lines_is_refused() {
    let project = Project::new(
        r#"echo '{"config":{"OnBuild":["RUN x"]},"rootfs":{"diff_ids":[]}}' >config
        name=$(sha256sum config | cut -c -64).json; mv config $name
        echo '[{"Config":"'$name'","RepoTags":null,"Layers":[]}]' >manifest.json; tar cf saved.tar *.json"#,
    );
    project.store.import_image(project.folder.path().join("saved.tar"), "base", &Default::default()).unwrap();
    let error = project.build("built", "FROM base").unwrap_err().message();
    assert!(error.contains(":1: the image base has ONBUILD"), "{error}");
}
