use super::*;

fn ignore(text: &str) -> Ignore {
    Ignore::parse(".dockerignore", text).unwrap()
}

#[test]
fn paths_are_excluded_as_docker_excludes_them() {
    // The file, what it excludes, and what it keeps.
    for (text, excluded, kept) in [
        ("", "", "a"),
        ("a", "a a/b a/b/c", "ab b/a A"),
        ("/a/\n./b//c/.\nx/../d\n/../e", "a a/x b/c d e", "b x"),
        (".\n/\n../a", "", "a .a"),
        ("*", "a .git a/b", ""),
        ("*.pyc", "a.pyc .pyc a.pyc/b", "a/b.pyc apyc"),
        ("*/tmp*", "a/tmp a/tmp1/x", "tmp a/b/tmp"),
        ("a?c", "abc aéc", "ac a/c abbc"),
        ("**", "a a/b", ""),
        ("**/b", "b a/b a/a/b/c", "ab a/ab bb"),
        ("**/*.o", "a.o a/b/c.o", "a.oo"),
        ("a/**", "a/b a/b/c", "a ab"),
        ("a/**/b", "a/b a/x/y/b", "a/xb ab"),
        ("a**b", "ab a/b ax/b", "axb"),
        ("**.go", "a.go a/b.go", "a.got"),
        ("**/**/a/**/**", "a/b x/y/a/b", "a xa/b"),
        ("[a-c]x\n[^a-y]\n[!q]z", "bx z !z qz", "dx b az"),
        ("\\*\n\\!a\n[\\]]\n(a|b)+{c}$", "* !a ] (a|b)+{c}$", "a b"),
        ("\u{feff}#a\r\n  b \t\r\n\r\n #c\r\nd #e", "b #c", "#a d"),
        ("*.md\n!README*.md\nREADME-secret.md", "a.md README-secret.md", "README.md"),
        ("*\n! /src/\nsrc/*.o", "a src/a.o", "src src/a.c src/b/a.o"),
        ("!a/b\na", "a/b", "b"),
        ("a\n!a/b", "a a/c", "a/b a/b/c"),
    ] {
        let ignore = ignore(text);
        excluded.split_whitespace().for_each(|path| assert!(ignore.excludes(path.as_bytes()), "{text:?} {path}"));
        kept.split(' ').for_each(|path| assert!(!ignore.excludes(path.as_bytes()), "{text:?} {path}"));
    }
    assert!(ignore("a??b").excludes(b"a\xff\xfeb"));
}

#[test]
fn an_excluded_folder_is_entered_only_for_an_exception() {
    for (text, expected) in [
        ("a", false),
        ("a\n!b/c", false),
        ("a\n!ab", false),
        ("a\n!*.md", false),
        ("!a/b\na", false),
        ("a\n!a/b/c", true),
        ("a\n!*/b", true),
        ("*\n!**/*.md\nb", true),
    ] {
        assert_eq!(ignore(text).may_spare_inside(b"a"), expected, "{text:?}");
    }
}

#[test]
fn a_malformed_pattern_is_refused_with_its_line() {
    for pattern in ["!", "! ", "[", "[]", "[^]", "[a-]", "[-a]", "[a", "*\\"] {
        let error = Ignore::parse("x", &format!("# a\n{pattern}")).err().expect(pattern);
        assert!(error.message().starts_with("x:2: ") && error.remedy().is_some(), "{error}");
    }
    assert!(NamePattern::parse("a[").is_err());
}

#[test]
fn names_match_as_in_go() {
    for (pattern, matching, others) in [
        ("*", "a .a", ""),
        ("package*.json", "package.json package-lock.json", "package.jsonc"),
        ("a**b", "ab axb", "a"),
        ("?[0-9]", "a1 é2", "1 aa"),
        ("arr[[]0].txt", "arr[0].txt", "arr0.txt"),
        ("\\**", "*a", "a"),
    ] {
        let parsed = NamePattern::parse(pattern).unwrap().unwrap();
        matching.split(' ').for_each(|name| assert!(parsed.matches(name.as_bytes()), "{pattern} {name}"));
        others.split_whitespace().for_each(|name| assert!(!parsed.matches(name.as_bytes()), "{pattern} {name}"));
    }
    for plain in ["", "a.txt", "a]", "a\\*", "a\\"] {
        assert!(NamePattern::parse(plain).unwrap().is_none(), "{plain}");
    }
}

#[test]
fn many_stars_need_no_backtracking() {
    let pattern = format!("{}[b]", "*a".repeat(100));
    assert!(!NamePattern::parse(&pattern).unwrap().unwrap().matches(&[b'a'; 255]));
    assert!(!ignore(&format!("{}[b]", "**/a/".repeat(100))).excludes("a/".repeat(1000).as_bytes()));
}
