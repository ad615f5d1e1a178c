//! Build arguments: those that were passed, those that are predefined, and those before the first FROM.

use std::collections::HashSet;

use super::expand;
use super::scope::{Budget, Scope, Variables};
use super::syntax::{Declaration, Dockerfile, Kind};
use crate::base::{Error, Result, one_line};

const PLATFORM: [(&str, &str); 10] = [
    ("BUILDPLATFORM", "linux/amd64"),
    ("BUILDOS", "linux"),
    ("BUILDOSVERSION", ""),
    ("BUILDARCH", "amd64"),
    ("BUILDVARIANT", ""),
    ("TARGETPLATFORM", "linux/amd64"),
    ("TARGETOS", "linux"),
    ("TARGETOSVERSION", ""),
    ("TARGETARCH", "amd64"),
    ("TARGETVARIANT", ""),
];

/// Every RUN gets these with no ARG, in both cases.
const PROXIES: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

pub struct Args<'a> {
    passed: Variables,
    pub proxies: Variables,
    /// What a FROM line sees.
    pub global: Scope<'a>,
}

impl<'a> Args<'a> {
    /// `target` is the name of the stage that is being built.
    pub fn new(file: &Dockerfile, given: &[(String, String)], target: &str, budget: &'a Budget) -> Result<Self> {
        let mut passed = Variables::default();
        let mut proxies = Variables::default();
        for (name, value) in given {
            if value.contains('\0') {
                return Err(Error::invalid(format!("--build-arg {} holds a NUL byte", one_line(name)), "remove it"));
            }
            passed.set(name, value);
            if is_proxy(name) {
                proxies.set(&name.to_ascii_uppercase(), value);
                proxies.set(&name.to_ascii_lowercase(), value);
            }
        }
        let mut global = Scope::new(file.escape, budget);
        for (name, value) in PLATFORM.into_iter().chain([("TARGETSTAGE", target)]) {
            global.args.set(name, passed.get(name).unwrap_or(value));
        }
        let mut args = Self { passed, proxies, global };
        for instruction in &file.preamble {
            let Kind::Arg(declarations) = &instruction.kind else { continue };
            for declaration in declarations {
                let value = args.value(declaration, &args.global);
                if let Some(value) = value.map_err(|error| error.prefixed(&instruction.line.place))? {
                    args.global.args.set(&declaration.name, &value);
                }
            }
        }
        Ok(args)
    }

    /// What an ARG in `scope` sets its variable to, if anything.
    pub fn value(&self, declaration: &Declaration, scope: &Scope) -> Result<Option<String>> {
        let value = match (self.passed.get(&declaration.name), &declaration.default) {
            (None, Some(default)) => return expand::word(default, scope).map(Some),
            (None, None) => self.global.args.get(&declaration.name),
            (passed, _) => passed,
        };
        scope.budget.spend(value.map_or(0, str::len))?;
        Ok(value.map(String::from))
    }

    /// A warning for each that was passed, and that no stage declares.
    pub fn unused(&self, file: &Dockerfile) -> Vec<String> {
        let mut declared = HashSet::new();
        for instruction in file.preamble.iter().chain(file.stages.iter().flat_map(|stage| &stage.instructions)) {
            if let Kind::Arg(declarations) = &instruction.kind {
                declared.extend(declarations.iter().map(|declaration| declaration.name.as_str()));
            }
        }
        let is_used = |name: &str| declared.contains(name) || is_proxy(name) || self.global.get(name).is_some();
        let unused = self.passed.iter().filter(|(name, _)| !is_used(name));
        unused
            .map(|(name, _)| format!("--build-arg {} has no effect, since no ARG declares it", one_line(name)))
            .collect()
    }
}

fn is_proxy(name: &str) -> bool {
    PROXIES.iter().any(|proxy| proxy.eq_ignore_ascii_case(name))
}
