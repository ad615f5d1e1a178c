//! Listings: their filters and their pages.

use chrono::DateTime;
use hyper::header::{HeaderName, HeaderValue};
use hyper::{StatusCode, Uri};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::views;
use crate::fleet::{Fleet, View};
use crate::http::{self, Failure, Reply, Result, query};

pub const PAGE: usize = 100;
const NEXT_TOKEN: HeaderName = HeaderName::from_static("x-next-token");

/// An item's time and id. A page's token is that of its last item, so that removals skip nothing.
type Place = (i64, String);

/// The first version of the route has no pages, and lists only those that run.
pub fn sandboxes(fleet: &Fleet, uri: &Uri, is_paged: bool) -> Result<Reply> {
    let (states, template) = (states(uri, is_paged)?, query(uri, "template"));
    // The SDKs escape each key and value, then join them as a query, and then send that as a value.
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let metadata = query(uri, "metadata").unwrap_or_default();
    let metadata: Vec<_> =
        form_urlencoded::parse(metadata.as_bytes()).map(|(key, value)| (decoded(&key), decoded(&value))).collect();
    let after = query(uri, "startedAfter").map(|text| DateTime::parse_from_rfc3339(&text)).transpose();
    let after = after.map_err(|_| Failure::invalid("startedAfter is not a time such as 2030-01-31T12:00:00Z"))?;

    let is_wanted = |view: &View| {
        states.iter().any(|state| state == views::state(view))
            && template.as_ref().is_none_or(|template| *template == view.record.template)
            && after.is_none_or(|after| view.record.started_at >= after.timestamp_millis())
            && metadata.iter().all(|(key, value)| view.record.metadata.get(key) == Some(value))
    };
    let found = fleet.slots().into_iter().map(|slot| slot.view()).filter(is_wanted);
    let items = found.map(|view| ((view.record.started_at, view.id.clone()), view));
    page(uri, items.collect(), if is_paged { PAGE } else { usize::MAX }, |_, view| views::listed(view))
}

pub fn snapshots(fleet: &Fleet, uri: &Uri) -> Result<Reply> {
    let (sandbox, name) = (query(uri, "sandboxID"), query(uri, "name"));
    let found = fleet.snapshots().into_iter().filter(|(stored, record)| {
        sandbox.as_ref().is_none_or(|id| *id == record.sandbox)
            && name.as_ref().is_none_or(|name| name == stored || Some(name) == record.name.as_ref())
    });
    page(uri, found.map(|(stored, record)| ((record.created_at, stored), record)).collect(), PAGE, views::snapshot)
}

fn states(uri: &Uri, is_paged: bool) -> Result<Vec<String>> {
    let lists = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).filter(|(key, _)| key == "state");
    let states: Vec<String> = lists.flat_map(|(_, list)| list.split(',').map(Into::into).collect::<Vec<_>>()).collect();
    match &*states {
        [] if is_paged => Ok(vec!["running".into(), "paused".into()]),
        [] => Ok(vec!["running".into()]),
        _ if states.iter().all(|state| state == "running" || state == "paused") => Ok(states),
        _ => Err(Failure::invalid("state must be running or paused")),
    }
}

/// The newest come first, unless `order` says otherwise.
pub fn page<T>(uri: &Uri, mut items: Vec<(Place, T)>, most: usize, show: impl Fn(&str, &T) -> Value) -> Result<Reply> {
    let limit = query(uri, "limit").map_or(Some(most), |text| text.parse().ok().filter(|limit| *limit > 0));
    let limit = limit.ok_or_else(|| Failure::invalid("limit must be a number from 1"))?.min(most);
    let ascends = match query(uri, "order").as_deref() {
        None | Some("desc") => false,
        Some("asc") => true,
        Some(_) => return Err(Failure::invalid("order must be asc or desc")),
    };
    let compare = |a: &Place, b: &Place| if ascends { a.cmp(b) } else { b.cmp(a) };
    if let Some(token) = query(uri, "nextToken") {
        let last = token.split_once('_').and_then(|(time, id)| Some((time.parse().ok()?, id.into())));
        let last = last.ok_or_else(|| Failure::invalid("nextToken is not from an earlier page"))?;
        items.retain(|(place, _)| compare(&last, place).is_lt());
    }
    items.sort_by(|(a, _), (b, _)| compare(a, b));
    let shown: Value = items.iter().take(limit).map(|((_, id), item)| show(id, item)).collect();
    let mut reply = http::json(StatusCode::OK, &shown);
    if items.len() > limit {
        let (time, id) = &items[limit - 1].0;
        reply.headers_mut().extend(HeaderValue::try_from(format!("{time}_{id}")).ok().map(|token| (NEXT_TOKEN, token)));
    }
    Ok(reply)
}
