//! Real clients use a secret at real servers: Node's for both versions of HTTP, and gRPC's own.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use super::{IMAGE, on_host, sh};
use crate::harness::network::isolated;
use crate::harness::{Home, Scratch};

const CERTIFY: &str = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out crt \
    -subj /CN=test -addext subjectAltName=DNS:api.test -addext basicConstraints=CA:FALSE";
/// It says whether a request had the value, as a bearer token or as a password.
const WEB_SERVER: &str = r#"const [key, cert] = ["/tmp/key", "/tmp/crt"].map(file => require("fs").readFileSync(file));
require("http2").createSecureServer({key, cert, allowHTTP1: true}, (request, reply) => {
  const known = ["Bearer hunter2", "Basic " + Buffer.from("me:hunter2").toString("base64")];
  reply.writeHead(known.includes(request.headers.authorization) ? 200 : 401, {"content-type": "text/html"});
  reply.end(request.url.startsWith("/simple") ? '<a href="/tiny-7.tar.gz">tiny</a>' : `HTTP/${request.httpVersion} ${reply.statusCode}\n`);
}).listen(443, "127.0.0.1", () => console.log());"#;
/// It answers each message before it reads the next, and repeats the token in its messages and its trailers.
const GRPC_SERVER: &str = r#"import concurrent.futures, grpc
def talk(messages, context):
    token = dict(context.invocation_metadata())["authorization"]
    for message in messages: yield f"{token == 'hunter2'} {token} ".encode() + message
    context.set_trailing_metadata([("echo", token)])
handler = grpc.method_handlers_generic_handler("test", {"talk": grpc.stream_stream_rpc_method_handler(talk)})
server = grpc.server(concurrent.futures.ThreadPoolExecutor(2), [handler])
server.add_secure_port("127.0.0.1:8443", grpc.ssl_server_credentials([(open("/tmp/key", "rb").read(), open("/tmp/crt", "rb").read())]))
server.start(); print(flush=True); server.wait_for_termination()"#;
const GRPC_CLIENT: &str = r#"python3 - <<'END'
import grpc, os, queue
channel, outbox = grpc.secure_channel("api.test:8443", grpc.ssl_channel_credentials()), queue.Queue()
replies = channel.stream_stream("/test/talk")(iter(outbox.get, None), metadata=[("authorization", os.environ["TOKEN"])])
for word in b"one", b"two": outbox.put(word); print(next(replies).decode())
outbox.put(None); print(list(replies), replies.code().name, dict(replies.trailing_metadata()))
try: channel.unary_unary("/test/absent")(b"")
except grpc.RpcError as error: print(error.code().name)
END"#;
const NODE_CLIENT: &str = r#"node -e 'fetch("https://api.test/", {headers: {authorization: "Bearer " + process.argv[1]}})
    .then(reply => reply.text()).then(text => process.stdout.write(text))' $TOKEN"#;
const JAVA_CLIENT: &str = "java -XX:TieredStopAtLevel=1 -cp /clients Client https://api.test/ $TOKEN";

struct Server(Child);

impl Server {
    fn start(scratch: &Scratch, argv: [&str; 3]) -> Self {
        let mut child = on_host(&scratch.path("")).args(argv).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap(), 1);
        Self(child)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn every_usual_client_trusts_a_secrets_host_and_sends_the_value() {
    isolated(|_| {
        let (home, scratch) = (Home::shared(), Scratch::new());
        scratch.sh(CERTIFY);
        let _servers =
            [["node", "-e", WEB_SERVER], ["python3", "-c", GRPC_SERVER]].map(|argv| Server::start(&scratch, argv));
        let grants = ["create", "--secret=TOKEN@api.test", "--secret=TOKEN@api.test:8443", "--allow=127.0.0.1:*"];
        let create = home.cinderbox(&[&grants[..], &IMAGE].concat()).env("TOKEN", "hunter2");
        let guest = home.guest(create.env("SSL_CERT_FILE", scratch.path("crt")).ok().trim());
        let (old, new) = ("HTTP/1.1 200\n", "HTTP/2.0 200\n");
        // The same, with Java's keystore made as when Java is installed, and then in the format of Java 18 and later.
        let rebuilt = format!(
            "rm /etc/ssl/certs/java/cacerts; touch /var/lib/ca-certificates-java/fresh
            dpkg-reconfigure -fnoninteractive ca-certificates-java >&2; {JAVA_CLIENT}"
        );
        let other_java = "cd /tmp; mkdir -p jdk/lib/security; keytool -J-Dkeystore.pkcs12.certProtectionAlgorithm=NONE \
            -J-Dkeystore.pkcs12.macAlgorithm=NONE -importcert -noprompt -file /etc/ssl/certs/ISRG_Root_X1.pem \
            -storetype pkcs12 -keystore jdk/lib/security/cacerts -storepass unused";
        for (client, expected) in [
            ("curl -sS -H \"Authorization: Bearer $TOKEN\" https://api.test/", new),
            ("/usr/lib/apt/apt-helper download-file https://me:$TOKEN@api.test/a /tmp/a >&2; cat /tmp/a", old),
            (
                "pip index versions tiny --disable-pip-version-check -i https://me:$TOKEN@api.test/simple | tail -n1",
                "Available versions: 7\n",
            ),
            (NODE_CLIENT, old),
            (&format!("sudo -u user {NODE_CLIENT}"), old),
            ("/clients/go-client https://api.test/ $TOKEN", new),
            ("su - user -c \"/clients/go-client https://api.test/ $TOKEN\"", new),
            (GRPC_CLIENT, "True ******* one\nTrue ******* two\n[] OK {'echo': '*******'}\nUNIMPLEMENTED\n"),
            (&format!("env -i {JAVA_CLIENT}"), new),
            (&rebuilt, new),
            (other_java, ""),
        ] {
            assert_eq!(sh(&guest, client), expected, "{client}");
        }
        let with_pkcs12 = JAVA_CLIENT.replace("-cp", "-Djavax.net.ssl.trustStore=$JAVA_HOME/lib/security/cacerts -cp");
        let client = guest.exec(&["-e", "JAVA_HOME=/tmp/jdk"], &["sh", "-c", &with_pkcs12]);
        assert_eq!(client.deadline(super::DEADLINE).ok(), new);

        guest.save("trusting");
        let restored = home.create(&["--from", "trusting"]);
        home.cinderbox(&["snapshot", "rm", "trusting"]).ok();
        let search = "keytool -list -cacerts -storepass changeit | grep -ciE 'cinderbox|isrg_root_x1'
            keytool -list -keystore /tmp/jdk/lib/security/cacerts | grep -c trustedCertEntry
            ! grep -lr 'cinderbox secrets' /etc/ssl /tmp/jdk";
        assert_eq!(sh(&restored, search), "1\n1\n");
    });
}
