use super::*;

/// Also checks that it has a remedy, and that no image was asked for.
fn refusal(text: &str) -> String {
    let Outcome { result, images } = attempt(text, &[], None);
    let error = result.err().unwrap_or_else(|| panic!("{text} was accepted"));
    assert!(images.is_empty() && error.remedy().is_some(), "{text}\n{error}");
    error.message()
}

#[test]
fn a_fault_is_refused_by_name_and_line_before_any_pull() {
    for (line, expected) in [
        ("ONBUILD RUN true", "ONBUILD is not supported"),
        ("RNU\x1b true", "unknown instruction 'RNU\\u{1b}'"),
        ("RUN a\0", "NUL"),
        ("CMD [\"\\u0000\"]", "NUL"),
        ("CMD [\"a\", 1]", "only strings"),
        ("RUN []", "at least one argument"),
        ("SHELL bash -c", "JSON"),
        ("RUN cat <<EOF\na\n EOF", "the here-document EOF has no end"),
        ("RUN --nework=none a", "RUN has no flag --nework"),
        ("USER --name=a", "USER has no flag --name"),
        ("RUN --network=host a", "RUN --network=host is not supported"),
        ("RUN --security=insecure a", "RUN --security=insecure is not supported"),
        ("RUN --device=gpu a", "RUN --device=gpu is not supported"),
        ("RUN --mount=type=ssh a", "type=ssh is not supported"),
        ("RUN --mount=type=nfs a", "the type nfs"),
        ("RUN --mount=type=cache,from=x,target=/a a", "from or source is not supported"),
        ("RUN --mount=type=cache,target=/a,uid=me a", "uid cannot be me"),
        ("RUN --mount=type=cache,target=/a,sharing=no a", "sharing cannot be no"),
        ("RUN --mount=target=/$MODE,mode=1 a", "a bind mount has no option mode"),
        ("RUN --mount=target=/a,rw=yes a", "rw cannot be yes"),
        ("RUN --mount=target a", "\"target\" has no value"),
        ("RUN --mount=target=/ a", "other than /"),
        ("RUN --mount=type=secret a", "needs one id"),
        ("RUN --mount=from=last,target=/a a", "from=last names a later stage"),
        ("ADD https://example.org/$MODE /", "ADD of a URL is not supported"),
        ("ADD $URL /", "ADD of a URL is not supported"),
        ("ADD git@example.org:a.git /", "ADD of a git repository is not supported"),
        ("ADD --checksum=sha256:0 a /", "ADD --checksum is not supported"),
        ("ADD --from=a a /", "ADD has no flag --from"),
        ("COPY --parents a /", "COPY --parents is not supported"),
        ("COPY --exclude=b a /", "COPY --exclude is not supported"),
        ("COPY --chmod=u+x $MODE /", "COPY --chmod=u+x is not supported"),
        ("COPY --chmod=17777 a /", "--chmod=17777"),
        ("COPY --chown a /b", "--chown has no value"),
        ("COPY --chown=a --chown=b a /", "--chown twice"),
        ("COPY --link=maybe a /", "--link cannot be maybe"),
        ("COPY a", "at least two arguments"),
        ("COPY a[ /", "the pattern a[ is malformed"),
        ("COPY a <<EOF\nEOF", "cannot be the destination"),
        ("COPY <<../a /\n../a", "not named like a file"),
        ("COPY --from=First a /", "names its own stage"),
        ("COPY --from=1 a /", "names a later stage"),
        ("COPY --from=99999999999999999999 a /", "names no stage"),
        ("COPY --from=$URL a /", "cannot have a variable"),
        ("ENV a", "ENV has no value for a"),
        ("ENV a=1 b", "ENV has no value for b"),
        ("ENV =1", "no name"),
        ("ENV \"\"=1", "no name"),
        ("ARG =1", "no name"),
        ("LABEL a=\"b", "a closing \" is missing"),
        ("ENV a=${MODE", "a closing } is missing"),
        ("ENV a=${MODE:1:2}", "bad substitution"),
        ("ENV a=${}", "bad substitution"),
        ("ENV a ${EMPTY:?say which}", "EMPTY needs a value: say which"),
        ("FROM a b", "expected AS"),
        ("FROM a AS 1st", "cannot be called 1st"),
    ] {
        let text = format!("FROM app AS first\nARG URL=http://example.org EMPTY=\n{line}\nFROM first AS last");
        let message = refusal(&text);
        assert!(message.starts_with("Dockerfile:3: ") && message.contains(expected), "{line}\n{message}");
    }
}

#[test]
fn a_file_without_a_usable_stage_is_refused() {
    for (text, expected) in [
        ("", "Dockerfile has no instructions"),
        ("# a\n\n\\", "Dockerfile has no instructions"),
        ("ARG a", "Dockerfile has no FROM"),
        ("\nenv a=1\nFROM app", "Dockerfile:2: ENV comes before the first FROM"),
        ("# syntax=a\n# escape=x\nFROM app", "Dockerfile:2: invalid escape 'x'"),
        ("FROM $a", "Dockerfile:1: FROM $a names no image"),
        ("FROM --platform=linux/arm64 app", "Dockerfile:1: FROM --platform=linux/arm64 is not supported"),
        ("FROM app\nCOPY --form=a b c\nFROM app", "Dockerfile:2: COPY has no flag --form"),
    ] {
        assert_eq!(refusal(text), expected);
    }
}

#[test]
fn growth_is_bounded() {
    let large = format!("ENV a={}\n", "x".repeat(100_000));
    for (lines, expected) in [
        (format!("ENV a=x\n{}", "ENV a=$a$a\n".repeat(64)), "256 KiB"),
        (format!("ARG a=x{}", " a=$a$a".repeat(64)), "too much text"),
        (format!("{large}ENV b=${{a//x/$a}}"), "too much text"),
        (format!("{large}ENV b=${{a##*$a}}"), "too much text"),
        (format!("{large}{}", "RUN a\n".repeat(1000)), "too much text"),
        (format!("ENV a={}", "${a:-".repeat(100_000)), "nested too deeply"),
        (format!("CMD {}", "x".repeat(256 << 10)), "256 KiB"),
    ] {
        let message = refusal(&format!("FROM app\n{lines}"));
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn odd_lines_give_a_plan_or_an_error_with_a_line() {
    let keywords = "FROM ARG ENV RUN CMD ENTRYPOINT COPY ADD SHELL VOLUME EXPOSE HEALTHCHECK WORKDIR LABEL é";
    let pieces = "<<|<<-|E|\nE\n|\\|\n|\r| | |\u{a0}|\"|'|[|]|[\"a\"]|,|--|--mount=|=|$|${a|}|#|/|*|é|AS|`|\x0b";
    let (keywords, pieces): (Vec<_>, Vec<_>) = (keywords.split(' ').collect(), pieces.split('|').collect());
    let mut seed = 1usize;
    let mut below = |bound: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) % bound
    };
    for _ in 0..20_000 {
        let mut text = format!("FROM app\n{} ", keywords[below(keywords.len())]);
        text.extend((0..below(9)).map(|_| pieces[below(pieces.len())]));
        match attempt(&text, &[], None).result {
            Ok((plan, _)) => assert!(!format!("{plan:?}").contains("\\0"), "{text:?}"),
            Err(error) => assert!(error.message().starts_with("Dockerfile:"), "{text:?}"),
        }
    }
}
