//! A host behind a proxy. Only the proxy knows the names under `.invalid`.

use std::io::BufReader;

use super::https::{header, read_head, reply, say, serve, serve_tls};
use super::*;
use crate::network::egress::proxy;

/// It wants the login `me:p@ss`, joins every tunnel to `port`, and answers other requests with their first line.
fn proxy(port: u16) -> u16 {
    serve(move |stream| {
        let mut client = BufReader::new(&stream);
        while let Some(head) = read_head(&mut client) {
            if header(&head, "proxy-authorization") != Some("Basic bWU6cEBzcw==") {
                say(&mut client, reply("407 Who", ""));
            } else if head.starts_with(&format!("CONNECT a.invalid:{port} HTTP/1.1\r\n")) {
                let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
                say(&mut client, "HTTP/1.0 200 Joined\r\n\r\n");
                return std::thread::scope(|scope| {
                    scope.spawn(|| (io::copy(&mut &server, &mut &stream), stream.shutdown(Shutdown::Write)));
                    let _ = (io::copy(&mut client, &mut &server), server.shutdown(Shutdown::Write));
                });
            } else if head.contains("/broken ") {
                say(&mut client, reply("503 Broken", &head));
            } else {
                say(&mut client, reply("200 OK", head.split_inclusive('\n').next().unwrap()));
            }
        }
    })
}

#[test]
fn tls_is_tunnelled_with_the_proxys_login_and_secrets_work_inside() {
    let mut setup = Setup::new();
    let port = serve_tls("a.invalid", &setup.path("root.pem"), |tls| {
        read_head(tls).inspect(|head| say(tls, reply("200 OK", &header(head, "key").unwrap().to_uppercase())));
    });
    let (url, proxy) = (format!("https://a.invalid:{port}/"), proxy(port));
    setup.proxy_settings.https_proxy = Some(format!("http://me:p%40ss@proxy.test:{proxy}"));
    let door = setup.door("a.invalid:*", "a.invalid", port);
    assert_eq!(stdout(door.curl(setup.path("root.pem")).args(["-H", "Key: plain", &url])), "PLAIN");

    setup.secrets.push(Secret::new("KEY", &url, "hunter2").unwrap());
    let (door, key) = (setup.door("", "a.invalid", port), format!("Key: {}", setup.secrets[0].placeholder()));
    assert_eq!(stdout(door.curl(setup.path("authority/certificate.pem")).args(["-H", &key, &url])), "HUNTER2");

    setup.proxy_settings.https_proxy = Some(format!("me:wrong@127.0.0.1:{proxy}"));
    let door = setup.door("", "a.invalid", port);
    door.exchange("");
    assert!(door.denial().ends_with("status 407; give its login as http://USER:PASSWORD@HOST:PORT"));
}

#[test]
fn plain_http_goes_request_by_request_and_only_for_the_allowed_host() {
    let mut setup = Setup::new();
    setup.proxy_settings.http_proxy = Some(format!("http://me:p%40ss@127.0.0.1:{}/", proxy(0)));
    let door = setup.door("a.invalid", "a.invalid", 80);
    let answer = stdout(door.curl(setup.path("root.pem")).args(["http://a.invalid/1?x", "http://a.invalid/2"]));
    assert_eq!(answer, "GET http://a.invalid/1?x HTTP/1.1\r\nGET http://a.invalid/2 HTTP/1.1\r\n");
    assert_eq!(door.outcome().denial, None);
    let answer = door.exchange("GET / HTTP/1.1\r\nHost: a.invalid\r\n\r\nGET http://b.invalid/ HTTP/1.1\r\n\r\n");
    assert!(answer.contains("403 Forbidden") && !answer.contains("b.invalid"), "{answer}");
    let page = stdout(door.curl(setup.path("root.pem")).arg("http://a.invalid/broken"));
    assert!(page.contains(": Basic **********==\r\n"), "{page}");
}

#[test]
fn the_proxy_hears_of_no_denied_name_and_of_none_that_leads_inside() {
    let (mut setup, proxy) = (Setup::new(), Untouched::new());
    setup.proxy_settings.https_proxy = Some(format!("127.0.0.1:{}", proxy.1));
    for host in ["b.invalid", "a.test"] {
        let door = setup.door("a.test", host, 443);
        door.exchange("");
        assert!(door.denial().starts_with("denied"));
    }
    for host in ["host.cinderbox.internal", "127.0.0.1"] {
        assert_eq!(setup.door("localhost:*", host, echo_server()).exchange("direct"), "direct");
    }
    proxy.check();
}

#[test]
fn no_proxy_excepts_hosts_and_an_unusable_proxy_is_not_bypassed() {
    let choose = |proxy: &str, exceptions: &str, host: &str| {
        let (https_proxy, no_proxy) = (Some(proxy.into()), Some(exceptions.into()));
        let proxy_settings = ProxySettings { https_proxy, no_proxy, ..Default::default() };
        proxy::choose(&proxy_settings, &Target::new(host).unwrap(), 443).map(|proxy| proxy.map(|proxy| proxy.port))
    };
    for (exceptions, host) in
        [("x, .b.test", "a.b.test"), ("b.test:443", "b.test"), ("10.0.0.0/8", "10.1.1.1"), ("*", "::2")]
    {
        assert_eq!(choose("socks5://p:1", exceptions, host), Ok(None), "{exceptions}");
    }
    assert_eq!(choose("https://p", "b.test", "ab.test"), Ok(Some(443)));
    for proxy in ["socks5://me:hunter2@p:1", "http://me:hunter2 @p"] {
        assert!(!choose(proxy, "", "a.test").unwrap_err().contains("hunter2"));
    }
}

#[test]
fn a_proxy_that_is_spoken_to_in_tls_carries_every_byte() {
    let mut setup = Setup::new();
    let port = serve_tls("proxy.test", &setup.path("root.pem"), |tls| {
        let mut bytes = vec![0; 3 << 20];
        read_head(tls).inspect(|_| say(tls, "HTTP/1.0 200 Joined\r\n\r\n"));
        tls.read_exact(&mut bytes).map(|()| say(tls, bytes)).unwrap();
        io::copy(tls, &mut io::sink()).unwrap();
    });
    setup.proxy_settings.https_proxy = Some(format!("https://proxy.test:{port}"));
    let (door, text) = (setup.door("a.invalid", "a.invalid", 443), "x\n".repeat(3 << 19));
    assert!(door.exchange(&text) == text && !door.outcome().broken);
}
