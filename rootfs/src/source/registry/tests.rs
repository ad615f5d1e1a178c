//! Giving up, with a short budget. `cli/tests/images` has the rest, against a real registry.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use super::*;
use crate::source::artifact::Repository;
use crate::source::{Blob, Remote};

const SHORT: Settings = Settings {
    plain_http: true,
    push: false,
    timeout: Duration::from_secs(30),
    retry_budget: Duration::from_millis(300),
};

fn name_at(listener: &TcpListener) -> Reference {
    Reference::parse(&format!("{}/app", listener.local_addr().unwrap())).unwrap()
}

/// A server that gives every request `answer`, and the number of requests so far.
fn serve(answer: &'static str) -> (Reference, Arc<AtomicUsize>) {
    let (listener, requests) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let served = (name_at(&listener), requests.clone());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(std::result::Result::ok).find(String::is_empty);
            requests.fetch_add(1, Ordering::Relaxed);
            let _ = stream.write_all(answer.as_bytes());
        }
    });
    served
}

#[test]
fn a_server_that_never_answers_is_given_up() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let settings = Settings { timeout: Duration::from_millis(50), ..SHORT };
    let message = Remote::resolve(&name_at(&silent), settings).err().unwrap().message;
    assert!(message.contains("stalled for 50ms"), "{message}");
}

#[test]
fn a_download_that_keeps_failing_is_given_up_and_a_lasting_refusal_is_not_repeated() {
    for (answer, cause, is_repeated) in [
        ("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nwh", "was cut", true),
        ("HTTP/1.1 429 Busy\r\n\r\n", "answered 429", true),
        ("HTTP/1.1 500 Broken\r\n\r\n", "answered 500", true),
        ("HTTP/1.1 501 Unknown\r\n\r\n", "answered 501", false),
        ("HTTP/1.1 404 Absent\r\n\r\n", "has no blob", false),
    ] {
        let ((name, requests), file) = (serve(answer), tempfile::tempfile().unwrap());
        let repository = Repository::connect(&name, SHORT).unwrap();
        let message = repository.download("it", &Blob::of(b"whole"), &file, drop).unwrap_err().message;
        assert!(message.contains(cause), "{message}");
        assert_eq!(requests.load(Ordering::Relaxed) > 1, is_repeated, "{answer}");
    }
}

#[test]
fn a_refused_connection_is_waited_out_only_if_the_host_has_answered_before() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    // The port stays ours, and refuses connections, because nothing listens on the socket that holds it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let name = Reference::parse(&format!("{}/app", socket.local_addr().unwrap())).unwrap();
    crate::source::pull::runtime().unwrap().block_on(async {
        let registry = Registry::connect(&mirrors::Route::direct(&name, true).origin, SHORT).await.unwrap();
        let retry = async || registry.send("it", |client| client.get(registry.url("it"))).await.err().unwrap().retry;
        assert_eq!(retry().await, backoff::Retry::Briefly);
        let listener = socket.listen(1).unwrap();
        let answer_once = async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
            stream.write_all(b"HTTP/1.1 404 Absent\r\n\r\n").await.unwrap();
        };
        assert_eq!(tokio::join!(retry(), answer_once).0, backoff::Retry::Never);
        assert_eq!(retry().await, backoff::Retry::After(Duration::ZERO));
    });
}
