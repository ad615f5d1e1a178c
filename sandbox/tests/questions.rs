//! An agent that misbehaves as it asks for the network.

use std::io::Write;
use std::os::unix::net::UnixStream;

use cinderbox_protocol::frame::{self, Kind};
use cinderbox_protocol::{MAX_QUESTION, Question, Reply};
use cinderbox_sandbox::Store;
use cinderbox_sandbox::testing::mock::MockAgent;

fn encoded(reply: &Reply) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::encode(reply, &mut bytes);
    bytes
}

#[test]
fn a_lie_ends_the_network_with_its_cause_and_a_bad_name_only_reaches_the_log() {
    let ask = |name: &str| encoded(&Reply::Asked { id: 1, question: Question::Name(name.into()) });
    let lies = [
        (frame::header(Kind::Message, MAX_QUESTION + 1).to_vec(), "over the limit"),
        (frame::header(Kind::Stdout, 0).to_vec(), "out of turn"),
        ([&frame::header(Kind::Message, 1)[..], &[0xff]].concat(), "malformed"),
        (encoded(&Reply::Done), "out of turn"),
    ];
    for (lie, cause) in lies {
        let (folder, (ours, mut agent)) = (tempfile::tempdir().unwrap(), UnixStream::pair().unwrap());
        agent.write_all(&[ask("x\x1b[2J; rm"), ask("before.test"), lie, ask("after.test")].concat()).unwrap();
        let log = folder.path().join("log");
        let notices = MockAgent(ours).ask(&Store::at(folder.path().join("store")).unwrap(), &log).unwrap();
        let [denial, failure] = notices.lines().collect::<Vec<_>>()[..] else { panic!("{notices}") };
        assert!(denial.ends_with("--allow before.test") && failure.contains(cause), "{notices}");
        assert!(std::fs::read_to_string(log).unwrap().contains(r#""host":"x\u001b[2J; rm""#));
    }
}
