//! Turns rules into classic BPF. The kernel's time to install a filter follows its length, and every start installs
//! three. These are a third as long as seccompiler's.

use std::collections::BTreeMap;

use libc::c_long;
use seccompiler::sock_filter;

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const IF_EQUAL: u16 = 0x15;
const RETURN: u16 = 0x06;

/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const INSTRUCTION_POINTER: u32 = 8;
const ARGUMENTS: u32 = 16;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

/// Holds if all of its checks do.
pub type Rule = Vec<Check>;

/// Holds if an argument's masked bits are one of some values. It sees only the low 32 bits.
#[derive(Debug)]
pub struct Check {
    argument: u32,
    mask: u32,
    values: Vec<u32>,
}

impl Check {
    pub fn new(argument: u32, mask: u64, values: impl IntoIterator<Item = u64>) -> Self {
        let narrow = |value: u64| u32::try_from(value).expect("it has 32 bits");
        Self { argument, mask: narrow(mask & u64::from(u32::MAX)), values: values.into_iter().map(narrow).collect() }
    }
}

/// A program, last instruction first: jumps only go forward, so each one's target is there already.
#[derive(Default)]
struct Program(Vec<sock_filter>);

/// The number of instructions after one.
type Label = usize;

impl Program {
    fn prepend(&mut self, code: u16, k: u32) -> Label {
        self.0.push(sock_filter { code, jt: 0, jf: 0, k });
        self.0.len() - 1
    }

    fn if_equal(&mut self, k: u32, then: Label, otherwise: Label) -> Label {
        let here = self.0.len();
        let distance = |target: Label| u8::try_from(here - 1 - target).expect("the lists are short");
        self.0.push(sock_filter { code: IF_EQUAL, jt: distance(then), jf: distance(otherwise), k });
        here
    }

    fn check(&mut self, Check { argument, mask, values }: &Check, then: Label, otherwise: Label) -> Label {
        assert!(!values.is_empty(), "a check has values");
        values.iter().fold(otherwise, |next, &value| self.if_equal(value, then, next));
        if *mask != u32::MAX {
            self.prepend(AND, *mask);
        }
        self.prepend(LOAD, ARGUMENTS + 8 * argument)
    }
}

/// A filter that allows `calls`, fails the `hidden` one as if it did not exist, and kills the process for any other.
pub fn assemble(calls: &BTreeMap<c_long, Vec<Rule>>, hidden: Option<c_long>) -> Vec<sock_filter> {
    let number = |call: c_long| u32::try_from(call).expect("it is small");
    let mut program = Program::default();
    let allow = program.prepend(RETURN, libc::SECCOMP_RET_ALLOW);
    let absent = program.prepend(RETURN, libc::SECCOMP_RET_ERRNO | libc::ENOSYS.unsigned_abs());
    let kill = program.prepend(RETURN, libc::SECCOMP_RET_KILL_PROCESS);
    let mut next_call = hidden.map_or(kill, |call| program.if_equal(number(call), absent, kill));
    for (&call, rules) in calls.iter().rev() {
        let mut try_rule = |next_rule: Label, rule: &Rule| {
            rule.iter().fold(allow, |next_check, check| program.check(check, next_check, next_rule))
        };
        let verdict = if rules.is_empty() { allow } else { rules.iter().fold(kill, &mut try_rule) };
        next_call = program.if_equal(number(call), verdict, next_call);
    }
    let first_call = program.prepend(LOAD, NUMBER);
    program.if_equal(AUDIT_ARCH_X86_64, first_call, kill);
    program.prepend(LOAD, ARCHITECTURE);
    // Linux runs a new filter for every system call number, to cache the verdicts, unless it reads more than the
    // number. Loading the instruction pointer first saves that time, which the monitor would never earn back.
    program.prepend(LOAD, INSTRUCTION_POINTER);
    program.0.reverse();
    program.0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seccomp::{Stage, allowed};

    fn run(program: &[sock_filter], architecture: u32, number: u32, arguments: [u32; 4]) -> u32 {
        let (mut next, mut value) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = program[next];
            next += 1;
            match (code, k) {
                (LOAD, NUMBER) => value = number,
                (LOAD, ARCHITECTURE) => value = architecture,
                (LOAD, INSTRUCTION_POINTER) => value = 0x1234,
                (LOAD, _) => value = arguments[(k - ARGUMENTS) as usize / 8],
                (AND, _) => value &= k,
                (IF_EQUAL, _) => next += usize::from(if value == k { jt } else { jf }),
                (RETURN, _) => return k,
                _ => panic!("unknown instruction {code}"),
            }
        }
    }

    /// Every combination of the values that `rules` name, of their neighbours, and of numbers of other calls.
    fn telling_arguments(rules: &[Rule]) -> Vec<[u32; 4]> {
        let checks = rules.iter().flatten();
        (0..4).fold(vec![[0; 4]], |all, index| {
            let named = checks.clone().filter(|check| check.argument as usize == index);
            let near = named
                .flat_map(|check| check.values.iter().flat_map(|&at| [at, at + 1, at ^ check.mask, at | !check.mask]));
            let with =
                |value| all.iter().map(move |&old| std::array::from_fn(|at| if at == index { value } else { old[at] }));
            near.chain([1, u32::MAX]).flat_map(with).collect()
        })
    }

    #[test]
    fn each_stage_allows_exactly_what_its_rules_say() {
        for stage in [Stage::Setup, Stage::Main, Stage::Vcpu, Stage::CoreScheduling] {
            let calls = allowed(stage);
            let program = assemble(&calls, Some(libc::SYS_clone3));
            // The last ones are those of the x32 ABI.
            for number in (0..600).chain(0x4000_0000..0x4000_0100) {
                let rules = calls.get(&c_long::from(number));
                for arguments in telling_arguments(rules.map_or(&[], Vec::as_slice)) {
                    let holds =
                        |check: &Check| check.values.contains(&(arguments[check.argument as usize] & check.mask));
                    let expected = match rules {
                        Some(rules) if rules.is_empty() || rules.iter().any(|rule| rule.iter().all(holds)) => {
                            libc::SECCOMP_RET_ALLOW
                        }
                        None if c_long::from(number) == libc::SYS_clone3 => libc::SECCOMP_RET_ERRNO | 38,
                        _ => libc::SECCOMP_RET_KILL_PROCESS,
                    };
                    assert_eq!(
                        run(&program, AUDIT_ARCH_X86_64, number, arguments),
                        expected,
                        "{stage:?} {number} {arguments:x?}"
                    );
                    assert_eq!(run(&program, 0x4000_0003, number, arguments), libc::SECCOMP_RET_KILL_PROCESS);
                }
            }
        }
    }
}
