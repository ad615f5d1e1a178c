//! The snapshot's decoders. What they accept is safe to use, and memory follows the real length, not a claimed one.

mod changes;

use cinderbox_snapshot::machine::{self as saved, CpuModel, CpuidLeaf, DEVICE_LAYOUT, Machine, Msr, Vcpu};
use cinderbox_snapshot::{
    ARCHITECTURE, Error, Extent, Guest, Image, Layer, LayerId, Manifest, Mount, PAGE, Shape, Space, Table, WorkingSet,
};
use cinderbox_vmm::virtio::Vsock;

use crate::driver::{Driver, Part, VERSION_1};
use crate::input::Input;
use crate::{heap, rings};

pub fn snapshot(bytes: &[u8]) {
    let input = &mut Input(bytes);
    match input.below(3) {
        0 => manifest(input),
        1 => machine(input),
        _ => changes::changes(input),
    }
}

fn heap_for(bytes: &[u8]) -> usize {
    4096 + 100 * bytes.len()
}

fn manifest(input: &mut Input<'_>) {
    let mut body = minicbor::to_vec(any_manifest(input)).unwrap();
    input.damage(&mut body);
    let fields = [1, body.len().try_into().unwrap(), crc32fast::hash(&body)].map(u32::to_le_bytes);
    let mut state = [b"CINDSNAP", fields.as_flattened(), &body].concat();
    let is_sealed = !(input.one_in(8) && input.damage(&mut state));
    let manifest = match heap::within(heap_for(&state), || Manifest::read_from(&mut &state[..])) {
        Ok(manifest) => manifest,
        Err(error) => return assert!(!is_sealed || matches!(error, Error::Malformed(_)), "{error}"),
    };
    assert_eq!(Manifest::from_bytes(&manifest.to_bytes()).unwrap(), manifest);
    let Shape { cpus, memory, disk } = manifest.shape;
    assert!(Shape::CPUS.contains(&cpus) && Shape::MEMORY.contains(&memory) && Shape::DISK.contains(&disk));
    for (space, table) in [(Space::Memory, &manifest.memory), (Space::Disk, &manifest.disk)] {
        let mut reached = 0;
        for piece in table.pieces(0..u64::MAX) {
            assert!(piece.pages.start == reached && piece.pages.end > reached, "pieces overlap or leave a gap");
            reached = piece.pages.end;
            let Some((id, offset)) = piece.source else { continue };
            let layer = manifest.layers.iter().find(|layer| layer.id == id).expect("the layer is listed");
            assert!(reached <= manifest.shape.pages(space) && offset + piece.page_count() <= layer.pages);
        }
    }
    assert!(manifest.layers.iter().all(|layer| layer.pages <= (memory + disk) / PAGE));
    let mut runs = manifest.guest.working_sets.iter().flat_map(|set| set.read.iter().chain(set.written.iter()));
    assert!(runs.all(|run| run.end <= memory / PAGE));
}

