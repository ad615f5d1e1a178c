//! A new sandbox and its first call, over HTTP.

use cinderbox_sandbox::Result;

use super::runs::stopwatch;
use crate::results::{Row, Series, Target};
use crate::server::{Call, Server};
use crate::session::{REST, Session, Side, WARM_UPS};
use crate::workload::Workload;

const TRUE: Call<'_> = Call {
    route: "POST /process.Process/Start",
    headers: "content-type: application/connect+json",
    body: b"\0\0\0\0\x1a{\"process\":{\"cmd\":\"true\"}}",
    expected: r#""exit status 0""#,
};

const SUM: Call<'_> = Call {
    route: "POST /execute",
    headers: "e2b-sandbox-port: 49999\r\ncontent-type: application/json",
    body: br#"{"code":"1 + 1","context_id":null,"language":null,"env_vars":null}"#,
    expected: r#""text":"2""#,
};

pub fn pool(session: &Session) -> Result<Vec<Row>> {
    let (server, mut times) = (Server::start(session, &["--pool", "base=1"])?, Vec::new());
    let rounds = WARM_UPS + session.samples;
    for round in 0..rounds {
        session.step("claim", round, rounds)?;
        while !server.call("GET /metrics")?.contains(r#"pool_ready{template="base"} 1"#) {
            std::thread::sleep(REST);
        }
        times.push(time_first_call(&server, "base", &TRUE)?);
    }
    // Firecracker has no server or pool to compare with.
    let times = Series::of(times.into_iter().skip(WARM_UPS));
    Ok(vec![Row::ours("pool", "create from a pool and run `true`, over HTTP", times).target(Target::Value(3.5))])
}

/// Firecracker has no interpreter that waits in its snapshot, so its side starts Python.
pub fn run_code(session: &Session) -> Result<Vec<Row>> {
    let (server, mut times) = (Server::start(session, &[])?, [Vec::new(), Vec::new()]);
    let (python, rounds) = (Workload::python(), WARM_UPS + session.samples);
    for round in 0..rounds {
        session.step("run", round, rounds)?;
        times[0].push(time_first_call(&server, "code-interpreter-v1", &SUM)?);
        if let Some(firecracker) = &session.firecracker {
            times[1].push(session.time(session.prepare(Side::Theirs(firecracker), &python, false)?)?.value);
        }
    }
    let sides = times.map(|times| Series::of(times.into_iter().skip(WARM_UPS)));
    Ok(vec![Row::new("run-code", "create and a first `run_code`, over HTTP", sides).target(Target::Ratio(0.4))])
}

fn time_first_call(server: &Server, template: &str, call: &Call<'_>) -> Result<f64> {
    let mut id = String::new();
    let time = stopwatch(|| server.create_and_call(template, call).map(|created| id = created))?;
    server.call(&format!("DELETE /sandboxes/{id}")).map(|_| time)
}
