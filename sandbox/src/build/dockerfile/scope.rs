//! The variables that an instruction sees.

use std::cell::Cell;
use std::collections::HashMap;

use crate::base::{Error, Result};

/// Stands for text that depends on a base image which has not been looked at yet. No real text holds a NUL.
pub const UNKNOWN: &str = "\0";

pub fn is_known(text: &str) -> bool {
    !text.contains(UNKNOWN)
}

/// Bounds the memory and time of a whole plan, since a few lines can multiply a value many times over.
pub struct Budget(Cell<usize>);

impl Budget {
    pub fn new() -> Self {
        Self(Cell::new(32 << 20))
    }

    /// `amount` is in bytes, or in steps of a match.
    pub fn spend(&self, amount: usize) -> Result<()> {
        let exhausted = || Error::invalid("the variables expand to too much text", "keep large data in files");
        self.0.set(self.0.get().checked_sub(amount).ok_or_else(exhausted)?);
        Ok(())
    }
}

/// In the order in which they were first set.
#[derive(Clone, Default)]
pub struct Variables {
    entries: Vec<(String, String)>,
    places: HashMap<String, usize>,
    size: usize,
}

impl Variables {
    pub fn get(&self, name: &str) -> Option<&str> {
        Some(&self.entries[*self.places.get(name)?].1)
    }

    pub fn set(&mut self, name: &str, value: &str) {
        let place = *self.places.entry(name.into()).or_insert(self.entries.len());
        if place == self.entries.len() {
            self.entries.push((name.into(), String::new()));
            self.size += stored_size(name) + "=".len();
        }
        self.size = self.size - self.entries[place].1.len() + value.len();
        self.entries[place].1 = value.into();
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.entries.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// As `NAME=value`.
    pub fn to_list(&self) -> Vec<String> {
        self.iter().map(|(name, value)| format!("{name}={value}")).collect()
    }

    /// The [`stored_size`] of that list.
    pub fn size(&self) -> usize {
        self.size
    }
}

/// What `word` counts for against the limit on an image's settings.
pub fn stored_size(word: &str) -> usize {
    word.len() + 8
}

#[derive(Clone)]
pub struct Scope<'a> {
    pub env: Variables,
    pub args: Variables,
    /// The base image may set further variables.
    pub is_partial: bool,
    pub escape: char,
    pub budget: &'a Budget,
}

impl<'a> Scope<'a> {
    pub fn new(escape: char, budget: &'a Budget) -> Self {
        Self { env: Variables::default(), args: Variables::default(), is_partial: false, escape, budget }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.env.get(name).or_else(|| self.args.get(name)).or(self.is_partial.then_some(UNKNOWN))
    }
}
