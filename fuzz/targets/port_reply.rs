#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| cinderbox_hostile::port_reply(bytes));
