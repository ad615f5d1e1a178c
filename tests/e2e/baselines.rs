//! Guests that are held to a CPU baseline.

use std::collections::BTreeSet;
use std::fs;

use cinderbox_snapshot::machine::Machine;
use cinderbox_snapshot::{STATE_FILE, read_manifest};

use crate::harness::Home;

const V2: &str = "fpu de pse tsc msr pae cx8 apic sep pge cmov pat pse36 clflush mmx fxsr sse sse2 ht syscall nx \
                  rdtscp lm pni ssse3 cx16 sse4_1 sse4_2 x2apic popcnt tsc_deadline_timer hypervisor lahf_lm arat";
const ADDED_BY_V3: &str = "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave fsgsbase xsaveopt";
/// Linux lists these by the CPU's model or by probing, and not by a bit of CPUID.
const INFERRED: &str = "3dnowprefetch constant_tsc cpuid cpuid_fault extd_apicid nopl rep_good tsc_known_freq vmmcall \
                        pti up xtopology";
const PROGRAM: &str = r#"
import time
time.sleep(0.1)
facts = {line.split(":")[0].strip(): line.split(":")[-1].strip() for line in open("/proc/cpuinfo")}
clock = open("/sys/devices/system/clocksource/clocksource0/current_clocksource").read().strip()
print(6 * 7, clock, facts["address sizes"]); print(facts["flags"])
"#;

#[track_caller]
fn assert_held_to(home: &Home, options: &[&str], features: &[&str]) {
    let output = home.run(options, &["python3", "-c", PROGRAM]).ok();
    let (facts, flags) = output.split_once('\n').unwrap();
    assert_eq!(facts, "42 kvm-clock 36 bits physical, 48 bits virtual");
    let flags = flags.split_whitespace().filter(|flag| !INFERRED.split(' ').any(|inferred| inferred == *flag));
    assert_eq!(flags.collect::<BTreeSet<_>>(), features.iter().flat_map(|list| list.split(' ')).collect());
}

#[test]
fn a_guest_has_exactly_its_levels_features_and_keeps_them_in_a_snapshot() {
    let home = Home::with_template();
    assert_held_to(&home, &["--cpu-baseline", "x86-64-v3"], &[V2, ADDED_BY_V3]);
    assert_eq!(home.templates().len(), 2);

    let guest = home.create(&["--cpu-baseline", "x86-64-v2", "--cold"]);
    guest.save("held");
    assert_eq!(guest.inspect()["cpu_baseline"], "x86-64-v2");
    assert_eq!(home.json(&["snapshot", "inspect", "held"])["cpu_baseline"], "x86-64-v2");
    let differing = home.run(&["--from", "held", "--cpu-baseline", "x86-64-v3"], &["true"]);
    differing.finish().failed("--cpu-baseline x86-64-v2", "leave out --cpu-baseline");

    // As if it came from a host with a slower TSC.
    let folder = home.root().join("snapshots/held");
    let mut manifest = read_manifest(&folder).unwrap();
    let mut machine = Machine::from_bytes(&manifest.machine).unwrap();
    machine.cpu.tsc_khz -= machine.cpu.tsc_khz / 10;
    manifest.machine = machine.to_bytes();
    fs::remove_file(folder.join(STATE_FILE)).and_then(|()| manifest.write(&folder)).unwrap();
    assert_held_to(&home, &["--from", "held", "--cpu-baseline", "x86-64-v2"], &[V2]);
}
