//! A registry's own CA and client certificate, in `certs.d`.

use std::fs;

use crate::harness::{World, ok};
use crate::oci::tool;
use crate::snapshots;

/// A self-signed certificate as Docker's manual makes it, which marks it as a CA, and its key.
fn self_signed(world: &World, name: &str, address: &str) -> [String; 2] {
    let [certificate, key] = ["pem", "key"].map(|extension| world.path(&format!("{name}.{extension}")));
    let request = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
         -addext subjectAltName=IP:{address} -addext basicConstraints=critical,CA:TRUE"
    );
    tool("openssl", &[request.split(' ').collect(), vec!["-out", &certificate, "-keyout", &key]].concat());
    [certificate, key]
}

/// A certificate that `ca` has signed, with `extensions`, and its key.
fn signed(world: &World, name: &str, [ca, ca_key]: &[String; 2], extensions: &[&str]) -> [String; 2] {
    let [certificate, key, request] = ["pem", "key", "csr"].map(|it| world.path(&format!("{name}.{it}")));
    tool("openssl", &["req", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=x", "-out", &request, "-keyout", &key]);
    let sign = ["x509", "-req", "-in", &request, "-CA", ca, "-CAkey", ca_key, "-set_serial", "1", "-out", &certificate];
    tool("openssl", &[&sign, extensions].concat());
    [certificate, key]
}

#[test]
fn a_self_signed_certificate_is_trusted_for_the_host_of_its_folder_alone() {
    let world = World::new();
    drop(world.registry());
    let serve = |[certificate, key]: &[String; 2]| {
        world.registry_with(&[("HTTP_TLS_CERTIFICATE", certificate), ("HTTP_TLS_KEY", key)])
    };
    let trust = |tool: &str, host: &str, [certificate, _]: &[String; 2]| {
        world.file(&format!("home/.config/{tool}/certs.d/{host}/ca.crt"), fs::read(certificate).unwrap())
    };
    let (own, misnamed) = (self_signed(&world, "own", "127.0.0.1"), self_signed(&world, "misnamed", "127.0.0.2"));
    let registry = serve(&own);
    let (host, name) = (&*registry.host, &format!("{}/app:1", registry.host));
    trust("docker", "127.0.0.1", &own);
    trust("docker", host, &misnamed);
    world.refuses(&mut world.pull(name), "cannot trust", &format!("certs.d/{host}/ca.crt"));
    for tool in ["docker", "containers"] {
        let path = trust(tool, host, &own);
        world.assert_has(&ok(&mut world.pull(name)));
        fs::write(&path, "text").unwrap();
        world.refuses(&mut world.pull(name), "ca.crt: it is not a certificate", "correct that file");
        fs::remove_file(path).unwrap();
    }

    let registry = serve(&misnamed);
    trust("docker", &registry.host, &misnamed);
    world.refuses(&mut world.pull(&format!("{}/app:1", registry.host)), "not valid for name", "certs.d");
}

#[test]
fn a_registry_that_wants_a_client_certificate_gets_it_for_a_pull_and_a_push() {
    let world = snapshots::world();
    drop(world.registry());
    let ca = self_signed(&world, "ca", "127.0.0.2");
    let [certificate, key] =
        signed(&world, "server", &ca, &["-extfile", &world.file("x", "subjectAltName=IP:127.0.0.1")]);
    let client = signed(&world, "client", &ca, &[]);
    let registry = world.registry_with(&[
        ("HTTP_TLS_CERTIFICATE", &certificate),
        ("HTTP_TLS_KEY", &key),
        ("HTTP_TLS_CLIENTCAS", &format!("[{}]", ca[0])),
    ]);
    let [image, snapshot] = ["app:1", "warm"].map(|path| format!("{}/{path}", registry.host));
    let install = |name: &str, from: &str| {
        world.file(&format!("home/.config/docker/certs.d/{}/{name}", registry.host), fs::read(from).unwrap())
    };
    install("ca.crt", &ca[0]);
    world.refuses(&mut world.pull(&image), "refused the TLS handshake", "client.cert");
    install("client.cert", &client[0]);
    world.refuses(&mut world.pull(&image), "client.key is missing", "correct that file");
    install("client.key", &client[1]);
    world.assert_has(&ok(&mut world.pull(&image)));
    ok(&mut snapshots::push(&world, "one", &snapshot));
    ok(&mut snapshots::pull(&world, &snapshot, "a"));
}
