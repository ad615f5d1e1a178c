// Preloaded into QEMU, so that no CPU runs into an INT3 that another has removed.
//
// QEMU discards the translations of some code just before it lets a CPU write there. Another CPU can translate the old
// bytes again in between, and then keeps them. Linux patches itself by way of an INT3, twice for each VM that comes
// and goes, and panics if it meets one afterwards. The protocol's other steps are safe: each is followed by a write.
//
// The declared symbols are QEMU's own and GLib's. If one goes away, QEMU refuses to start.

#include <stdint.h>

enum { BREAKPOINT = 3, INT3 = 0xcc, GDB_RIP = 16 };

typedef void RaiseInterrupt(void *cpu_state, int vector, int instruction_length);
typedef struct {
    uint64_t *data;
} ByteArray;

// TCGHelperInfo begins with the function that translated code calls.
extern struct {
    RaiseInterrupt *function;
} helper_info_raise_interrupt;
extern __thread void *current_cpu;
ByteArray *g_byte_array_new(void);
void g_byte_array_unref(ByteArray *);
int x86_cpu_gdb_read_register(void *cpu, ByteArray *value, int number);
uint64_t get_page_addr_code_hostp(void *cpu_state, uint64_t address, const volatile uint8_t **bytes);
void tb_invalidate_phys_range(void *cpu, uint64_t first, uint64_t last);
// Goes on at the instruction that was about to run.
void cpu_loop_exit_noexc(void *cpu);

static RaiseInterrupt *original;

static uint64_t instruction_pointer(void) {
    ByteArray *value = g_byte_array_new();
    x86_cpu_gdb_read_register(current_cpu, value, GDB_RIP);
    uint64_t rip = *value->data;
    g_byte_array_unref(value);
    return rip;
}

static void raise_interrupt(void *cpu_state, int vector, int instruction_length) {
    if (vector == BREAKPOINT && instruction_length == 1) {
        const volatile uint8_t *code;
        uint64_t place = get_page_addr_code_hostp(cpu_state, instruction_pointer(), &code);
        if (code && *code != INT3) {
            tb_invalidate_phys_range(0, place, place);
            cpu_loop_exit_noexc(current_cpu);
        }
    }
    original(cpu_state, vector, instruction_length);
}

__attribute__((constructor)) static void replace_raise_interrupt(void) {
    original = helper_info_raise_interrupt.function;
    helper_info_raise_interrupt.function = raise_interrupt;
}
