//! The guides under docs/guides, as they stand.
//!
//! Every `sh` block is run, in order, and must succeed. A `text` block after it is the output that it must give, in
//! which `...` stands for any text.

use std::fs;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write, pipe};
use std::net::TcpStream;
use std::sync::{Arc, mpsc};

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::harness::https::{certify, header, read_head, reply, say};
use crate::harness::network::{Server, isolated};
use crate::harness::{Call, Job, Scratch, Served};

const CODING_AGENT: &str = include_str!("../../docs/guides/coding-agent.md");
const MANY_TASKS: &str = include_str!("../../docs/guides/many-tasks.md");

const TOKEN: &str = "the-real-token";
const PROXY_PORT: u16 = 3128;

/// A fenced block of Markdown.
struct Block<'a> {
    language: &'a str,
    text: &'a str,
}

fn blocks(markdown: &str) -> Vec<Block<'_>> {
    let fenced = markdown.split("```").skip(1).step_by(2);
    fenced.map(|block| block.split_once('\n').unwrap()).map(|(language, text)| Block { language, text }).collect()
}

/// Whether `output` is what a guide shows, where `...` stands for any text.
fn is_as_shown(output: &str, shown: &str) -> bool {
    let Some((start, shown_later)) = shown.split_once("...") else { return output == shown };
    let Some(rest) = output.strip_prefix(start) else { return false };
    (0..=rest.len()).filter_map(|skipped| rest.get(skipped..)).any(|later| is_as_shown(later, shown_later))
}

/// Someone who follows a guide, with a store and a home folder of their own. They work in `~/project`.
struct Reader {
    store: Served,
    home: Scratch,
    variables: Vec<(&'static str, String)>,
}

impl Reader {
    fn new() -> Self {
        let home = Scratch::new();
        fs::create_dir(home.path("project")).unwrap();
        let variables = vec![("HOME", home.root().display().to_string())];
        Self { store: Served::new(), home, variables }
    }

    fn cinderbox(&self, arguments: &[&str]) -> Call {
        self.variables.iter().fold(self.store.0.cinderbox(arguments), |call, (name, value)| call.env(name, value))
    }

    /// Runs `script` on the host. Returns its standard output and error together, as a terminal would show them.
    fn shell(&self, script: &str) -> String {
        let script = format!("set -eo pipefail; exec 2>&1; cd ~/project\n{script}");
        self.cinderbox(&[]).under(&["bash", "-c", &script]).ok()
    }

    /// Runs the commands in `markdown`, checks the output that it shows, and returns all the output.
    fn follow(&self, markdown: &str) -> String {
        let mut transcript = String::new();
        let mut blocks = blocks(markdown).into_iter().peekable();
        while let Some(block) = blocks.next() {
            assert_eq!(block.language, "sh", "nothing tests this block:\n{}", block.text);
            let output = self.shell(block.text);
            if let Some(shown) = blocks.next_if(|next| next.language == "text") {
                assert!(is_as_shown(&output, shown.text), "{}gave\n{output}instead of\n{}", block.text, shown.text);
            }
            transcript += &output;
        }
        transcript
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.home.root().join("project").join(path)).unwrap()
    }

    #[track_caller]
    fn assert_left_nothing(&self) {
        for folder in ["sandboxes", "snapshots"] {
            assert_eq!(self.store.stored(folder), [""; 0], "the guide leaves {folder} behind");
        }
    }
}

/// A mock HTTP proxy that answers for the guide's hosts itself, so that the guide's commands need no change.
/// It sends each request's target and `Authorization` to `requests`.
fn mock_proxy(stream: TcpStream, tls: &Arc<ServerConfig>, requests: &mpsc::Sender<String>) -> io::Result<()> {
    let mut plain = BufReader::new(stream);
    let head = read_head(&mut plain).unwrap();
    let target = head.split(' ').nth(1).unwrap();
    let record = |head: &str| requests.send(format!("{target} {:?}", header(head, "authorization"))).unwrap();
    if !head.starts_with("CONNECT ") {
        record(&head);
        say(&mut plain, reply("200 OK", ""));
        return Ok(());
    }
    say(&mut plain, "HTTP/1.1 200 OK\r\n\r\n");
    let connection = ServerConnection::new(Arc::clone(tls)).map_err(io::Error::other)?;
    let mut tunnel = BufReader::new(StreamOwned::new(connection, plain.into_inner()));
    while let Some(head) = read_head(&mut tunnel) {
        record(&head);
        say(&mut tunnel, reply("200 OK", "{\n  \"login\": \"me\"\n}\n"));
    }
    Ok(())
}

