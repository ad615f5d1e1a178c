//! Labels on the command line: `create --label` and `ls --label`.

use std::collections::BTreeMap;

/// A `KEY=VALUE`, or a `KEY` alone.
#[derive(Clone)]
pub struct Label {
    key: String,
    value: Option<String>,
}

impl From<&str> for Label {
    fn from(text: &str) -> Self {
        let (key, value) = text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value.into())));
        Self { key: key.into(), value }
    }
}

impl Label {
    /// A key alone gets an empty value.
    pub fn entry(self) -> (String, String) {
        (self.key, self.value.unwrap_or_default())
    }

    /// A key alone matches any value.
    pub fn is_in(&self, labels: &BTreeMap<String, String>) -> bool {
        labels.get(&self.key).is_some_and(|found| self.value.as_ref().is_none_or(|wanted| wanted == found))
    }
}
