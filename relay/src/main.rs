//! The relay as a program of its own, which the sandbox library carries and starts.

fn main() -> std::io::Result<()> {
    cinderbox_vmm::detach(c"cinderbox-relay");
    cinderbox_relay::serve()
}
