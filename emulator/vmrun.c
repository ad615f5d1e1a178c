// Preloaded into QEMU, so that it delivers each injected interrupt once.
//
// When VMRUN injects an interrupt, QEMU's helper_vmrun delivers it, but also leaves its vector recorded as a pending
// exception. If another thread then kicks the CPU before the guest's next exit, QEMU delivers that vector again, even
// with interrupts disabled. A timer handler that is entered twice waits for ever for its own lock.
//
// These three symbols are QEMU's own, which it exports for its modules. If one goes away, QEMU refuses to start.

typedef void Vmrun(void *cpu_state, int address_size, int instruction_length);

// TCGHelperInfo begins with the function that translated code calls.
extern struct {
    Vmrun *function;
} helper_info_vmrun;
extern __thread void *current_cpu;
// Forgets the pending exception, and goes on at the guest's next instruction.
void cpu_loop_exit_noexc(void *cpu);

static Vmrun *original;

static void vmrun(void *cpu_state, int address_size, int instruction_length) {
    // It does not return if there is a real exception to deliver.
    original(cpu_state, address_size, instruction_length);
    cpu_loop_exit_noexc(current_cpu);
}

__attribute__((constructor)) static void replace_vmrun(void) {
    original = helper_info_vmrun.function;
    helper_info_vmrun.function = vmrun;
}
