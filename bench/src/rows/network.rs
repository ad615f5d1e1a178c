//! The rows that time what grants cost.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use cinderbox_sandbox::Result;

use super::runs::dd_from_stdin;
use crate::Context;
use crate::results::{Row, Series, Target};
use crate::session::{Session, Side};
use crate::workload::{MEMORY_MIB, SECRET_VARIABLE, Start, Workload, spawn, words};

const HOST: &str = "host.cinderbox.internal";

pub fn policy(session: &Session) -> Result<Vec<Row>> {
    let secret = format!("{SECRET_VARIABLE}@api.example.org");
    let start = granted(&["--allow", "example.org", "--allow", "*.example.net:8443", "--secret", &secret]);
    let [none, some] =
        in_turns(session, [&Workload::nothing(), &Workload { start, ..Workload::nothing() }], session.samples)?;
    let extra = some.minus(&none);
    Ok(vec![
        Row::ours("policy-none", "`run true` with no grant", none),
        Row::ours("policy", "with two rules and a secret, less that", extra).target(Target::Value(1.0)),
    ])
}

pub fn download(session: &Session) -> Result<Vec<Row>> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).to("listen on the loopback")?;
    let port = listener.local_addr().to("listen on the loopback")?.port();
    let server = listener.try_clone().to("listen on the loopback")?;
    let server = spawn(move || server.incoming().map_while(io::Result::ok).for_each(|client| drop(serve(client))))?;

    // The same reader as for stdin. The last byte is printed, which shows that all arrived.
    let script = format!(
        "exec 3<>/dev/tcp/{HOST}/{port}; echo >&3; exec dd bs=1M skip=67108863 iflag=skip_bytes,fullblock status=none <&3"
    );
    let download = Workload {
        start: granted(&["--allow", &format!("{HOST}:{port}")]),
        ..Workload::new(&["bash", "-c", &script], 1)
    };
    let sampled = in_turns(session, [&dd_from_stdin(), &download], session.few_samples());
    let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
    let _ = server.join();
    let [stdin, download] = sampled?;
    let stdin = Row::ours("download-stdin", "64 MiB through stdin", stdin);
    let download = Row::ours("download", "64 MiB from a server on the host", download);
    let download = download.against(&stdin).target(Target::Ratio(2.0));
    Ok(vec![stdin, download])
}

fn serve(mut client: TcpStream) -> io::Result<()> {
    let block = vec![b'x'; 1 << 20];
    io::Read::read_exact(&mut client, &mut [0])?;
    (0..64).try_for_each(|_| client.write_all(&block))
}

fn granted(grants: &[&str]) -> Start {
    Start::With(words(&[&["--memory", &format!("{MEMORY_MIB}M")], grants].concat()))
}

fn in_turns(session: &Session, workloads: [&Workload; 2], count: usize) -> Result<[Series; 2]> {
    let mut all = session.sample(&workloads.map(|workload| (Side::Ours, workload)), count, || Ok(()))?.into_iter();
    Ok(std::array::from_fn(|_| all.next().unwrap_or_default()))
}
