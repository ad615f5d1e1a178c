//! Feeds a command and streams its output, reads a part of a file, and takes an error apart.

use std::io::{self, Read, Write};

use cinderbox_sandbox::{Command, ErrorKind, Options, Settings, Store};

pub fn main() -> Result<(), Box<dyn std::error::Error>> {
    let store = Store::open()?;
    let sandbox = store.create(&Options::default(), &Settings::default().transient(true))?;

    let mut process = sandbox.exec(&Command::new(["tee", "/notes"]).stdin(true))?;
    let mut input = process.take_input().ok_or("the command did not start")?;
    let writer = std::thread::spawn(move || input.write_all(b"hello, guest\n"));
    let report = process.wait(&mut io::stdout(), &mut io::stderr());
    writer.join().expect("it does not panic")?;
    assert_eq!(report.exit_code, Some(0));

    let mut word = String::new();
    sandbox.files(None).open_range("/notes", 7, 5)?.read_to_string(&mut word)?;
    assert_eq!(word, "guest");

    let error = store.sandbox("no-such-sandbox").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert_eq!(error.message(), "there is no sandbox no-such-sandbox");
    assert_eq!(error.remedy().as_deref(), Some("`cinderbox ls` lists them"));
    Ok(())
}
