//! The steps that need no guest. `tests/clients/test_templates.py` has RUN.

use std::fs;

use super::{Base, Build, Step};
use crate::base::Result;
use crate::build::BuildOptions;
use crate::build::tests::Project;

/// Builds from an image in which `ann` has the first free number, and returns what is new outside /etc.
fn outline(project: &Project, steps: &[Step]) -> Result<String> {
    project.sh("mkdir -p root/{etc,app}; echo ann:x:1000:1000::/app:/bin/sh >root/etc/passwd");
    project.store.import_image(project.folder.path().join("root"), "small", &Default::default())?;
    let options = BuildOptions::default();
    let mut build = Build::begin(&project.store, &Base::Image("small".into()), &options, 1 << 20)?;
    steps.iter().try_for_each(|step| build.apply(step, ""))?;
    build.install("built")?;
    let entries = project.entries("built").into_iter().filter(|entry| !entry.starts_with("etc/"));
    Ok(entries
        .filter(|entry| !["app/", "home/", "home/user/(1001:1001)"].contains(&&**entry))
        .collect::<Vec<_>>()
        .join(" "))
}

fn copy(project: &Project, source: &str, destination: &str) -> Step {
    let (archive, source, destination) = (project.folder.path().join("upload"), source.into(), destination.into());
    Step::Copy { archive, source, destination, owner: Some("root".into()), permissions: None }
}

#[test]
fn an_upload_loses_the_part_of_its_paths_that_its_source_spells_out() {
    let project =
        Project::new("mkdir -p a/b 'a/[c]'; echo 1 >a/b/f; ln a/b/f a/b/g; ln -s /none a/l; echo 2 >'a/[c]/h'");
    for (packed, source, destination, expected) in [
        ("a/b/f", "a/b/f", "/new", "new=1"),
        ("a/b/f", "./a/b/f", "/app", "app/f=1"),
        ("a/b/f", r"a\b\f", "new/", "home/user/new/ home/user/new/f=1"),
        ("a/b a/b/f a/b/g", "a/b/", "/app", "app/f=1 app/g==app/f"),
        ("a/b a/b/f a/l", "a/*", "/new", "new/ new/b/ new/b/f=1 new/l>/none"),
        ("a/b/f", "a/b/*f", "/new", "new=1"),
        ("a/b/f", "a/b/*", "${NONE:-/new}", "new/ new/f=1"),
        ("a/b/f", "**/f", "/", "a/ a/b/ a/b/f=1"),
        ("a/?c?/h", r"a/\[c\]/h", "/new", "new=2"),
        (". a/l", ".", "/app", "app/a/ app/a/l>/none"),
        ("-P --transform s,^,../../, a/b/f", "x", "/app", "app/a/ app/a/b/ app/a/b/f=1"),
    ] {
        project.sh(&format!("tar -czf upload --no-recursion --owner 5 {packed}"));
        assert_eq!(outline(&project, &[copy(&project, source, destination)]).unwrap(), expected, "{source}");
    }
}

#[test]
fn an_upload_that_is_broken_or_too_large_is_refused() {
    let project = Project::new("truncate -s 2M large; truncate -s 100G sparse; seq 9999 >small");
    for (script, words) in [
        ("tar -czf upload large", "over 1M"),
        ("tar -cSf upload sparse", "over 1M"),
        ("tar -c small | head -c 9000 >upload", "cannot copy the upload"),
        ("tar -cz small | head -c 900 >upload", "cannot copy the upload"),
        ("seq 999 >upload", "cannot copy the upload"),
        (": >upload", "cannot copy the upload"),
        ("rm upload", "no longer on the server"),
    ] {
        project.sh(script);
        let error = outline(&project, &[copy(&project, ".", "/app")]).unwrap_err();
        assert!(error.message().contains(words), "{script}: {error}");
    }
}

#[test]
fn users_folders_and_variables_follow_the_steps() {
    let project = Project::new("mkdir -p root/etc/skel; echo 1 >root/etc/skel/.profile");
    let env = |pairs: &[(&str, &str)]| {
        Step::Env(pairs.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect())
    };
    let steps = [
        Step::User("ann".into()),
        env(&[("A", "$HOME"), ("B", r"\$A 'a\b' $(c) ${D:-d}")]),
        Step::Workdir("x".into()),
        Step::User("${NONE:-bob}:1000".into()),
        Step::Workdir("$A/x/../y".into()),
        env(&[("A", "$A/bin")]),
    ];
    let expected = "app/x/(1000:1000) app/y/(1002:1000) home/bob/(1002:1002) home/bob/.profile=1(1002:1002) \
                    home/user/.profile=1(1001:1001)";
    assert_eq!(outline(&project, &steps).unwrap(), expected);
    let settings = project.store.image_settings("built").unwrap();
    assert_eq!((settings.user.as_deref(), settings.workdir.as_deref()), (Some("bob:1000"), Some("/app/y")));
    assert!(settings.env.ends_with(&["A=/app/bin".into(), r"B=$A 'a\b' $(c) d".into()]), "{:?}", settings.env);
    for step in [Step::User("a\nb".into()), Step::User(String::new()), env(&[("A=B", "")]), env(&[("A", "${")])] {
        assert!(outline(&project, &[step]).is_err());
    }
}

#[test]
fn only_the_layers_of_clients_are_trimmed() {
    let project = Project::new("");
    outline(&project, &[]).unwrap();
    let count = || fs::read_dir(project.store.root().join("build-cache")).unwrap().count();
    let (operators, mut options) = (count(), BuildOptions::default());
    options.for_client(Default::default());
    Build::begin(&project.store, &Base::Image("small".into()), &options, 1 << 20).unwrap();
    super::trim_cache(&project.store, 1 << 20).unwrap();
    assert_eq!(count(), 2 * operators);
    super::trim_cache(&project.store, 0).unwrap();
    assert_eq!(count(), operators);
}
