//! What clients send. A field that asks for something we cannot do is refused, known or not.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::fleet::records::{Defaults, Record};
use crate::fleet::{Network, PauseOptions, Size, USUAL_TIMEOUT};
use crate::http::{Failure, Result};

const MAX_FORKS: usize = 100;

/// An empty body stands for no fields.
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let body = if matches!(body.trim_ascii(), b"" | b"null") { b"{}" } else { body };
    serde_json::from_slice(body)
        .map_err(|error| Failure::invalid(format!("the body is not valid: {:.300}", error.to_string())))
}

/// The fields that a body has beyond those that we act on.
#[derive(Default, Deserialize)]
pub struct Others(BTreeMap<String, Value>);

impl Others {
    pub fn check(&self, harmless: &[&str]) -> Result<()> {
        let asking = self.0.iter().find(|(name, value)| !harmless.contains(&name.as_str()) && !is_blank(value));
        asking.map_or(Ok(()), |(name, _)| Err(Failure::unsupported(format_args!("the option {name}"))))
    }
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Create {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<NetworkUpdate>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

impl Create {
    /// With the timeout in seconds.
    pub fn into_wishes(self) -> Result<(Record, Size, u32)> {
        // Every sandbox is what E2B calls secure.
        self.others.check(&["secure"])?;
        let (auto_pause, auto_resume) = (self.auto_pause == Some(true), self.auto_resume.is_some_and(|it| it.enabled));
        let auto_pause_drops_memory = auto_pause && self.auto_pause_memory == Some(false);
        if auto_pause_drops_memory && auto_resume {
            return Err(Failure::invalid(
                "traffic resumes no sandbox that was paused without memory; leave out autoResume",
            ));
        }
        let env = self.env_vars.unwrap_or_default();
        let is_bad =
            |(name, value): &(&String, &String)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0');
        if let Some((name, _)) = env.iter().find(is_bad) {
            return Err(Failure::invalid(format!(
                "the variable {name:.100} has no name, = in its name, or a NUL byte"
            )));
        }
        let mut network = self.network.unwrap_or_default().into_network()?;
        network.internet = [network.internet, self.internet].into_iter().flatten().min();
        let record = Record {
            template: self.template,
            defaults: Defaults { env, ..Defaults::default() },
            metadata: self.metadata.unwrap_or_default(),
            network,
            auto_pause,
            auto_resume,
            auto_pause_drops_memory,
            retention: Retention { paused_retention_seconds: self.paused_retention_seconds }.seconds()?,
            ..Record::default()
        };
        Ok((record, size(self.cpu_count, self.memory_mib)?, self.timeout.unwrap_or(USUAL_TIMEOUT)))
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkUpdate {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

impl NetworkUpdate {
    pub fn into_network(self) -> Result<Network> {
        self.others.check(&super::ingress::OPTIONS)?;
        let (allow_out, deny_out) = (self.allow_out.unwrap_or_default(), self.deny_out.unwrap_or_default());
        Ok(Network { internet: self.internet, allow_out, deny_out })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

impl Connect {
    /// With the timeout, and whether a resume is to be a boot.
    pub fn into_wishes(self) -> Result<(Size, u32, bool)> {
        self.others.check(&[])?;
        Ok((size(self.cpu_count, self.memory_mib)?, self.timeout.unwrap_or(USUAL_TIMEOUT), self.memory == Some(false)))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

impl Pause {
    pub fn into_options(self) -> Result<PauseOptions> {
        self.others.check(&[])?;
        Ok(PauseOptions {
            keeps_memory: self.memory != Some(false),
            is_strict: self.require_healthy_guest == Some(true),
        })
    }
}

#[derive(Deserialize)]
pub struct Save {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

impl Save {
    /// The name, and whether the memory is kept.
    pub fn into_wishes(self) -> Result<(Option<String>, bool)> {
        self.others.check(&[])?;
        Ok((self.name.filter(|name| !name.is_empty()), self.memory != Some(false)))
    }
}

#[derive(Deserialize)]
pub struct Fork {
    count: Option<usize>,
    timeout: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

impl Fork {
    pub fn into_wishes(self) -> Result<(usize, u32)> {
        self.others.check(&[])?;
        match self.count.unwrap_or(1) {
            count @ 1..=MAX_FORKS => Ok((count, self.timeout.unwrap_or(USUAL_TIMEOUT))),
            _ => Err(Failure::invalid(format!("count must be from 1 to {MAX_FORKS}"))),
        }
    }
}

#[derive(Deserialize)]
pub struct Timeout {
    pub timeout: u32,
}

#[derive(Deserialize)]
pub struct Refresh {
    pub duration: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Retention {
    paused_retention_seconds: Option<u32>,
}

impl Retention {
    pub fn seconds(&self) -> Result<Option<u32>> {
        match self.paused_retention_seconds {
            Some(0) => Err(Failure::invalid("pausedRetentionSeconds must be at least 1, or null for no limit")),
            seconds => Ok(seconds),
        }
    }
}

pub fn size(cpus: Option<u8>, memory_mib: Option<u32>) -> Result<Size> {
    if cpus == Some(0) || memory_mib == Some(0) {
        return Err(Failure::invalid("cpuCount and memoryMB must be at least 1"));
    }
    Ok(Size { cpus, memory: memory_mib.map(|mib| u64::from(mib) << 20) })
}
