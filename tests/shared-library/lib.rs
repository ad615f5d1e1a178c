//! What an extension module of Python would do.

use cinderbox_sandbox::{Command, Options, Result, Settings, Store};

fn greet(store: &Store) -> Result<()> {
    let sandbox = store.create(&Options::default(), &Settings::default().transient(true))?;
    let output = sandbox.exec(&Command::new(["echo", "from a named sandbox"]))?.output()?;
    print!("{}", String::from_utf8_lossy(&output.stdout));
    sandbox.remove()
}

fn try_all(program: &str) -> Result<()> {
    let output = Store::open()?.run(&Options::default(), &Command::new(["echo", "from a run"]))?.output()?;
    print!("{}", String::from_utf8_lossy(&output.stdout));
    println!("{}", greet(&Store::open()?).unwrap_err().message());

    let store = Store::open()?.with_supervisor(program)?;
    greet(&store)
}

/// `$SUPERVISOR` is the path of `cinderbox`.
#[unsafe(no_mangle)]
pub extern "C" fn demonstrate() {
    if let Err(error) = try_all(&std::env::var("SUPERVISOR").unwrap_or_default()) {
        println!("{error}");
    }
}
