//! Firecracker's side of a sample: our kernel, image, agent and warm-up under its monitor, with this process as client.

mod machine;

use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use cinderbox_sandbox::testing::bench::{self, BenchStore};
use cinderbox_sandbox::{Command, Input, Result};
use rustix::fs::SeekFrom;
use serde_json::json;

pub use self::machine::Machine;
use self::machine::{API, SCRATCH, VSOCK};
use crate::results::{Part, Profile, milliseconds};
use crate::workload::{self, Caller, Finished, MEMORY_MIB, Output, Ready, Size, Start, Workload, now, own_cpu};
use crate::{Context, failure, host};

const CONFIGURATION: &str = "config.json";
const STATE: &str = "state";
const MEMORY: &str = "memory";

pub struct Firecracker {
    pub version: String,
    /// Whether the host has a pool of huge pages for it, which its manual advises for fast boots.
    pub huge_pages: bool,
    binary: PathBuf,
    initramfs: PathBuf,
    folders: AtomicU32,
}

#[derive(Clone, Copy)]
pub enum Snapshot {
    Full,
    /// Only the pages that the guest has touched. Its manual calls this a developer preview.
    Diff,
}

impl Firecracker {
    /// Copies the binary into the benchmark's store, so that it is read from where our files are, and builds its template.
    pub fn install(bench_store: &BenchStore, original: &Path) -> Result<Self> {
        let [binary, initramfs] = ["firecracker", "initramfs"].map(|name| bench_store.folder().join(name));
        fs::copy(original, &binary).to(&format!("copy {}", original.display()))?;
        fs::write(&initramfs, bench::INITRAMFS.bytes).to("write the initramfs")?;
        let answer = std::process::Command::new(&binary).arg("--version").output();
        let answer = answer.to(&format!("run {}", original.display()))?.stdout;
        let version = cinderbox_sandbox::printable(&answer).lines().next().unwrap_or_default().to_owned();
        if !version.starts_with("Firecracker") {
            return Err(failure(format!("{} is not Firecracker", original.display()), "check the path"));
        }
        let huge_pages = host::free_huge_pages() >= MEMORY_MIB << 20;
        let this = Self { version, huge_pages, binary, initramfs, folders: AtomicU32::new(0) };
        this.keep(this.template(bench_store, Size::STANDARD)?, &Start::Restored)?;
        Ok(this)
    }

    /// Makes `machine` the snapshot from which `start` restores.
    pub fn keep(&self, mut machine: Machine<'_>, start: &Start) -> Result<()> {
        // A booted guest's first diff snapshot is complete, with holes where a full one would write 2 GiB of zeros.
        save(&mut machine, if matches!(start, Start::Large) { Snapshot::Diff } else { Snapshot::Full })?;
        fs::rename(&machine.folder, self.snapshot(start)).to("keep Firecracker's snapshot")
    }

    /// The folder of the snapshot for `start`, which also has the scratch disk of that moment.
    pub fn snapshot(&self, start: &Start) -> PathBuf {
        let name = match start {
            Start::Saved(name) => name,
            Start::Large => "large",
            _ => "template",
        };
        self.binary.with_file_name(format!("firecracker-{name}"))
    }

    /// A whole run of `workload`. The process is killed once the clock has stopped, as our monitor is.
    pub fn run<'a>(&'a self, bench_store: &'a BenchStore, workload: &Workload, profiled: bool) -> Result<Ready<'a>> {
        let (start, cold) = (workload.start.clone(), matches!(workload.start, Start::Cold));
        let mut machine = if cold { self.blank(bench_store, Size::STANDARD, false)? } else { self.vacant(&start)? };
        let client = Client::new(workload)?;
        Ok(Box::new(move || {
            let (cpu, began) = (own_cpu(), now());
            let mut ends = Vec::new();
            if cold {
                machine.spawn(&["--no-api", "--config-file", CONFIGURATION])?;
                machine.wait_for_agent()?;
            } else {
                ends.extend(self.restore(&mut machine, &start)?);
            }
            let (started, Output { ended, tail: output, .. }) = client.run(bench_store, &machine)?;
            let own_cpu = own_cpu() - cpu;
            ends.extend([("guest", started), ("command", ended)]);
            let profile = profiled.then(|| Profile {
                phases: Part::between(milliseconds(began), ends.iter().map(|&(name, end)| (name, milliseconds(end)))),
                steps: Vec::new(),
                vm_exits: machine.counter("exits"),
                guest_page_faults: machine.counter("pf_taken"),
            });
            machine.kill();
            Ok(Finished { began, ended, own_cpu, profile, output, remains: Some(machine) })
        }))
    }

