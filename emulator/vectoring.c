// Preloaded into QEMU, so that an exit tells of an event only if it cut that event's delivery short.
//
// When QEMU has delivered one of a guest's own exceptions, it clears only the valid bit of what becomes the next exit's
// EXITINTINFO. Newer KVM tests the type in that field without the bit. If the exit is for a device's register, it then
// refuses to emulate the access, and stops the guest with an internal error.
//
// The symbols are QEMU's own. If one goes away, QEMU refuses to start.

#include <stdint.h>

// The field's place in the VMCB, and its valid bit.
enum { EXITINTINFO = 0x88, VALID_BIT = 31 };

// The state begins with RAX, which holds the VMCB's address.
typedef void Vmsave(uint64_t *cpu_state, int address_size);

// KVM runs VMSAVE right after each exit, before it reads the field.
extern struct {
    Vmsave *function;
} helper_info_vmsave;
extern __thread void *current_cpu;
uint32_t x86_ldl_phys(void *cpu, uint64_t address);
void x86_stl_phys(void *cpu, uint64_t address, uint32_t value);

static Vmsave *original;

static void vmsave(uint64_t *cpu_state, int address_size) {
    // It does not return if the instruction faults or is intercepted.
    original(cpu_state, address_size);
    uint64_t field = cpu_state[0] + EXITINTINFO;
    uint32_t event = x86_ldl_phys(current_cpu, field);
    if (event && !(event >> VALID_BIT)) x86_stl_phys(current_cpu, field, 0);
}

__attribute__((constructor)) static void replace_vmsave(void) {
    original = helper_info_vmsave.function;
    helper_info_vmsave.function = vmsave;
}
