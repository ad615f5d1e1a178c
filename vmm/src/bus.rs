//! Routes a vCPU's port and memory accesses to the devices. Where there is none, reads give all ones.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::control::Event;
use crate::layout::{SERIAL_PORTS, Slot};
use crate::reclaim::{self, Reclaimer};
use crate::serial::Serial;
use crate::virtio::{Transport, read_empty_slot};
use crate::{lock, report};

/// The keyboard controller's command that resets a PC. Other people's kernels reboot with it.
const RESET: (u16, &[u8]) = (0x64, &[0xfe]);

pub struct Bus {
    pub serial: Mutex<Serial>,
    pub reclaimer: Mutex<Reclaimer>,
    /// The guest is about to sleep. The event loop looks at this after the next turn of any device.
    pub is_drowsy: AtomicBool,
    /// In the order of their slots. The slots after them are empty.
    pub transports: Vec<Transport>,
}

impl Bus {
    pub fn transport(&self, slot: Slot) -> &Transport {
        self.find(slot).expect("the slot has a device")
    }

    fn find(&self, slot: Slot) -> Option<&Transport> {
        self.transports.get(usize::from(slot.index()))
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        match (serial_register(port), data) {
            (Some(register), [byte]) => *byte = lock(&self.serial).read(register),
            (_, data) => data.fill(0xff),
        }
    }

    pub fn write_port(&self, port: u16, data: &[u8]) {
        if let (Some(register), &[byte]) = (serial_register(port), data) {
            lock(&self.serial).write(register, byte);
        } else if let (reclaim::PORT, Ok(address)) = (port, data.try_into()) {
            if lock(&self.reclaimer).serve(u32::from_le_bytes(address)) {
                self.is_drowsy.store(true, Ordering::SeqCst);
                let _ = self.transport(Slot::Image).doorbell().write(1);
            }
        } else if (port, data) == RESET {
            self.end(&Event::Reset);
        }
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        let Some((slot, offset)) = Slot::at(address) else { return data.fill(0xff) };
        match self.find(slot) {
            Some(transport) => transport.read(offset, data),
            None => read_empty_slot(offset, data),
        }
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) {
        if let Some((slot, offset)) = Slot::at(address)
            && let Some(transport) = self.find(slot)
        {
            transport.write(offset, data);
        }
    }

    /// Ends the monitor with `event`, after the guest's last words.
    pub fn end(&self, event: &Event) -> ! {
        lock(&self.serial).flush();
        report::exit(event)
    }
}

fn serial_register(port: u16) -> Option<u8> {
    SERIAL_PORTS.contains(&port).then(|| port.to_le_bytes()[0] % 8)
}
