//! The MMIO registers, and their save and restore.

use cinderbox_snapshot::machine as saved;
use cinderbox_vmm::Cause;
use proptest::prelude::*;
use virtio_bindings::virtio_mmio::*;

use crate::block::blank;
use crate::driver::*;
use crate::queues::add_flush;
use crate::seeded;

#[test]
fn a_device_identifies_itself_as_modern_virtio() {
    let driver = Driver::untouched(blank());
    assert_eq!(&driver.get_bytes(VIRTIO_MMIO_MAGIC_VALUE), b"virt");
    assert_eq!([VIRTIO_MMIO_VERSION, VIRTIO_MMIO_DEVICE_ID].map(|register| driver.get(register)), [2, 2]);
    assert_ne!(driver.offered_features() & VERSION_1, 0);
}

#[test]
fn a_shared_memory_region_reads_as_absent() {
    let driver = Driver::untouched(blank());
    for register in (VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH).step_by(4) {
        assert_eq!(driver.get(register), u32::MAX, "{register:#x}");
    }
}

#[test]
fn legacy_or_unoffered_features_keep_the_device_from_starting() {
    for features in [0, EVENT_IDX, VERSION_1 | 1 << 34] {
        let mut driver = Driver::untouched(blank());
        driver.configure(features);
        driver.start();
        assert_eq!(driver.get(VIRTIO_MMIO_STATUS), FOUND, "{features:#x}");
    }
}

#[test]
fn accepted_features_and_ready_queues_cannot_be_changed() {
    let driver = Driver::new(blank());
    let before = driver.transport.save();
    for register in [VIRTIO_MMIO_DRIVER_FEATURES, VIRTIO_MMIO_QUEUE_NUM, VIRTIO_MMIO_QUEUE_DESC_LOW] {
        driver.set(register, 16);
    }
    assert_eq!(driver.transport.save(), before);
}

#[test]
fn a_register_takes_only_accesses_of_four_bytes() {
    let driver = Driver::new(blank());
    for len in [0, 1, 2, 8] {
        driver.transport.write(VIRTIO_MMIO_STATUS.into(), &vec![0; len]);
    }
    assert_eq!(driver.get(VIRTIO_MMIO_STATUS), FOUND | FEATURES_OK | DRIVER_OK);
    assert_eq!(driver.get_bytes(VIRTIO_MMIO_STATUS), [0; 2]);
}

#[test]
fn reads_past_the_configuration_give_zeros() {
    assert_eq!(Driver::new(blank()).get_bytes(VIRTIO_MMIO_CONFIG + 14), [0; 8]);
}

#[test]
fn a_request_waits_until_the_driver_is_ready() {
    let mut driver = Driver::untouched(blank());
    driver.configure(VERSION_1);
    add_flush(&mut driver);
    driver.run().unwrap();
    assert!(driver.take(0).is_none());
    driver.start();
    driver.run().unwrap();
    assert!(driver.take(0).is_some());
}

#[test]
fn a_reset_returns_to_the_state_at_power_on() {
    let mut driver = Driver::new(blank());
    add_flush(&mut driver);
    driver.run().unwrap();
    driver.set(VIRTIO_MMIO_STATUS, 0);
    assert_eq!(driver.transport.save(), Driver::untouched(blank()).transport.save());
}

#[test]
fn a_request_queued_at_the_save_is_served_once_after_the_restore() {
    let mut driver = Driver::new(blank());
    add_flush(&mut driver);
    driver.run().unwrap();
    add_flush(&mut driver);
    let state = driver.transport.save();
    let mut driver = driver.restored(blank(), &state);
    driver.run().unwrap();
    assert_eq!(std::iter::from_fn(|| driver.take(0)).count(), 2);
}

#[test]
fn a_restore_raises_an_interrupt_again_unless_it_was_acknowledged() {
    for acknowledged in [false, true] {
        let mut driver = Driver::new(blank());
        add_flush(&mut driver);
        driver.run().unwrap();
        driver.set(VIRTIO_MMIO_INTERRUPT_ACK, acknowledged.into());
        let state = driver.transport.save();
        assert_eq!(driver.restored(blank(), &state).interrupted(), !acknowledged);
    }
}

#[test]
fn impossible_saved_state_is_refused() {
    let forgeries: [fn(&mut saved::Transport); 7] = [
        |state| state.queues.clear(),
        |state| state.queues.push(state.queues[0]),
        |state| state.driver_features |= 1 << 34,
        |state| state.queues[0].size = 0,
        |state| state.queues[0].size = 3,
        |state| state.queues[0].size = 512,
        |state| state.queues[0].descriptors += 1,
    ];
    for forge in forgeries {
        let mut state = Driver::new(blank()).transport.save();
        forge(&mut state);
        let result = Driver::untouched(blank()).transport.restore(&state);
        assert_eq!(result.map_err(|error| error.cause), Err(Cause::State), "{state:?}");
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    /// Otherwise a guest could make a snapshot that never restores.
    #[test]
    fn whatever_a_driver_writes_can_be_saved_and_restored(
        writes in prop::collection::vec((0..0x2cu32, prop_oneof![0..2u32, 0..17u32, any::<u32>()]), 0..80),
    ) {
        let mut driver = Driver::new(blank());
        for (register, value) in writes {
            driver.set(4 * register, value);
            // A violation is as good an outcome as any here.
            let _ = driver.run();
        }
        let state = driver.transport.save();
        prop_assert_eq!(driver.restored(blank(), &state).transport.save(), state);
    }
}
