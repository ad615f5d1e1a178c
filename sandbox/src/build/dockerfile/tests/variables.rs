use super::*;

#[test]
fn words_expand_as_in_buildkit() {
    for (word, expected) in [
        ("$V ${V}x $Vx. $ a$ $1a $$ é", "a.b.c a.b.cx . $ a$ a  é"),
        (r#"'$V "' "$V ' \" \$V \n \\" \$V \a"#, r#"$V " a.b.c ' " $V \n \ $V a"#),
        ("${V:-d},${E:-d},${U:-d},${V-d},${E-d},${U-d}", "a.b.c,d,d,a.b.c,,d"),
        ("${V:+d},${E:+d},${U:+d},${V+d},${E+d},${U+d}", "d,,,d,d,"),
        ("${V:?},${E?no}", "a.b.c,"),
        (r#"${U:-${E:-"x }"$V}}"#, "x }a.b.c"),
        ("${V#*.},${V##*.},${V%.*},${V%%.*},${V#x},${V#?},${U#a},${V##*}", "b.c,c,a.b,a,a.b.c,.b.c,,"),
        ("${V/./-},${V//./é},${V/.*/},${V//?/$E},${V/x/y},${V//[a]/y}", "a-b.c,aébéc,a,,a.b.c,a.b.c"),
        (r"${P//\//_},${P%\*},${P%/*},${P#?}", "é_x_*,é/x/,é/x,/x/*"),
    ] {
        let env = settings(&format!("FROM app\nARG V=a.b.c E= U P=é/x/*\nENV R {word}")).env;
        assert_eq!(env.last().unwrap(), &format!("R={expected}"), "{word}");
    }
}

#[test]
fn env_keeps_one_entry_for_each_name() {
    for (lines, expected) in [
        ("ENV a=1 b=$a\nENV a=2 c=$a", &["PATH=/bin", "a=2", "b=", "c=1"][..]),
        ("ENV a=\"x y\" b=x\\ y \\\n  c='' d==", &["PATH=/bin", "a=x y", "b=x y", "c=", "d=="]),
        ("ENV a   x  y=z", &["PATH=/bin", "a=x  y=z"]),
        ("ENV a=\"x \\\n  y\"", &["PATH=/bin", "a=x   y"]),
        ("ARG n=a\nENV $n=1 PATH=/x:$PATH", &["PATH=/x:/bin", "a=1"]),
    ] {
        assert_eq!(settings(&format!("FROM scratch\nENV PATH=/bin\n{lines}")).env, expected, "{lines}");
    }
    let default = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    assert_eq!(settings("FROM bare\nENV PATH=/x:$PATH").env, [format!("PATH=/x:{default}")]);
    assert_eq!(settings("# escape=`\nFROM app\nENV PATH=c:\\a` b`\n`$c").env[0], "PATH=c:\\a b$c");
}

#[test]
fn a_command_gets_the_arguments_in_its_scope() {
    for (text, args, expected) in [
        ("ARG a=1\nFROM app", &[][..], ""),
        ("ARG a=1\nARG b=${a}2 c\nFROM app\nARG b c", &[], "b=12"),
        ("ARG a=1\nFROM app\nARG a=2 b=$a", &[], "a=2 b=2"),
        ("ARG a=1\nFROM app\nARG a b=${x:?}", &[("a", "$x"), ("b", "")], "a=$x b="),
        ("FROM app\nARG a=1\nARG a", &[], "a=1"),
        ("FROM app\nARG a=1\nENV a=2\nARG a MODE=1", &[("a", "3")], "a=2"),
        ("FROM app AS x\nARG a=1\nFROM x", &[], "a=1"),
        ("FROM app AS x\nARG a=1\nFROM app\nCOPY --from=x a a", &[], ""),
        ("FROM app AS x\nARG TARGETARCH BUILDOS TARGETSTAGE", &[], "TARGETARCH=amd64 BUILDOS=linux TARGETSTAGE=x"),
        ("FROM app\nARG a=$TARGETARCH$no_proxy", &[("no_proxy", "x")], "a= NO_PROXY=x no_proxy=x"),
    ] {
        let (plan, warnings) = attempt(&format!("{text}\nRUN true"), args, None).result.unwrap();
        assert!(warnings.is_empty(), "{warnings:?}");
        assert!(
            !plan.stages.last().unwrap().settings.env.iter().any(|entry| entry == "a=1" || entry.contains("proxy"))
        );
        assert_eq!(last_run(plan).env.join(" "), format!("PATH=/bin MODE=750 KIND=cache {expected}").trim(), "{text}");
    }
}

#[test]
fn an_argument_that_nothing_declares_gets_a_warning() {
    let args = [("a", "1"), ("b\n", "1"), ("TARGETOS", "linux")];
    let (_, warnings) = attempt("FROM app\nARG a\nFROM app", &args, None).result.unwrap();
    assert_eq!(warnings, ["--build-arg b\\n has no effect, since no ARG declares it"]);
}

#[test]
fn what_depends_on_the_base_is_judged_once_the_base_is_known() {
    let lines =
        "ENV m=${MODE:?}\nCOPY --chmod=${m#7} a b\nRUN --mount=type=$KIND,mode=$m true\nRUN --mount=target=. true";
    let plan = planned(&format!("FROM app\n{lines}"));
    assert!(!format!("{plan:?}").contains("\\0"));
    let error = attempt(&format!("FROM bare\n{lines}"), &[], None).result.unwrap_err();
    assert_eq!(error.message(), "Dockerfile:2: MODE needs a value");
}
