//! A secret's host that speaks HTTP/2.

use std::convert::Infallible;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::rt::Executor;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::sync::Notify;

use super::*;

#[derive(Clone)]
struct Spawner;

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for Spawner {
    fn execute(&self, task: F) {
        tokio::spawn(task);
    }
}

/// The server repeats the header `key`: as it is, and in capitals, which no mask knows.
fn api() -> (Setup, Door, String) {
    let (mut setup, (authority, config)) = (Setup::new(), https::certify("a.test"));
    std::fs::write(setup.path("root.pem"), authority).unwrap();
    let mut config = Arc::unwrap_or_clone(config);
    config.alpn_protocols = vec![b"h2".into()];
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let answer = |request: Request<Incoming>| async move {
        let key = request.headers()["key"].to_str().unwrap();
        let body = Full::<Bytes>::from(format!("{key} {}\n", key.to_uppercase()));
        let encoding = if request.uri().path() == "/zipped" { "gzip" } else { "identity" };
        Ok::<_, Infallible>(
            Response::builder().header("echo", key).header("grpc-encoding", encoding).body(body).unwrap(),
        )
    };
    let port = https::serve(move |stream| {
        stream.set_nonblocking(true).unwrap();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let tls = acceptor.accept(tokio::net::TcpStream::from_std(stream).unwrap()).await.unwrap();
            // Like nginx at its limit of requests, it says GOAWAY before its last reply.
            let (leaving, left) = (Notify::new(), Arc::new(Notify::new()));
            let service = service_fn(|request: Request<Incoming>| {
                let left =
                    (request.uri().path() == "/last").then(|| Arc::clone(&left)).inspect(|_| leaving.notify_one());
                async move {
                    if let Some(left) = left {
                        left.notified().await;
                    }
                    answer(request).await
                }
            });
            let mut connection =
                std::pin::pin!(http2::Builder::new(Spawner).serve_connection(TokioIo::new(tls), service));
            tokio::select! {
                _ = &mut connection => return,
                () = leaving.notified() => connection.as_mut().graceful_shutdown(),
            }
            left.notify_one();
            let _ = connection.await;
        });
    });
    setup.secrets.push(Secret::new("KEY", &format!("a.test:{port}"), "hunter2").unwrap());
    let door = setup.door("127.0.0.1:*", "a.test", port);
    (setup, door, format!("https://a.test:{port}/"))
}

fn curl(setup: &Setup, door: &Door) -> Command {
    let mut curl = door.curl(setup.path("authority/certificate.pem"));
    curl.args(["-i", "-H", &format!("Key: {}", setup.secrets[0].placeholder())]);
    curl
}

#[test]
fn each_stream_gets_the_value_and_each_reply_is_masked() {
    let (setup, door, url) = api();
    let answers = stdout(curl(&setup, &door).args(["--parallel", "--no-progress-meter", &format!("{url}[1-20]")]));
    for expected in ["HTTP/2 200", "echo: *******\r\n", "******* HUNTER2\n"] {
        assert_eq!(answers.matches(expected).count(), 20, "{answers}");
    }
    assert_eq!(door.outcome().denial, None);
    assert!(door.endings.try_recv().is_err());
}

#[test]
fn a_stream_for_another_host_and_a_compressed_message_are_refused() {
    let (setup, door, url) = api();
    assert!(stdout(curl(&setup, &door).args(["-H", "Host: b.test", &url])).starts_with("HTTP/2 403"));
    assert!(door.denial().contains("names another host"));
    assert!(stdout(curl(&setup, &door).arg(url + "zipped")).starts_with("HTTP/2 502"));
    assert!(door.denial().contains("compressed"));
}

#[test]
fn no_request_is_lost_when_the_server_says_goaway() {
    let (setup, door, url) = api();
    let answers = stdout(curl(&setup, &door).arg(url + "last?[1-20]"));
    assert_eq!(answers.matches("******* HUNTER2\n").count(), 20, "{answers}");
}
