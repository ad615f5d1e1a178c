//! Snapshots keep their agent, so each call needs a way that the oldest one knows.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use cinderbox_protocol::frame::{self, Kind};
use cinderbox_protocol::{Failure, FileAction, Reply, Request};
use cinderbox_sandbox::testing::mock::MockAgent;

fn next_action(agent: &mut UnixStream) -> FileAction {
    let mut payload = Vec::new();
    frame::read(agent, frame::MAX_REQUEST, &mut payload).unwrap();
    let Request::Files { action, .. } = frame::decode(&payload).unwrap() else { panic!("it is not about files") };
    action
}

#[test]
fn a_range_is_cut_from_the_whole_file_if_the_agent_knows_no_ranges() {
    for (offset, len, expected) in [(0, 2, "ab"), (3, 4, "defg"), (4, 100, "efghi"), (9, 1, ""), (u64::MAX, 1, "")] {
        let (ours, mut agent) = UnixStream::pair().unwrap();
        let old_agent = std::thread::spawn(move || {
            assert_eq!(next_action(&mut agent), FileAction::ReadRange { offset, len });
            let unknown = Reply::Failed { kind: Failure::Unsupported, message: "unknown variant".into() };
            frame::write_message(&mut agent, &unknown).unwrap();
            assert_eq!(next_action(&mut agent), FileAction::Read);
            let mut answer = Vec::new();
            frame::encode(&Reply::Done, &mut answer);
            for piece in ["abc", "def", "ghi", ""] {
                answer.extend(frame::header(Kind::Contents, piece.len()).iter().chain(piece.as_bytes()));
            }
            agent.write_all(&answer).unwrap();
        });
        let mut text = String::new();
        MockAgent(ours).files().open_range("f", offset, len).unwrap().read_to_string(&mut text).unwrap();
        assert_eq!(text, expected);
        old_agent.join().unwrap();
    }
}
