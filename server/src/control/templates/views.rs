//! Templates and builds, as the SDKs expect to see them.

use serde_json::{Value, json};

use crate::control::views::joined;
use crate::envd;
use crate::fleet::templates::{Build, BuildLog, BuildState, LogEntry, Template};
use crate::log::timestamp;

/// Its last build is the one that was asked for.
pub fn requested(template: &Template) -> Value {
    let build = template.builds.last();
    joined(identity(template), json!({ "buildID": build.map(|it| &it.id), "tags": build.map(|it| &it.wanted_tags) }))
}

/// It shows the build of the default tag, or else the latest that is ready, or else the latest.
pub fn listed(template: &Template) -> Value {
    let latest_ready = || template.builds.iter().rfind(|build| build.product().is_some());
    let shown = template.tagged(None).or_else(latest_ready).or(template.builds.last());
    let fields = json!({
        "buildStatus": shown.map(state),
        "buildCount": template.builds.len(),
        "createdAt": timestamp(template.created_at),
        "updatedAt": template.builds.iter().map(|build| build.updated_at).max().map(timestamp),
        "createdBy": null,
        "isDefault": false,
        "spawnCount": template.starts,
        "lastSpawnedAt": template.last_started_at.map(timestamp),
    });
    joined(joined(identity(template), shown.map(machine).unwrap_or_default()), fields)
}

pub fn details(template: &Template) -> Value {
    let builds: Value = template.builds.iter().rev().map(|it| build(template, it)).collect();
    let mut fields = json!({ "builds": builds });
    if let Some(default) = template.tagged(None) {
        fields["defaultBuild"] = build(template, default);
    }
    joined(listed(template), fields)
}

pub fn build(template: &Template, build: &Build) -> Value {
    let mut fields = json!({
        "status": state(build),
        "tags": template.tags_of(build).collect::<Vec<_>>(),
        "createdAt": timestamp(build.created_at),
        "updatedAt": timestamp(build.updated_at),
    });
    if let Some(time) = build.finished_at {
        fields["finishedAt"] = timestamp(time).into();
    }
    joined(machine(build), fields)
}

pub fn status(template: &str, build: &Build, entries: &[LogEntry], log: Option<&BuildLog>) -> Value {
    let mut fields = json!({
        "templateID": template,
        "buildID": build.id,
        "status": state(build),
        "logs": entries.iter().map(|entry| &entry.message).collect::<Vec<_>>(),
        "logEntries": log_entries(entries),
    });
    if let BuildState::Failed { step, message } = &build.state {
        let last_lines = log_entries(&log.map(BuildLog::tail).unwrap_or_default());
        fields["reason"] = with_step(json!({ "message": message, "logEntries": last_lines }), step.as_deref());
    }
    fields
}

pub fn state(build: &Build) -> &'static str {
    match build.state {
        BuildState::Waiting => "waiting",
        BuildState::Building => "building",
        BuildState::Ready(_) => "ready",
        BuildState::Failed { .. } => "error",
    }
}

fn identity(Template { id, name, .. }: &Template) -> Value {
    json!({ "templateID": id, "names": [name], "aliases": [name], "public": false })
}

fn machine(Build { id, machine, .. }: &Build) -> Value {
    json!({
        "buildID": id,
        "cpuCount": machine.cpus,
        "memoryMB": machine.memory >> 20,
        "diskSizeMB": machine.disk >> 20,
        "envdVersion": envd::VERSION,
    })
}

fn log_entries(entries: &[LogEntry]) -> Value {
    let show = |LogEntry { time, level, step, message }: &LogEntry| {
        with_step(json!({ "timestamp": timestamp(*time), "level": level, "message": message }), step.as_deref())
    };
    entries.iter().map(show).collect()
}

fn with_step(fields: Value, step: Option<&str>) -> Value {
    joined(fields, step.map(|step| json!({ "step": step })).unwrap_or_default())
}
