//! Routes a vCPU's port and memory accesses to the devices. Where there is none, reads give all ones.

use std::sync::Mutex;

use crate::control::Event;
use crate::layout::{SERIAL_PORTS, Slot};
use crate::serial::Serial;
use crate::virtio::Transport;
use crate::{lock, report};

/// The keyboard controller's command that resets a PC. Other people's kernels reboot with it.
const RESET: (u16, &[u8]) = (0x64, &[0xfe]);

pub struct Bus {
    pub serial: Mutex<Serial>,
    pub transports: [Transport; 3],
}

impl Bus {
    pub fn transport(&self, slot: Slot) -> &Transport {
        &self.transports[slot as usize]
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
        } else if (port, data) == RESET {
            self.end(&Event::Reset);
        }
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        match Slot::at(address) {
            Some((slot, offset)) => self.transport(slot).read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) {
        if let Some((slot, offset)) = Slot::at(address) {
            self.transport(slot).write(offset, data);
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
