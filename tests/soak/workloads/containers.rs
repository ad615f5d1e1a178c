//! Debian's Docker and Podman inside a guest.

use std::io::Write;
use std::net::TcpStream;

use super::{IMAGE, sh};
use crate::harness::Home;
use crate::harness::network::{Server, isolated};

/// The container's published port is also that of a server outside, and must not catch connections to it.
const START: &str = r#"mkdir /context; cd /context; cp /bin/busybox .
    cat >Dockerfile <<'END'
FROM scratch
COPY busybox /bin/
RUN ["/bin/busybox", "--install", "-s", "/bin"]
RUN mkdir /site && wget -qO /site/index.html http://a.test:8080/
END
    $ENGINE build -t web . >&2; $ENGINE network create pair >&2
    $ENGINE run -d --name web --network pair -p 8080:80 --memory 64m --cpus 0.5 web httpd -f -p 80 -h /site >&2
    $ENGINE info | grep -ciE 'storage driver: overlay2|graphDriverName: overlay'
    $ENGINE exec web cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max"#;
const REACH: &str = r#"curl -sS http://127.0.0.1:8080/ http://a.test:8080/
    $ENGINE run --rm --network pair web sh -c 'wget -qO- http://web/ http://a.test:8080/
        for denied in denied.test:8080 a.test:7000 192.0.2.1:8080 inner.test:7000; do
            wget -qO- http://$denied/ 2>&1 | grep -oE "bad address|refused"
        done'"#;
const REACHED: &str = "outside\noutside\noutside\noutside\nbad address\nrefused\nrefused\nrefused\n";

fn builds_runs_and_survives_a_restore(engine: &str, prepare: &str) {
    isolated(|resolver| {
        let (home, untouched) = (Home::shared(), Server::echo(7000));
        let _outside = Server::web(8080, None, |_| Some("outside\n".into()));
        let variable = format!("ENGINE={engine}");
        let rules = ["--allow=a.test:8080", "--allow=127.0.0.1:8080", "--allow=inner.test:7000", "-e", &variable];
        let guest = home.create(&[&IMAGE[..], &rules, &["-p", "9000:8080", "--pids", "400"]].concat());
        assert_eq!(sh(&guest, &format!("{prepare}\n{START}")), "1\n67108864\n50000 100000\n");
        assert_eq!(sh(&guest, REACH), REACHED);
        let mut published = TcpStream::connect("127.0.0.1:9000").unwrap();
        published.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        assert!(std::io::read_to_string(published).unwrap().ends_with("\r\n\r\noutside\n"));

        guest.save(engine);
        let restored = home.create(&[&rules[..], &["--from", engine]].concat());
        home.cinderbox(&["snapshot", "rm", engine]).ok();
        assert_eq!(sh(&restored, REACH), REACHED);
        assert_eq!((resolver.names(), untouched.connections()), (vec!["a.test".into(), "inner.test".into()], 0));

        let flood =
            "$ENGINE run --rm web sh -c 'for n in $(seq 400); do sleep 3000 & done' 2>&1 | grep -c \"can't fork\"";
        assert_eq!(sh(&guest, flood), "1\n");
    });
}

#[test]
fn docker_builds_runs_and_survives_a_restore() {
    // dockerd would start containerd itself, but gives it less time than an emulated host takes.
    let start = "containerd >/var/log/containerd 2>&1 & until test -S /run/containerd/containerd.sock; do sleep 1; done
        dockerd >/var/log/dockerd 2>&1 &
        until grep -q 'API listen' /var/log/dockerd; do kill -0 $! || { cat /var/log/dockerd >&2; exit 1; }; sleep 1; done";
    builds_runs_and_survives_a_restore("docker", start);
}

#[test]
fn podman_builds_runs_and_survives_a_restore() {
    builds_runs_and_survives_a_restore("podman", "");
}
