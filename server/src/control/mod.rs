//! The control API: its routes.

mod bodies;
mod ingress;
mod lists;
pub mod templates;
mod usage;
mod views;

use std::sync::Arc;

use hyper::StatusCode;
use hyper::http::request::Parts;
use serde_json::{Value, json};

use self::bodies::{Connect, Create, Fork, NetworkUpdate, Pause, Refresh, Retention, Save, Timeout, parse};
use crate::credentials;
use crate::domain::Domain;
use crate::fleet::{Fleet, FleetError, Slot, USUAL_TIMEOUT};
use crate::http::{self, Failure, Reply, Request, Result, blocking, no_content};

const MAX_BODY: usize = 256 << 10;

/// Answers a request that came with the API key.
pub async fn handle(request: Request, fleet: Arc<Fleet>, domain: Arc<Domain>) -> Result<Reply> {
    let (head, body) = request.into_parts();
    let body = http::read_body(body, MAX_BODY).await?;
    blocking(move || route(&fleet, &domain, &head, &body)).await
}

fn route(fleet: &Arc<Fleet>, domain: &Domain, head: &Parts, body: &[u8]) -> Result<Reply> {
    let _working = fleet.work()?;
    let (method, path) = (head.method.as_str(), head.uri.path());
    let unsupported = || Failure::unsupported(format_args!("{method} {path}"));
    let plain = path.strip_prefix("/v2").unwrap_or(path);
    match (method, &*plain.split('/').skip(1).collect::<Vec<_>>()) {
        ("POST", ["sandboxes"]) => create(fleet, domain, head, body),
        ("GET", ["sandboxes"]) => lists::sandboxes(fleet, &head.uri, plain != path),
        ("GET", ["snapshots"]) => lists::snapshots(fleet, &head.uri),
        (_, ["sandboxes", "metrics"]) => Err(unsupported()),
        ("GET", ["sandboxes", id, "metrics"]) => {
            Ok(http::json(StatusCode::OK, &usage::samples(&*fleet.slot(id)?, &head.uri)?))
        }
        (_, ["sandboxes", id, rest @ ..]) => {
            act(fleet, domain, &*fleet.slot(id)?, (method, rest), body)?.ok_or_else(unsupported)
        }
        _ => templates::route(fleet, head, body)?.ok_or_else(unsupported),
    }
}

fn create(fleet: &Fleet, domain: &Domain, head: &Parts, body: &[u8]) -> Result<Reply> {
    let (mut record, size, timeout) = parse::<Create>(body)?.into_wishes()?;
    record.ingress = ingress::wanted(body, domain)?;
    let key = head.headers.get("idempotency-key");
    record.idempotency = key.map(|key| (credentials::fingerprint(key.as_bytes()), credentials::fingerprint(body)));
    Ok(http::json(StatusCode::CREATED, &views::access(&fleet.create(record, size, timeout)?, domain)))
}

/// Nothing, if there is no such route.
fn act(fleet: &Fleet, domain: &Domain, slot: &Slot, route: (&str, &[&str]), body: &[u8]) -> Result<Option<Reply>> {
    let done = |result: std::result::Result<(), FleetError>| result.map(|()| no_content());
    let reply = match route {
        ("GET", []) => http::json(StatusCode::OK, &views::details(&fleet.inspect(slot)?, domain)),
        ("DELETE", []) => done(fleet.kill(slot))?,
        ("POST", ["timeout"]) => done(fleet.set_timeout(slot, parse::<Timeout>(body)?.timeout, true))?,
        ("POST", ["refreshes"]) => {
            done(fleet.set_timeout(slot, parse::<Refresh>(body)?.duration.unwrap_or(USUAL_TIMEOUT), false))?
        }
        ("POST", ["pause"]) => done(fleet.pause(slot, parse::<Pause>(body)?.into_options()?))?,
        ("POST", [verb @ ("connect" | "resume")]) => {
            let (size, timeout, reboots) = parse::<Connect>(body)?.into_wishes()?;
            if *verb == "resume" && fleet.inspect(slot)?.is_running {
                return Err(Failure::new(StatusCode::CONFLICT, "the sandbox is running already"));
            }
            let (view, was_paused) = fleet.connect(slot, size, timeout, reboots)?;
            http::json(if was_paused { StatusCode::CREATED } else { StatusCode::OK }, &views::access(&view, domain))
        }
        ("POST", ["fork"]) => {
            let (count, timeout) = parse::<Fork>(body)?.into_wishes()?;
            let forks = fleet.fork(slot, count, timeout)?.into_iter().map(|fork| match fork.map_err(Failure::from) {
                Ok(view) => json!({ "sandbox": views::access(&view, domain) }),
                Err(Failure { status, message, remedy }) => {
                    crate::log::warning("fork_failed", json!({ "message": message, "remedy": remedy }));
                    json!({ "error": { "code": status.as_u16(), "message": message } })
                }
            });
            http::json(StatusCode::CREATED, &forks.collect::<Value>())
        }
        ("POST", ["snapshots"]) => {
            let (name, keeps_memory) = parse::<Save>(body)?.into_wishes()?;
            let (stored, record) = fleet.save(slot, name, keeps_memory)?;
            http::json(StatusCode::CREATED, &views::snapshot(&stored, &record))
        }
        ("PUT", ["network"]) => {
            let closes_ports = ingress::closes_ports(body, &slot.record().ingress, domain)?;
            done(fleet.set_network(slot, parse::<NetworkUpdate>(body)?.into_network()?, closes_ports))?
        }
        ("PUT", ["paused-retention"]) => done(fleet.set_retention(slot, parse::<Retention>(body)?.seconds()?))?,
        _ => return Ok(None),
    };
    Ok(Some(reply))
}
