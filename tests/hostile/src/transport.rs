//! The MMIO registers. Any sequence of accesses leaves a state that keeps the rules, can be saved and restored, and
//! is undone by a reset.

use cinderbox_snapshot::Contents;
use cinderbox_vmm::virtio::{Block, Scratch, Transport, Vsock};
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::EventFd;

use crate::driver::{DRIVER_OK, Device, Driver, FEATURES_OK, FOUND, QUEUE_SIZE, VERSION_1};
use crate::input::Input;
use crate::rings;

pub fn transport(bytes: &[u8]) {
    let input = &mut Input(bytes);
    match input.one_in(2) {
        true => play(Vsock::new(&Default::default()).unwrap(), input),
        false => play(Block::new(Scratch::new(1 << 20, Contents::default(), tempfile::tempfile().unwrap())), input),
    }
}

fn play(device: impl Device, input: &mut Input<'_>) {
    let mut driver = Driver::untouched(device);
    let (power_on, identity) = (driver.transport.save(), constants(&driver));
    let (offered, mut steps) = (driver.offered_features(), 100);
    while input.goes_on(&mut steps) {
        let before = driver.transport.save();
        match input.below(12) {
            0 => {
                driver.configure(input.mostly(offered));
                driver.start();
            }
            1 => {
                driver.transport.read(offset(input), &mut [0; 8][..input.below(9)]);
                assert_eq!(driver.transport.save(), before, "a read changed the state");
            }
            2 => driver.transport.write(offset(input), input.bytes(8)),
            3 | 4 => move_ring(&driver, input),
            5 | 6 => drop(driver.memory.write_slice(input.bytes(16), GuestAddress(rings::address(input)))),
            7 if !rings::bounded_turn(&mut driver) => break,
            _ => {
                let value = input.pick(&[1, 0, 2, 16, FOUND, FEATURES_OK, DRIVER_OK, QUEUE_SIZE.into()]);
                driver.transport.write(offset(input), &input.mostly(value).to_le_bytes());
            }
        }
        let state = driver.transport.save();
        assert!(state.status & DRIVER_OK == 0 || state.status & FEATURES_OK != 0, "it runs without agreed features");
        let agreeable = state.driver_features & !offered == 0 && state.driver_features & VERSION_1 != 0;
        assert!(state.status & FEATURES_OK == 0 || agreeable, "it agreed to the wrong features");
        assert!(state.queues.iter().all(|queue| queue.size.is_power_of_two() && queue.size <= QUEUE_SIZE));
    }
    let [interrupt, doorbell] = [(); 2].map(|()| EventFd::new(0).unwrap());
    let clone = Transport::new(driver.device.identity(), interrupt, doorbell);
    clone.restore(&driver.transport.save()).expect("a guest cannot spoil its own snapshot");
    assert_eq!(clone.save(), driver.transport.save());

    assert_eq!(constants(&driver), identity);
    driver.set(VIRTIO_MMIO_STATUS, 0);
    assert_eq!(driver.transport.save(), power_on);
}

fn offset(input: &mut Input<'_>) -> u64 {
    let register = 4 * input.below(72) as u64;
    input.mostly(register)
}

fn move_ring(driver: &Driver<impl Device>, input: &mut Input<'_>) {
    let register = input.pick(&[VIRTIO_MMIO_QUEUE_DESC_LOW, VIRTIO_MMIO_QUEUE_AVAIL_LOW, VIRTIO_MMIO_QUEUE_USED_LOW]);
    let [low, high]: [u32; 2] = zerocopy::transmute!(rings::address(input));
    driver.set(VIRTIO_MMIO_QUEUE_READY, 0);
    driver.set(register, low);
    driver.set(register + 4, high);
    driver.set(VIRTIO_MMIO_QUEUE_READY, 1);
}

fn constants(driver: &Driver<impl Device>) -> ([u32; 3], [u8; 32]) {
    let registers = [VIRTIO_MMIO_MAGIC_VALUE, VIRTIO_MMIO_VERSION, VIRTIO_MMIO_DEVICE_ID];
    (registers.map(|register| driver.get(register)), driver.get_bytes(VIRTIO_MMIO_CONFIG))
}
