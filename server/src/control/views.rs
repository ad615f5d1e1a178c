//! Sandboxes and snapshots, as the SDKs expect to see them.

use serde_json::{Value, json};

use crate::domain::Domain;
use crate::fleet::View;
use crate::fleet::records::SnapshotRecord;
use crate::log::timestamp;
use crate::{credentials, envd};

/// What a client needs to use a sandbox.
pub fn access(view: &View, domain: &Domain) -> Value {
    let (token, traffic_token) = (&view.record.token, credentials::traffic_token(&view.record.token));
    let fields = json!({ "envdAccessToken": token, "trafficAccessToken": traffic_token, "domain": domain.advertised });
    joined(identity(view), fields)
}

pub fn listed(view: &View) -> Value {
    let record = &view.record;
    let fields = json!({
        "state": state(view),
        "startedAt": timestamp(record.started_at),
        "endAt": timestamp(record.end_at),
        "diskSizeMB": record.machine.disk >> 20,
        "metadata": record.metadata,
        "pausedRetentionSeconds": record.retention,
        "expiresAt": view.deadline().filter(|_| !view.is_running).map(timestamp),
        "volumeMounts": [],
    });
    joined(identity(view), fields)
}

pub fn details(view: &View, domain: &Domain) -> Value {
    let (record, network) = (&view.record, &view.record.network);
    let mut fields = json!({
        "allowInternetAccess": network.internet,
        "network": {
            "allowOut": network.allow_out,
            "denyOut": network.deny_out,
            "allowPublicTraffic": record.ingress.is_public,
            "httpsPorts": record.ingress.https_ports,
        },
        "lifecycle": { "autoResume": record.auto_resume, "onTimeout": if record.auto_pause { "pause" } else { "kill" } },
    });
    if let Some(mask) = &record.ingress.host_mask {
        fields["network"]["maskRequestHost"] = mask.as_str().into();
    }
    if !view.is_running {
        fields["pauseMode"] = if record.is_disk_only { "filesystem" } else { "full" }.into();
    }
    joined(joined(listed(view), access(view, domain)), fields)
}

pub fn state(view: &View) -> &'static str {
    if view.is_running { "running" } else { "paused" }
}

pub fn snapshot(stored: &str, record: &SnapshotRecord) -> Value {
    json!({ "snapshotID": record.name.as_deref().unwrap_or(stored), "names": record.name.as_slice() })
}

fn identity(View { id, record, .. }: &View) -> Value {
    json!({
        "sandboxID": id,
        "templateID": record.template,
        "alias": record.template,
        "clientID": "cinderbox",
        "envdVersion": envd::VERSION,
        "cpuCount": record.machine.cpus,
        "memoryMB": record.machine.memory >> 20,
    })
}

pub fn joined(mut first: Value, second: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (first.as_object_mut(), second) {
        fields.extend(more);
    }
    first
}