/// An agent that has started the MCP server of a configuration.
struct McpClient {
    server: Job,
    requests: PipeWriter,
    replies: BufReader<PipeReader>,
}

impl McpClient {
    fn start(reader: &Reader, configuration: &str) -> Self {
        let configuration = configuration.replace("/home/me", reader.home.root().to_str().unwrap());
        let configuration: Value = serde_json::from_str(&configuration).unwrap();
        let entry = &configuration["mcpServers"]["sandbox"];
        assert_eq!(entry["command"], "cinderbox");
        let arguments: Vec<_> = entry["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect();

        let (stdin, requests) = pipe().unwrap();
        let (replies, stdout) = pipe().unwrap();
        let server = reader.cinderbox(&arguments).stdin(stdin).stdout(stdout).spawn();
        let mut client = Self { server, requests, replies: BufReader::new(replies) };
        let about = json!({ "name": "test", "version": "1" });
        client.ask("initialize", json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": about }));
        client.send(&json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }));
        client
    }

    fn send(&mut self, message: &Value) {
        writeln!(self.requests, "{message}").unwrap();
    }

    fn ask(&mut self, method: &str, params: Value) -> Value {
        self.send(&json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }));
        let mut line = String::new();
        self.replies.read_line(&mut line).unwrap();
        serde_json::from_str::<Value>(&line).expect(&line)["result"].take()
    }

    fn disconnect(mut self) {
        drop(self.requests);
        assert!(self.server.wait().success());
    }
}

#[test]
fn a_coding_agent_changes_a_repository_without_seeing_the_token() {
    isolated(|resolver| {
        let (ca, tls) = certify("api.github.com");
        let (sender, requests) = mpsc::channel();
        let _proxy = Server::start(PROXY_PORT, move |stream| mock_proxy(stream, &tls, &sender));
        let mut reader = Reader::new();
        reader.variables.extend([
            ("GITHUB_TOKEN", TOKEN.into()),
            ("ALL_PROXY", format!("http://127.0.0.1:{PROXY_PORT}")),
            ("SSL_CERT_FILE", reader.home.file("ca.pem", ca)),
        ]);
        reader.shell(
            "echo .env >.gitignore; echo PASSWORD=1 >.env
            git init -qb main; git add .; git -c user.name=me -c user.email=me@example.org commit -qm 'First commit'",
        );
        let (by_hand, rest) = CODING_AGENT.split_once("```json\n").unwrap();
        let (configuration, over_mcp) = rest.split_once("```").unwrap();

        let transcript = reader.follow(by_hand);
        assert!(transcript.contains("/workspace\n.git\n.gitignore\n"), "{transcript}");
        assert!(transcript.contains(" First commit\n"), "{transcript}");
        assert!(!transcript.contains(".env") && !transcript.contains(TOKEN), "{transcript}");
        let expected = ["http://deb.debian.org/debian/ None", &format!("api.github.com:443 Some(\"Bearer {TOKEN}\")")];
        assert_eq!(requests.try_iter().collect::<Vec<_>>(), expected);
        assert_eq!(resolver.names(), ["api.github.com", "deb.debian.org"]);
        assert_eq!(reader.read("NOTES.md"), "Run the tests before each commit.\n");

        let mut agent = McpClient::start(&reader, configuration);
        let command = json!({ "command": "echo \"Rotate $GITHUB_TOKEN\" >TODO.md" });
        let result = agent.ask("tools/call", json!({ "name": "run", "arguments": command }));
        assert_eq!(result["content"][0]["text"], "exit status 0", "{result}");
        reader.follow(over_mcp);
        agent.disconnect();
        assert!(reader.read("TODO.md").starts_with("Rotate cinderbox_secret_"));
        reader.assert_left_nothing();
    });
}

#[test]
fn many_tasks_run_apart_from_one_snapshot() {
    let reader = Reader::new();
    reader.follow(MANY_TASKS);
    for (task, exit_code) in [("clean", 0), ("count", 0), ("fail", 3)] {
        let report: Value = serde_json::from_str(&reader.read(&format!("results/{task}.json"))).unwrap();
        assert!(report["exit_code"] == exit_code && report["start"] == "restored", "{task}: {report}");
    }
    assert_eq!(reader.read("results/top"), "1000\n999\n");
    reader.assert_left_nothing();
}

#[test]
fn shown_output_must_match_apart_from_its_gaps() {
    assert!(is_as_shown("a\nb\nc\n", "a\n...\nc\n") && is_as_shown("abab\n", "...ab\n"));
    assert!(!is_as_shown("a\nb\n", "a\n") && !is_as_shown("b\na\n", "a...") && !is_as_shown("a\nb\n", "...a\n"));
}
