//! Watching a folder, as a stream or by polling.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex};

use cinderbox_sandbox::{FileEvent, FileEventKind, Watcher};
use hyper::StatusCode;
use ring::rand::SystemRandom;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::Caller;
use super::connect::Timing;
use super::entries::EntryInfo;
use super::health::Pausing;
use super::stream::{self, Next, Source};
use crate::http::{Body, Failure, Result};
use crate::lock;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WatchDir {
    path: String,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Named {
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

#[derive(Serialize)]
pub struct Events {
    events: Vec<Event>,
}

#[derive(Serialize)]
struct Event {
    name: String,
    r#type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<EntryInfo>,
}

pub struct Watch {
    watcher: Watcher,
    pausing: Pausing,
    include_entry: bool,
    _place: OwnedSemaphorePermit,
}

/// Between polls, its events wait in the guest.
pub type Polled = Mutex<Watch>;

pub async fn stream(caller: Caller, request: WatchDir, timing: Timing) -> Result<Body> {
    stream::events(&json!({ "start": {} }), Watch::begin(&caller, request).await?, timing)
}

pub async fn create(caller: Caller, request: WatchDir) -> Result<Value> {
    let random = ring::rand::generate(&SystemRandom::new());
    let random = random.map_err(|_| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "cannot get random bytes"))?;
    let id = format!("w{:016x}", u64::from_le_bytes(random.expose()));
    let watch = Watch::begin(&caller, request).await?;
    lock(&caller.state().watchers).insert(id.clone(), Arc::new(Mutex::new(watch)));
    Ok(json!({ "watcherId": id }))
}

pub async fn poll(caller: Caller, Named { watcher_id }: Named) -> Result<Events> {
    let watch = lock(&caller.state().watchers).get(&watcher_id).cloned().ok_or_else(unknown)?;
    let fetch = move || {
        let mut watch = lock(&watch);
        Ok(Events { events: watch.watcher.events()?.into_iter().map(|event| watch.describe(event)).collect() })
    };
    caller.state().calls.run(fetch).await.inspect_err(|_| drop(lock(&caller.state().watchers).remove(&watcher_id)))
}

pub async fn remove(caller: Caller, Named { watcher_id }: Named) -> Result<Value> {
    lock(&caller.state().watchers).remove(&watcher_id).map(|_| json!({})).ok_or_else(unknown)
}

fn unknown() -> Failure {
    Failure::not_found("there is no such watcher; a failure, a pause or a restart of the server ends one")
}

impl Watch {
    async fn begin(caller: &Caller, WatchDir { path, recursive, include_entry }: WatchDir) -> Result<Self> {
        let (files, place) = (caller.files(), caller.state().watches.try_enter("watchers")?);
        let watcher = caller.state().calls.run(move || files.watch(path, recursive)).await?;
        Ok(Self { watcher, pausing: caller.state().pausing.clone(), include_entry, _place: place })
    }

    fn describe(&self, event: FileEvent) -> Event {
        let kind = match event.kind {
            FileEventKind::Created => "EVENT_TYPE_CREATE",
            FileEventKind::Written => "EVENT_TYPE_WRITE",
            FileEventKind::Removed => "EVENT_TYPE_REMOVE",
            FileEventKind::Moved => "EVENT_TYPE_RENAME",
            FileEventKind::Attributes => "EVENT_TYPE_CHMOD",
            _ => "EVENT_TYPE_UNSPECIFIED",
        };
        let entry = event.info.filter(|_| self.include_entry).map(EntryInfo::from);
        Event { name: event.name.to_string_lossy().into(), r#type: kind, entry }
    }
}

impl Source for Watch {
    fn descriptor(&self) -> RawFd {
        self.watcher.as_fd().as_raw_fd()
    }

    fn next(&mut self) -> Result<Next> {
        let event = self.watcher.try_next().map_err(|error| self.pausing.explain(error))?;
        Ok(event.map_or(Next::Nothing, |event| Next::Message(json!({ "filesystem": self.describe(event) }))))
    }

    fn keep_alive() -> Value {
        json!({ "keepalive": {} })
    }
}
