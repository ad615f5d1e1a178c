//! Passwords, credential helpers and tokens, against a real registry.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::harness::{World, ok};
use crate::oci::{Registry, Server, response, tool};
use crate::snapshots;

/// `ann:secret`
pub const BASIC: &str = "YW5uOnNlY3JldA==";

pub fn with_password(world: &World) -> Registry {
    drop(world.registry());
    let file = world.file("htpasswd", tool("htpasswd", &["-Bbn", "ann", "secret"]));
    world.registry_with(&[("AUTH_HTPASSWD_REALM", "test"), ("AUTH_HTPASSWD_PATH", &file)])
}

/// Pulls `name` anew, with `config` as Docker's.
#[track_caller]
fn pulls_with(world: &World, name: &str, config: Value) {
    world.file("config.json", config.to_string());
    world.assert_has(&ok(&mut world.pull(name)));
    ok(&mut world.cinderbox(&["image", "rm", name]));
}

fn add_helper(world: &World, name: &str, script: &str) {
    // A file that this process had open for writing could be busy in another test's fork.
    let draft = world.file("draft", format!("#!/bin/sh\n{script}\n"));
    tool("install", &[&draft, &world.path(&format!("docker-credential-{name}"))]);
}

#[test]
fn a_password_comes_from_dockers_file_or_its_helpers_and_a_wrong_one_is_refused() {
    let world = World::new();
    let registry = with_password(&world);
    let (host, name) = (&*registry.host, &format!("{}/app:1", registry.host));
    world.refuses(&mut world.pull(name), "wants a login", "docker login");
    pulls_with(&world, name, json!({"auths": {host: {"auth": BASIC}}}));

    let answer = r#"echo '{"Username":"ann","Secret":"secret"}'"#;
    add_helper(&world, "good", &format!(r#"[ "$1 $(cat)" = "get {host}" ] && {answer}"#));
    add_helper(&world, "empty", "echo credentials not found in native keychain; exit 1");
    pulls_with(&world, name, json!({"credsStore": "good", "auths": {host: {}}}));
    pulls_with(&world, name, json!({"credsStore": "absent", "credHelpers": {host: "good"}}));
    pulls_with(&world, name, json!({"credsStore": "empty", "auths": {format!("https://{host}/v1/"): {"auth": BASIC}}}));

    world.file("config.json", json!({"credsStore": "absent"}).to_string());
    world.refuses(&mut world.pull(name), "docker-credential-absent failed", "docker login");
    world.file("config.json", json!({"auths": {host: {"username": "ann", "password": "hunter2"}}}).to_string());
    assert!(!world.refuses(&mut world.pull(name), "refused the password of ann", "docker login").contains("hunter2"));
}

#[test]
fn a_host_that_the_registry_redirects_to_never_sees_the_password() {
    let world = World::new();
    let registry = with_password(&world);
    let open = world.registry_with(&[]);
    let requests = AtomicUsize::new(0);
    // Its first address has expired, and it redirects to itself.
    let storage = open.relay(move |request, answer| match request.target() {
        _ if requests.fetch_add(1, Ordering::Relaxed) == 0 => response("403 Forbidden", "", b""),
        path if !path.ends_with("?near") => response("302 Found", &format!("Location: {path}?near\r\n"), b""),
        _ => answer,
    });
    let elsewhere = storage.host.clone();
    let front = registry.relay(move |request, answer| match request.target() {
        path if path.contains("/blobs/") => {
            response("307 Moved", &format!("Location: http://{elsewhere}{path}\r\n"), b"")
        }
        _ => answer,
    });
    pulls_with(&world, &format!("{}/app:1", front.host), json!({"auths": {&front.host: {"auth": BASIC}}}));
    assert_eq!((storage.count("/blobs/"), storage.count(BASIC)), (7, 0));

    let demanding = Server::start(|_| response("401 Unauthorized", "WWW-Authenticate: Basic realm=x\r\n", b""));
    let location = format!("Location: http://{}/x?signature\r\n", demanding.host);
    let front = Server::start(move |_| response("307 Moved", &location, b""));
    world.file("config.json", json!({"auths": {&front.host: {"auth": BASIC}}}).to_string());
    let cause = format!("points to {}, which answered 401", demanding.host);
    assert!(!world.refuses(&mut world.pull(&format!("{}/app", front.host)), &cause, "allow").contains("signature"));
    assert_eq!(demanding.count(BASIC), 0);
}

#[test]
fn tokens_are_fetched_with_a_password_an_identity_token_or_nothing_and_renewed() {
    let world = World::new();
    let open = world.registry();
    world.layout.copy("1", &format!("docker://{}/public:1", open.host), &[]);
    let (certificate, key) = world.certificate();
    let [private, public] = ["app", "public"].map(|repository| signed_token(&world, &certificate, &key, repository));
    let issuer = Server::start(move |request| {
        let fields = format!("{}{}", request.target(), String::from_utf8_lossy(&request.body));
        let refreshes = fields.contains("grant_type=refresh_token") && fields.contains("refresh_token=i%26d");
        let grant = match request.header("authorization") {
            _ if !fields.contains("%3Apull&service=test") => return response("400 Bad Request", "", b""),
            Some(given) if given.ends_with(BASIC) => json!({"token": private}),
            Some(_) => return response("401 Unauthorized", "", b""),
            None if refreshes => json!({"access_token": private}),
            None => json!({"token": public}),
        };
        response("200 OK", "", grant.to_string().as_bytes())
    });
    let realm = format!("http://{}/token", issuer.host);
    let registry = world.registry_with(&[
        ("AUTH_TOKEN_REALM", &realm),
        ("AUTH_TOKEN_SERVICE", "test"),
        ("AUTH_TOKEN_ISSUER", "test"),
        ("AUTH_TOKEN_ROOTCERTBUNDLE", &certificate),
    ]);
    let (host, name) = (&*registry.host, &format!("{}/app:1", registry.host));
    world.refuses(&mut world.pull(name), "wants a login for app", "docker login");
    // A broken helper is no obstacle to a public image.
    pulls_with(&world, &format!("{host}/public:1"), json!({"credsStore": "absent"}));
    pulls_with(&world, name, json!({"auths": {host: {"auth": BASIC}}}));
    pulls_with(&world, name, json!({"auths": {host: {"identitytoken": "i&d"}}}));
    add_helper(&world, "token", r#"echo '{"Username":"<token>","Secret":"i&d"}'"#);
    pulls_with(&world, name, json!({"credsStore": "token"}));
    world.file("config.json", json!({"auths": {host: {"username": "ann", "password": "wrong"}}}).to_string());
    world.refuses(&mut world.pull(name), "refused the password of ann", "docker login");

    let (blobs, issued) = (AtomicUsize::new(0), issuer.count(""));
    let expiring = registry.relay(move |request, answer| {
        if request.target().contains("/blobs/") && blobs.fetch_add(1, Ordering::Relaxed) == 1 {
            return response(
                "401 Unauthorized",
                &format!("WWW-Authenticate: Bearer realm=\"{realm}\",service=test\r\n"),
                b"",
            );
        }
        answer
    });
    pulls_with(&world, &format!("{}/app:1", expiring.host), json!({"auths": {&expiring.host: {"auth": BASIC}}}));
    assert_eq!(issuer.count(""), issued + 2);
}

#[test]
fn a_chosen_file_comes_first_and_then_dockers_and_then_podmans() {
    let world = World::new();
    let registry = with_password(&world);
    let (host, name) = (&*registry.host, &format!("{}/app:1", registry.host));
    let pull = |chooses_file: bool| {
        let mut pull = world.pull(name);
        pull.envs(chooses_file.then(|| ("REGISTRY_AUTH_FILE", world.path("chosen.json"))));
        pull
    };
    for file in ["home/.config/containers/auth.json", "run/containers/auth.json", "config.json", "chosen.json"] {
        let chooses_file = file == "chosen.json";
        // Files that say nothing of this registry, or are broken, hide no later one.
        for text in [r#"{"auths": {"other.invalid": {"auth": "YTpi"}}}"#, "{"] {
            world.file(file, text);
            assert_eq!(pull(chooses_file).output().unwrap().status.success(), !file.starts_with("home"));
        }
        let path = world.file(file, json!({"auths": {host: {"username": "bob", "password": "x"}}}).to_string());
        world.refuses(&mut pull(chooses_file), "refused the password of bob", &path);
        world.file(file, json!({"auths": {host: {"auth": BASIC}}}).to_string());
        world.assert_has(&ok(&mut pull(chooses_file)));
    }
}

#[test]
fn the_login_with_the_longest_path_is_sent_and_never_another_organisations() {
    let world = snapshots::world();
    let server = Server::start(|_| response("401 Unauthorized", "WWW-Authenticate: Basic realm=x\r\n", b""));
    let name = |path: &str| format!("{}{path}", server.host);
    let login = |user: &str| json!({"username": user, "password": "x"});
    let mut auths = json!({name("/acme"): login("ann"), name("/acme/lab"): login("lea"), name("/beta"): login("bob")});
    world.file("config.json", json!({"auths": auths}).to_string());
    for path in ["/acme2/app", "/ac/app", "/app", "/other/acme/app"] {
        world.refuses(&mut world.pull(&name(path)), "wants a login", "docker login");
        world.refuses(&mut snapshots::push(&world, "one", &name(path)), "wants a login", "docker login");
    }
    assert_eq!(server.count("Basic"), 0);

    auths[name("")] = login("all");
    world.file("config.json", json!({"auths": auths}).to_string());
    for (path, user) in [("/acme/labs", "ann"), ("/acme/lab/app", "lea"), ("/beta/app", "bob"), ("/acme2/app", "all")] {
        let cause = format!("refused the password of {user} ");
        world.refuses(&mut world.pull(&name(path)), &cause, "docker login");
        world.refuses(&mut snapshots::pull(&world, &name(path), "a"), &cause, "docker login");
    }
    assert_eq!(server.count("Basic"), 8, "a refused password is not sent again");
}

/// A token server whose tokens are `SERIAL:QUERY`, and its challenge without a scope.
fn echoing_issuer() -> (Server, String) {
    let serial = AtomicUsize::new(0);
    let issuer = Server::start(move |request| {
        let token = format!("{}:{}", serial.fetch_add(1, Ordering::Relaxed), request.target());
        response("200 OK", "", json!({"token": token}).to_string().as_bytes())
    });
    let challenge = format!("WWW-Authenticate: Bearer realm=\"http://{}/\"", issuer.host);
    (issuer, challenge)
}

#[test]
fn a_401_gets_a_new_token_with_the_challenges_scope() {
    let world = snapshots::world();
    let registry = world.registry();
    let (issuer, challenge) = echoing_issuer();
    // Its scopes are not those that the name suggests, and each kind of request has its own.
    let strict = registry.relay(move |request, answer| {
        let kind = match request.head.split(' ').next().unwrap() {
            "POST" | "PUT" => "write",
            _ if request.target().contains("/blobs/") => "blobs",
            _ => "tags",
        };
        let wanted = format!(":/?scope=repository%3Ainner%3A{kind}&scope=registry%3Ax");
        match request.header("authorization") {
            Some(token) if token.ends_with(&wanted) => answer,
            _ => response("401 No", &format!("{challenge},scope=\"repository:inner:{kind} registry:x\"\r\n"), b""),
        }
    });
    world.assert_has(&ok(&mut world.pull(&format!("{}/app:1", strict.host))));
    assert_eq!(issuer.count(""), 2);
    ok(&mut snapshots::push(&world, "one", &format!("{}/warm", strict.host)));
    ok(&mut snapshots::pull(&world, &format!("{}/warm", strict.host), "a"));
}

#[test]
fn a_refused_token_is_dropped_even_without_a_challenge_but_not_for_ever() {
    let world = World::new();
    let registry = world.registry();
    let (issuer, challenge) = echoing_issuer();
    let first_good = Arc::new(AtomicUsize::new(1));
    let shared = first_good.clone();
    let terse = registry.relay(move |request, answer| {
        let serial = request.header("authorization").map(|it| it["Bearer ".len()..].split(':').next().unwrap());
        match serial.map(|serial| serial.parse::<usize>().unwrap()) {
            Some(serial) if serial >= shared.load(Ordering::Relaxed) => answer,
            Some(_) => response("401 Expired", "", b""),
            None => response("401 Unauthorized", &format!("{challenge}\r\n"), b""),
        }
    });
    world.assert_has(&ok(&mut world.pull(&format!("{}/app:1", terse.host))));
    assert_eq!(issuer.count("scope=repository%3Aapp%3Apull "), 2);
    first_good.store(usize::MAX, Ordering::Relaxed);
    world.refuses(&mut world.pull(&format!("{}/app:2", terse.host)), "wants a login", "docker login");
    assert_eq!(issuer.count(""), 4);
}

/// A JSON Web Token that lets its bearer pull from `repository`.
fn signed_token(world: &World, certificate: &str, key: &str, repository: &str) -> String {
    let encode = |bytes: &[u8]| {
        let text = tool("basenc", &["--base64url", "-w0", &world.file("plain", bytes)]);
        String::from_utf8(text).unwrap().replace('=', "")
    };
    let chain: String =
        fs::read_to_string(certificate).unwrap().lines().filter(|line| !line.starts_with('-')).collect();
    let header = json!({"typ": "JWT", "alg": "RS256", "x5c": [chain]});
    let access = json!([{"type": "repository", "name": repository, "actions": ["pull"]}]);
    let claims = json!({"iss": "test", "aud": "test", "exp": 1u64 << 33, "access": access});
    let text = [header, claims].map(|part| encode(part.to_string().as_bytes())).join(".");
    format!("{text}.{}", encode(&tool("openssl", &["dgst", "-sha256", "-sign", key, &world.file("claims", &text)])))
}
