//! The monitor as a program of its own, which the sandbox library carries and starts.

// Rust's own entry point reads /proc/self/maps and sets up a signal stack, which every start would wait for.
#![no_main]

#[unsafe(no_mangle)]
extern "C" fn main() -> ! {
    cinderbox_vmm::detach(c"cinderbox-monitor");
    cinderbox_vmm::main()
}
