//! The serial port. It only carries the guest's console out.

use std::io::{self, Write};

use vm_superio::Trigger;
use vm_superio::serial::{NoEvents, SerialState};
use vmm_sys_util::eventfd::EventFd;

use crate::control::Event;
use crate::error::{Cause, Context, Result};
use crate::report;

pub struct Serial(vm_superio::Serial<Interrupt, NoEvents, Lines>);

impl Serial {
    pub fn new(interrupt: EventFd) -> Self {
        Self(vm_superio::Serial::new(Interrupt(interrupt), Lines::default()))
    }

    /// Raises the interrupt again if one was pending.
    pub fn restore(interrupt: EventFd, registers: [u8; 9]) -> Result<Self> {
        let mut state = SerialState::default();
        fields(&mut state).into_iter().zip(registers).for_each(|(field, value)| *field = value);
        let serial = vm_superio::Serial::from_state(&state, Interrupt(interrupt), NoEvents, Lines::default());
        serial.map(Self).blame(Cause::State, "restore the serial port")
    }

    pub fn save(&self) -> [u8; 9] {
        fields(&mut self.0.state()).map(|field| *field)
    }

    pub fn read(&mut self, register: u8) -> u8 {
        self.0.read(register)
    }

    pub fn write(&mut self, register: u8, value: u8) {
        if let Err(error) = self.0.write(register, value) {
            log::warn!("serial port: {error}");
        }
    }

    /// Sends a line that has not ended.
    pub fn flush(&mut self) {
        self.0.writer_mut().send();
    }
}

fn fields(state: &mut SerialState) -> [&mut u8; 9] {
    [
        &mut state.baud_divisor_low,
        &mut state.baud_divisor_high,
        &mut state.interrupt_enable,
        &mut state.interrupt_identification,
        &mut state.line_control,
        &mut state.line_status,
        &mut state.modem_control,
        &mut state.modem_status,
        &mut state.scratch,
    ]
}

struct Interrupt(EventFd);

impl Trigger for Interrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

/// Gathers bytes into lines, so that the supervisor does not wake for each.
#[derive(Default)]
struct Lines(Vec<u8>);

impl Lines {
    const LONGEST: usize = 256;

    fn send(&mut self) {
        if !self.0.is_empty() {
            report::send(&Event::Console(std::mem::take(&mut self.0).into()));
        }
    }
}

impl Write for Lines {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.extend_from_slice(bytes);
        if bytes.contains(&b'\n') || self.0.len() >= Self::LONGEST {
            self.send();
        }
        Ok(bytes.len())
    }

    /// The port calls this after every byte.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
