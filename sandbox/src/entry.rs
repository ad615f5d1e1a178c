//! Takes the calling program over before its `main`, if it was started as a supervisor or inside an emulated host.

use std::ffi::{CStr, c_char, c_int};

use crate::{emulated, supervisor};

/// glibc calls each entry of this section with the program's arguments.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn(c_int, *const *const c_char) = take_over;

extern "C" fn take_over(count: c_int, arguments: *const *const c_char) {
    if count != 1 {
        return;
    }
    // SAFETY: the first of `count` arguments is a C string that lives as long as the process.
    let role = unsafe { CStr::from_ptr(*arguments) };
    if role.to_str() == Ok(supervisor::wire::PROGRAM_NAME) {
        cinderbox_vmm::detach(role);
        supervisor::main()
    }
    if role.to_str() == Ok(emulated::inside::PROGRAM) {
        emulated::inside::main()
    }
}
