//! The agent's questions about the network, in a sandbox that has no grants. Nothing is allowed, whatever it sends.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use cinderbox_protocol::{Question, RecordType, Reply, Request, frame};
use cinderbox_sandbox::Store;
use cinderbox_sandbox::testing::mock::MockAgent;

use super::{MAX_STREAM, add_mostly, frames, steers_a_terminal, text};
use crate::input::Input;

pub fn questions(bytes: &[u8]) {
    let (input, mut stream) = (&mut Input(bytes), Vec::new());
    for _ in 0..input.below(12) {
        let host = match input.one_in(3) {
            true => text(input),
            false => input.pick(&["a.test", "A.Test.", "localhost", "127.0.0.1", "::1", "0x7f.1", "*", ""]).into(),
        };
        let question = match input.below(3) {
            0 => Question::Name(host),
            1 => Question::Records { name: host, record_type: RecordType::Srv },
            _ => Question::Connect { host, port: input.number() },
        };
        add_mostly(&Reply::Asked { id: input.number(), question }, input, &mut stream);
    }
    input.damage(&mut stream);

    let (folder, (ours, mut agent)) = (tempfile::tempdir().unwrap(), UnixStream::pair().unwrap());
    agent.write_all(&stream[..stream.len().min(MAX_STREAM)]).unwrap();
    agent.shutdown(Shutdown::Write).unwrap();
    let log = folder.path().join("log");
    let notices = MockAgent(ours).ask(&Store::at(folder.path().join("store")).unwrap(), &log).unwrap();
    assert!(notices.len() < 16 << 10 && !notices.contains(steers_a_terminal), "{notices:?}");

    let mut verdicts = Vec::new();
    // A host that stops reading resets the socket, after what it has sent.
    let _ = agent.read_to_end(&mut verdicts);
    for (_, verdict) in frames(&verdicts).skip(1) {
        assert!(matches!(frame::decode(verdict), Ok(Request::Refuse { .. })), "the host said {verdict:?}");
    }
    for line in std::fs::read_to_string(log).unwrap().lines() {
        assert!(line.len() <= 80 << 10 && !line.contains(steers_a_terminal), "{line:?}");
        let line: serde_json::Value = serde_json::from_str(line).unwrap();
        assert!(line["event"] == "denial" || line["event"] == "failure", "{line}");
    }
}