    /// A guest that is in the state in which our template is saved.
    pub fn template(&self, bench_store: &BenchStore, size: Size) -> Result<Machine<'_>> {
        let machine = self.warmed(bench_store, size)?;
        if !bench::settle(machine.connect_to_agent()?) {
            return Err(machine.explain(crate::failure("the guest's agent did not answer", "")));
        }
        std::thread::sleep(bench::SETTLING_TIME);
        Ok(machine)
    }

    /// A guest that has booted and run what a template runs.
    pub fn warmed(&self, bench_store: &BenchStore, size: Size) -> Result<Machine<'_>> {
        let mut machine = self.blank(bench_store, size, true)?;
        machine.spawn(&["--api-sock", API, "--config-file", CONFIGURATION])?;
        machine.wait_for_api()?;
        machine.wait_for_agent()?;
        for command in bench::warm_up() {
            let process = bench_store.start(machine.connect_to_agent()?, true, &command);
            process.map_err(|error| machine.explain(error))?.output()?;
        }
        std::thread::sleep(bench::SETTLING_TIME);
        Ok(machine)
    }

    /// A folder from which to restore, with its own copy of the scratch disk.
    pub fn vacant(&self, start: &Start) -> Result<Machine<'_>> {
        self.machine(|folder| copy_sparse(&self.snapshot(start).join(SCRATCH), &folder.join(SCRATCH)))
    }

    /// Restores the template into a [vacant](Self::vacant) machine, runs `workload` there, and leaves it running.
    pub fn revive(&self, bench_store: &BenchStore, machine: &mut Machine<'_>, workload: &Workload) -> Result<()> {
        self.restore(machine, &Start::Restored)?;
        Client::new(workload)?.run(bench_store, machine).map(drop)
    }

    /// Returns the phases, with their ends.
    pub fn restore(&self, machine: &mut Machine<'_>, start: &Start) -> Result<[(&'static str, Duration); 2]> {
        machine.spawn(&["--api-sock", API])?;
        machine.wait_for_api()?;
        let listening = now();
        let [state, memory] = [STATE, MEMORY].map(|name| self.snapshot(start).join(name).display().to_string());
        let backend = json!({"backend_type": "File", "backend_path": memory});
        let load = json!({"snapshot_path": state, "mem_backend": backend, "resume_vm": true});
        machine.request("PUT /snapshot/load", &load)?;
        Ok([("start", listening), ("monitor", now())])
    }

    /// A folder from which to boot, with an empty scratch disk.
    fn blank(&self, bench_store: &BenchStore, size: Size, for_snapshot: bool) -> Result<Machine<'_>> {
        let [kernel, initramfs, image] =
            [&bench_store.kernel, &self.initramfs, &bench_store.image].map(|path| path.to_string_lossy());
        let pages = if self.huge_pages && !for_snapshot { "2M" } else { "None" };
        let configuration = json!({
            "boot-source": {"kernel_image_path": kernel, "initrd_path": initramfs, "boot_args": bench::command_line(for_snapshot)},
            "machine-config": {"vcpu_count": size.cpus, "mem_size_mib": size.memory_mib, "huge_pages": pages},
            "drives": [
                {"drive_id": "image", "path_on_host": image, "is_root_device": false, "is_read_only": true},
                {"drive_id": "scratch", "path_on_host": SCRATCH, "is_root_device": false, "is_read_only": false},
            ],
            "vsock": {"guest_cid": 3, "uds_path": VSOCK},
        });
        self.machine(|folder| {
            File::create(folder.join(SCRATCH))?.set_len(bench_store.disk_size)?;
            fs::write(folder.join(CONFIGURATION), configuration.to_string())
        })
    }

    fn machine(&self, furnish: impl Fn(&Path) -> io::Result<()>) -> Result<Machine<'_>> {
        let name = format!("firecracker-{}", self.folders.fetch_add(1, Ordering::Relaxed));
        Machine::prepare(&self.binary, self.binary.with_file_name(name), furnish)
    }
}

/// Pauses the guest, and saves it durably in its folder.
pub fn save(machine: &mut Machine<'_>, kind: Snapshot) -> Result<()> {
    let kind = match kind {
        Snapshot::Full => "Full",
        Snapshot::Diff => "Diff",
    };
    machine.request("PATCH /vm", &json!({"state": "Paused"}))?;
    machine.request(
        "PUT /snapshot/create",
        &json!({"snapshot_type": kind, "snapshot_path": STATE, "mem_file_path": MEMORY}),
    )
}

pub fn resume(machine: &mut Machine<'_>) -> Result<()> {
    machine.request("PATCH /vm", &json!({"state": "Resumed"}))
}

/// Does for a guest of Firecracker what our command line does: it joins a command's streams to pipes.
struct Client {
    command: Command,
    caller: Caller,
    streams: workload::Streams,
}

impl Client {
    fn new(workload: &Workload) -> Result<Self> {
        let (caller, streams) = Caller::new(workload)?;
        let mut command = Command::new(&workload.argv);
        command.stdin = streams.input.is_some();
        Ok(Self { command, caller, streams })
    }

    /// Returns when the command started, and its output.
    fn run(self, bench_store: &BenchStore, machine: &Machine<'_>) -> Result<(Duration, Output)> {
        let Self { command, caller, streams: workload::Streams { input, output } } = self;
        let mut process =
            bench_store.start(machine.connect_to_agent()?, true, &command).map_err(|error| machine.explain(error))?;
        let started = now();
        input.zip(process.take_input()).map(|(from, to)| workload::spawn(|| forward(from, to))).transpose()?;
        let report = process.wait(&mut &output, &mut &output);
        drop(output);
        if let Some(message) = report.message {
            return Err(machine.explain(message));
        }
        Ok((started, caller.finish("the command under Firecracker", report.status.into())?))
    }
}

fn forward(mut from: PipeReader, mut to: Input) {
    let mut buffer = vec![0; 256 << 10];
    while from.read(&mut buffer).is_ok_and(|len| len > 0 && to.write_all(&buffer[..len]).is_ok()) {}
}

fn copy_sparse(from: &Path, to: &Path) -> io::Result<()> {
    let (from, mut to) = (File::open(from)?, File::create_new(to)?);
    to.set_len(from.metadata()?.len())?;
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(&from, SeekFrom::Data(end)) {
            Err(rustix::io::Errno::NXIO) => return Ok(()),
            other => other?,
        };
        end = rustix::fs::seek(&from, SeekFrom::Hole(start))?;
        (&from).seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut (&from).take(end - start), &mut to)?;
    }
}
