//! Waits in the host's kernel that every start would pay for.

use std::fs::File;
use std::ops::Range;
use std::time::Duration;

use cinderbox_vmm::probe::{self, Step};

use crate::base::{Error, ErrorKind};
use crate::types::{Check, Verdict};
use crate::vm::host::setting;

/// A grace period of RCU takes at least a few ticks, and nothing else here waits for long.
const STALL: Duration = Duration::from_millis(2);

/// A step of the start, and the kernels in which it is known to stall. docs/hosts.md has the causes.
struct Known {
    name: &'static str,
    what: &'static str,
    kernels: Range<(u32, u32)>,
    remedy: &'static str,
}

const STEPS: [Known; 2] = [
    Known {
        name: "vm",
        what: "a VM",
        kernels: (6, 0)..(6, 12),
        remedy: "use Linux 6.12 or later, or run `sudo mount -o remount,favordynmods /sys/fs/cgroup`\n\
                 or, on a CPU without the flaw iTLB multihit, boot with kvm.nx_huge_pages=never",
    },
    Known {
        name: "vcpu",
        what: "a vCPU",
        kernels: (6, 18)..(u32::MAX, 0),
        remedy: "use a Linux before 6.18, or boot with kvm_intel.flexpriority=0 or kvm_amd.avic=0",
    },
];

pub fn check(kvm: File) -> Vec<Check> {
    let release = setting("/proc/sys/kernel/osrelease");
    match probe::time_creation(kvm) {
        Ok(steps) => STEPS.iter().zip(steps).map(|(known, step)| judge(known, step, &release)).collect(),
        Err(error) => {
            let remedy = "see `dmesg`; another hypervisor, such as VirtualBox, may hold the CPU's virtualization";
            vec![Check::new("vm", Verdict::Failure, Err(Error::new(ErrorKind::Host, error, remedy)))]
        }
    }
}

fn judge(known: &Known, Step { time, waited }: Step, release: &str) -> Check {
    let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
    let remedy = match known.kernels.contains(&(numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))) {
        true => known.remedy,
        false => "no cause is known for this kernel; try again when the host is idle",
    };
    let found = format!("creating {} takes {time:.1?}", known.what);
    let stall = Error::new(ErrorKind::Host, format!("{found}, and {waited:.1?} of that is waiting"), remedy);
    Check::new(known.name, Verdict::Warning, if waited < STALL.max(time / 2) { Ok(found) } else { Err(stall) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_wait_is_a_stall_and_gets_the_remedy_of_its_own_kernel() {
        let after = |waited, release| {
            judge(&STEPS[0], Step { time: Duration::from_millis(10), waited: Duration::from_millis(waited) }, release)
        };
        assert_eq!([3, 9].map(|waited| after(waited, "6.1.0-59").verdict), [Verdict::Ok, Verdict::Warning]);
        let has_remedy = |release| after(9, release).detail.contains("favordynmods");
        assert_eq!(["5.10.0-32", "6.1.0-59", "6.11-rc1", "6.12.5"].map(has_remedy), [false, true, true, false]);
    }
}
