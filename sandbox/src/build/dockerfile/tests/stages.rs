use super::*;
use crate::build::plan::Files;

const STAGES: &str = "\
ARG BASE=app
FROM missing AS unused
ONBUILD RUN true
ADD --checksum=x https://example.org/${x:?} /
FROM --platform=$BUILDPLATFORM ${BASE} as Build
FROM later AS tools
FROM BUILD AS later
COPY --from=2 a a
COPY --from=other a a
RUN --mount=from=Tools,target=/t --mount=from=app,target=/u true
FROM scratch
COPY --from=build a a
";

#[test]
fn a_plan_has_only_the_stages_that_its_target_needs() {
    let image = |name: &str| Files::Image(name.into());
    for (target, bases, images) in [
        (None, vec![image("app"), Files::Empty], "app"),
        (Some("TOOLS"), vec![image("later")], "later"),
        (Some("later"), vec![image("app"), image("later"), Files::Stage(0)], "app later other"),
    ] {
        let outcome = attempt(STAGES, &[], target);
        assert_eq!(outcome.result.unwrap().0.stages.into_iter().map(|stage| stage.base).collect::<Vec<_>>(), bases);
        assert_eq!(outcome.images.join(" "), images);
    }
    let (plan, _) = attempt(STAGES, &[], Some("later")).result.unwrap();
    let steps = format!("{:?}", plan.stages[2].steps);
    let origins: Vec<_> = steps.split("from: ").skip(1).filter_map(|rest| rest.split(',').next()).collect();
    assert_eq!(origins, ["Stage(1)", "Image(\"other\")", "Stage(1)", "Image(\"app\")"]);
    let error = attempt(STAGES, &[], Some("x")).result.unwrap_err().to_string();
    assert_eq!(error, "Dockerfile: no stage is called x\n  give --target one of unused, build, tools, later");
    let error = attempt(STAGES, &[("BASE", "missing")], None).result.unwrap_err();
    assert_eq!(error.message(), "Dockerfile:5: no image is called missing");
}

#[test]
fn settings_are_inherited_and_metadata_changes_nothing() {
    let metadata = "LABEL a=b \"c d\"=\"e\"\nLABEL a b c\nEXPOSE 80 53/udp\nVOLUME /a /b\nVOLUME [\"/c\"]\n\
        STOPSIGNAL SIGINT\nHEALTHCHECK --interval=5s CMD true\nHEALTHCHECK NONE\nMAINTAINER O'Neil <a@example.org>";
    let plan = planned(&format!("# syntax=docker/dockerfile:1\nFROM app AS a\n{metadata}\nFROM a"));
    assert!(plan.stages.iter().all(|stage| stage.steps.is_empty() && stage.settings == stored("app").unwrap()));
}

#[test]
fn an_entry_point_resets_only_an_inherited_command() {
    for (lines, command, entrypoint_len) in [
        ("CMD [\"a\", \"$b\"]", "init|--|a|$b", 2),
        ("CMD a  $b", "init|--|bash|-c|a  $b", 2),
        ("CMD []", "init|--", 2),
        ("CMD ['a']", "init|--|bash|-c|['a']", 2),
        ("entrypoint [\"e\"]", "e", 1),
        ("ENTRYPOINT []", "", 0),
        ("ENTRYPOINT [\"\"]\nCMD [\"a\"]", "a", 0),
        ("CMD [\"a\"]\nSHELL [\"sh\", \"-ec\"]\nENTRYPOINT e f", "sh|-ec|e f|a", 3),
        ("CMD [\"a\"]\nFROM first\nENTRYPOINT [\"e\"]", "e", 1),
    ] {
        let image = settings(&format!("FROM app AS first\n{lines}"));
        assert_eq!((&*image.command.join("|"), image.entrypoint_len), (command, Some(entrypoint_len)), "{lines}");
    }
}

#[test]
fn an_unknown_entry_point_is_an_error_only_where_it_decides_the_command() {
    let error = attempt("FROM old AS a\nCMD a\nFROM a", &[], None).result.unwrap_err();
    assert!(error.message().starts_with("Dockerfile:2: CMD cannot be applied, since old was stored"), "{error}");
    assert_eq!(settings("FROM old\nCMD [\"a\"]\nENTRYPOINT [\"e\"]").command, ["e", "a"]);
    assert_eq!(settings("FROM old\nCMD a\nFROM app\nCOPY --from=0 a a").entrypoint_len, Some(2));
    let (plan, warnings) = attempt("FROM old", &[], None).result.unwrap();
    assert_eq!(plan.stages[0].settings.command, ["init", "--", "serve"]);
    assert!(warnings[0].contains("its whole command becomes CMD"));
}
