//! What only a person at a terminal sees. Every other test shows that a pipe gets none of it.

use crate::harness::{Home, run};

#[test]
fn building_a_template_shows_progress_and_clears_it() {
    const ERASE_LINE: &str = "\x1b[2K";
    let home = Home::without_templates();
    let outcome = home.run(&[], &["echo", "hi"]).on_terminal().finish();
    assert_eq!(outcome.exited(0).said("building the template").text(), "hi\n");
    assert!(outcome.stderr.ends_with(ERASE_LINE), "{:?}", outcome.stderr);
}

#[test]
fn a_restore_shows_nothing() {
    assert_eq!(Home::with_template().run(&[], &["echo", "hi"]).on_terminal().ok(), "hi\n");
}

#[test]
fn piping_without_the_option_gets_a_hint() {
    assert_eq!(run(&[], &["cat"]).input("text").on_terminal().finish().exited(0).said("add -i").text(), "");
}

#[test]
fn piping_with_the_option_gets_no_hint() {
    assert_eq!(Home::with_template().run(&["-i"], &["cat"]).input("text").on_terminal().ok(), "text");
}
