//! Templates are built once, and again when they are not fit for use.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use cinderbox_snapshot::{STATE_FILE, Snapshot};
use rustix::process::Signal;

use crate::harness::{Call, Home, Job, wait_until};

/// Prints what tells one boot from another: where the kernel happened to put the agent's stack.
fn identify_boot(home: &Home) -> Call {
    home.run(&[], &["grep", "stack", "/proc/1/maps"])
}

fn only_template(home: &Home) -> PathBuf {
    let [template] = home.templates().try_into().expect("there is one template");
    template
}

fn first_layer(home: &Home) -> PathBuf {
    let template = only_template(home);
    template.join(Snapshot::open(&template).unwrap().manifest.layers[0].id.file_name())
}

fn assert_rebuilt_after(damage: impl FnOnce(&Home)) {
    let home = Home::with_template();
    let before = identify_boot(&home).ok();
    damage(&home);
    assert_ne!(identify_boot(&home).ok(), before);
    Snapshot::open(&only_template(&home)).unwrap().verify().unwrap();
}

#[test]
fn concurrent_first_runs_build_one_template() {
    let home = Home::without_templates();
    let jobs: Vec<Job> = (0..4).map(|_| identify_boot(&home).spawn()).collect();
    let boots: Vec<String> = jobs.into_iter().map(|mut job| job.finish().ok()).collect();
    assert_eq!(boots, vec![identify_boot(&home).ok(); 4]);
    assert_eq!(home.templates().len(), 1);
}

#[test]
fn a_template_with_damaged_state_is_rebuilt() {
    assert_rebuilt_after(|home| {
        let path = only_template(home).join(STATE_FILE);
        let state = fs::read(&path).unwrap();
        let middle = state.len() / 2;
        home.detach(&path).write_all_at(&[state[middle] ^ 1], middle as u64).unwrap();
    });
}

#[test]
#[ignore = "slow: scripts/soak runs it"]
fn a_template_with_a_short_layer_is_rebuilt() {
    assert_rebuilt_after(|home| {
        let layer = home.detach(&first_layer(home));
        layer.set_len(layer.metadata().unwrap().len() - 4096).unwrap();
    });
}

#[test]
fn the_next_run_clears_away_a_build_that_was_killed() {
    let home = Home::without_templates();
    let unfinished = || fs::read_dir(home.root().join("tmp")).unwrap().count();
    let mut job = home.run(&[], &["true"]).spawn();
    wait_until("the template's guest boots", || job.processes().len() > 1);
    job.signal(Signal::KILL);
    job.wait();
    home.wait_until_no_process_remains();
    assert_eq!((home.templates().len(), unfinished()), (0, 1));
    home.run(&[], &["true"]).ok();
    assert_eq!((home.templates().len(), unfinished()), (1, 0));
}

#[test]
fn another_kernel_does_not_get_the_default_kernels_template() {
    let home = Home::with_template();
    home.run(&["--kernel", home.image().to_str().unwrap()], &["true"]).finish().failed("cannot boot", "--kernel");
}

#[test]
fn the_time_limit_does_not_count_the_build() {
    let home = Home::with_template();
    let template = only_template(&home);
    // As if another process were building it.
    let lock = fs::File::create(template.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    let aside = home.root().join("aside");
    fs::rename(&template, &aside).unwrap();
    let mut job = home.run(&["--timeout", "8s"], &["true"]).spawn();
    std::thread::sleep(std::time::Duration::from_secs(9));
    fs::rename(&aside, &template).unwrap();
    lock.unlock().unwrap();
    job.finish().ok();
}

#[test]
fn python_starts_without_reading_the_image() {
    let script = "read -a before < /sys/block/vda/stat; python3 -c 'print()'
        read -a after < /sys/block/vda/stat; echo $((after[0] - before[0])) reads";
    assert_eq!(Home::shared().sh(&[], script).ok(), "\n0 reads\n");
}
