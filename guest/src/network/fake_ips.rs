//! The addresses that stand for names. They come from 198.18.0.0/15, which no public host has.

use std::collections::VecDeque;
use std::net::Ipv4Addr;

const FIRST: u32 = Ipv4Addr::new(198, 18, 0, 1).to_bits();
const COUNT: u32 = super::OWN_ADDRESS.to_bits() - FIRST;
const MAX_NAMES: usize = 4096;

#[derive(Default)]
pub struct FakeIps {
    /// The one that was looked up longest ago comes first.
    names: VecDeque<(Ipv4Addr, String)>,
    /// Addresses are given out in turn, so that one whose name was forgotten stays unused for long.
    next: u32,
}

impl FakeIps {
    pub fn address_for(&mut self, name: &str) -> Ipv4Addr {
        let known = self.names.iter().rposition(|(_, known)| known == name).and_then(|at| self.names.remove(at));
        let (address, name) = known.unwrap_or_else(|| (self.unused(), name.into()));
        if self.names.len() == MAX_NAMES {
            self.names.pop_front();
        }
        self.names.push_back((address, name));
        address
    }

    pub fn name_of(&self, address: Ipv4Addr) -> Option<&str> {
        self.names.iter().rfind(|(known, _)| *known == address).map(|(_, name)| name.as_str())
    }

    fn unused(&mut self) -> Ipv4Addr {
        loop {
            let address = Ipv4Addr::from_bits(FIRST + self.next);
            self.next = (self.next + 1) % COUNT;
            if self.name_of(address).is_none() {
                return address;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_in_use_keeps_its_address_while_others_are_forgotten() {
        let mut table = FakeIps::default();
        let (kept, forgotten) = (table.address_for("kept"), table.address_for("forgotten"));
        table.next = COUNT - 5;
        for number in 0..MAX_NAMES {
            assert_ne!(table.address_for(&format!("n{number}")), kept);
            assert_eq!(table.address_for("kept"), kept);
        }
        assert_eq!((table.name_of(kept), table.name_of(forgotten)), (Some("kept"), None));
        assert_eq!(table.names.len(), MAX_NAMES);
    }
}
