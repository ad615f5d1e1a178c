//! The options that shape the command's process.

use crate::harness::{Home, Scratch, run, sh};

#[test]
fn arguments_arrive_as_they_were_given() {
    let words = ["", "two words", "$HOME", "*", "--cold", "--", "line\nbreak", "é'\"\\", &"long".repeat(25_000)];
    let output = run(&[], &[&["printf", "%s\\0"], &words[..]].concat()).ok();
    assert_eq!(output.split_terminator('\0').collect::<Vec<_>>(), words);
}

#[test]
fn options_after_the_program_are_the_programs() {
    assert_eq!(Home::shared().cinderbox(&["run", "echo", "--cpus", "99", "-i"]).ok(), "--cpus 99 -i\n");
}

#[test]
fn without_a_command_the_images_shell_runs() {
    assert_eq!(run(&["-i"], &[]).input("echo $0").ok(), "bash\n");
}

#[test]
fn variables_are_set_or_passed_on() {
    let options = ["-e", "A=first", "-e", "A=x=y z", "-e", "EMPTY=", "-e", "PASSED", "-e", "UNSET", "-e", "HOME=/h"];
    let output = sh(&options, r#"echo "$A|${EMPTY-unset}|$PASSED|${UNSET-unset}|$HOME""#).env("PASSED", "own").ok();
    assert_eq!(output, "x=y z||own|unset|/h\n");
}

#[test]
fn variables_come_from_a_file_unless_an_option_sets_them() {
    let scratch = Scratch::new();
    let file = scratch.file("env", "# comment\r\nA=\"quoted\"\r\n\r\nB=file\r\nPASSED\r\n");
    let output = run(&["-e", "B=option", "--env-file", &file], &["printenv", "A", "B", "PASSED"]).env("PASSED", "own");
    assert_eq!(output.finish().exited(0).said("line 2, the quotes").text(), "\"quoted\"\noption\nown\n");
}

#[test]
fn the_program_is_looked_up_in_the_path_that_was_set() {
    run(&["-e", "PATH=/usr/sbin"], &["true"]).finish().exited(127);
}

#[test]
fn the_command_starts_in_its_working_folder() {
    assert_eq!(run(&[], &["pwd"]).ok(), "/\n");
    assert_eq!(run(&["-w", "/usr/bin"], &["./pwd"]).ok(), "/usr/bin\n");
}

#[test]
fn the_command_runs_as_the_user_and_group_that_were_named() {
    for (options, expected) in [
        (&[][..], "0 0 /root\n"),
        (&["-u", "user"], "1000 1000 /home/user\n"),
        (&["-u", "user:nogroup"], "1000 65534 /home/user\n"),
        (&["-u", "4242:4343"], "4242 4343 /\n"),
    ] {
        assert_eq!(sh(options, "echo $(id -u) $(id -G) $HOME").ok(), expected);
    }
}

#[test]
fn an_ordinary_user_writes_only_where_it_may() {
    let script = "touch ~/file /tmp/file /dev/shm/file; echo wrote > /dev/stdout; touch /etc/file";
    assert_eq!(sh(&["-u", "user"], script).finish().exited(1).said("'/etc/file': Permission denied").text(), "wrote\n");
}

#[test]
fn the_command_inherits_only_its_three_streams() {
    // The fourth is the folder that ls reads.
    assert_eq!(run(&[], &["ls", "/proc/self/fd"]).ok(), "0\n1\n2\n3\n");
}

#[test]
fn the_command_starts_with_no_signal_blocked_or_ignored() {
    let output = run(&[], &["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).ok();
    assert_eq!(output, "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
}