fn any_manifest(input: &mut Input<'_>) -> Manifest {
    let runs = |input: &mut Input<'_>| {
        let mut start = 0;
        input.list(2, |input| {
            start += input.below(8) as u64 + 3;
            (input.mostly(start), input.mostly(4u64))
        })
    };
    let table = |input: &mut Input<'_>| -> Table {
        let runs = runs(input).into_iter();
        let extent = |(start, len)| Extent { start, len, layer: LayerId(input.mostly(0)), offset: input.mostly(4) };
        minicbor::decode(&minicbor::to_vec(Vec::from_iter(runs.map(extent))).unwrap()).unwrap()
    };
    let layer = |id, input: &mut Input<'_>| Layer { id: LayerId(input.mostly(id)), pages: input.mostly(8), crc32: 0 };
    let set = |input: &mut Input<'_>| {
        let range = |(start, len): (u64, u64)| start..start.saturating_add(len);
        let [read, written] = [(); 2].map(|()| runs(input).into_iter().map(range).collect());
        WorkingSet { program: "sh".into(), read, written }
    };
    let image = Image { env: vec!["A=b".into()], user: Some("u".into()), len: input.number(), ..Image::default() };
    let mount = Mount { image: "data".into(), len: input.number(), crc32: 0, path: "/data".into(), digest: None };
    let mounts = input.one_in(4).then(|| vec![mount; input.below(10)]);
    Manifest {
        shape: Shape { cpus: input.mostly(1), memory: input.mostly(64 << 20), disk: input.mostly(16 << 20) },
        layers: (0..input.pick(&[1, 1, 2, 3, 0, 65])).map(|id| layer(id, input)).collect(),
        memory: table(input),
        disk: table(input),
        machine: input.bytes(4).to_vec().into(),
        guest: Guest {
            image,
            protocol: 1,
            working_sets: input.list(1, set),
            cpu_baseline: None,
            has_workspace: None,
            mounts,
        },
        saved_at: input.number(),
        added_pages: input.mostly(8),
        architecture: input.pick(&[Some(ARCHITECTURE), Some(ARCHITECTURE), None, Some("arm")]).map(Into::into),
    }
}

/// The devices' part of the state goes on into a device. The rest is for KVM to check.
fn machine(input: &mut Input<'_>) {
    let mut driver = Driver::new(Vsock::new(&Default::default()).unwrap());
    let mut bytes = any_machine(driver.transport.save(), input).to_bytes().to_vec();
    input.damage(&mut bytes);
    let Ok(machine) = heap::within(heap_for(&bytes), || Machine::from_bytes(&bytes)) else { return };
    assert_eq!(Machine::from_bytes(&machine.to_bytes()).unwrap(), machine);

    driver.device = Vsock::new(&machine.vsock).unwrap();
    let (_host, socket) = std::os::unix::net::UnixStream::pair().unwrap();
    driver.device.connect(1024, socket.into()).unwrap();
    driver.add(0, &[Part::Writable(100)]);
    driver.add(1, &[Part::Readable(&[0; 44])]);
    if driver.transport.restore(&machine.transports[2]).is_ok() {
        assert_eq!(driver.transport.save(), machine.transports[2]);
        rings::bounded_turn(&mut driver);
    }
}

fn any_machine(running: saved::Transport, input: &mut Input<'_>) -> Machine {
    let mut forged = saved::Transport {
        status: input.mostly(running.status),
        driver_features: input.pick(&[running.driver_features, running.driver_features, VERSION_1, u64::MAX]),
        queue_select: input.mostly(0),
        interrupt_status: input.mostly(0),
        ..running
    };
    for queue in &mut forged.queues[..2] {
        for ring in [&mut queue.descriptors, &mut queue.available, &mut queue.used] {
            *ring = if input.one_in(8) { rings::address(input) } else { *ring };
        }
        (queue.size, queue.next_available, queue.next_used) = (input.mostly(256), input.mostly(0), input.mostly(0));
    }
    let (msrs, bytes) = (vec![Msr { index: 1, value: 2 }], || vec![0].into());
    let cpuid = vec![CpuidLeaf { function: 7, index: Some(0), registers: [0; 4] }];
    let [regs, sregs, xcrs, xsave, debug_regs, lapic, events] = std::array::from_fn(|_| bytes());
    Machine {
        device_layout: input.mostly(DEVICE_LAYOUT),
        cpu: CpuModel { cpuid, feature_msrs: msrs.clone(), tsc_khz: 1 },
        vcpus: vec![Vcpu {
            regs,
            sregs,
            xcrs,
            xsave,
            debug_regs,
            lapic,
            events,
            mp_state: 0,
            msrs,
            tsc: 0,
            tsc_deadline: 0,
        }],
        irqchips: std::array::from_fn(|_| bytes()),
        clock_ns: 0,
        serial: [0; 9],
        transports: vec![forged; input.pick(&[3, 3, 3, 4, 11, 2, 12])],
        vsock: saved::Vsock { next_port: input.number(), connections: input.list(2, |it| (it.number(), it.number())) },
    }
}
