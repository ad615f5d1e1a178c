// Preloaded into QEMU, so that one CPU does not undo another's change of mode.
//
// Whenever any CPU restores its floating-point state, QEMU's cpu_clear_ignne rewrites a word of the first CPU's flags,
// without a lock. That word also says whether nested paging is on. If the first CPU enters a guest at that moment, the
// guest runs without its page tables, and triple-faults. Only DOS-era programs set IGNNE#, so nothing needs clearing.
//
// The symbol is QEMU's own. If it goes away, QEMU refuses to start.

#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { PAGE = 4096, RET = 0xc3 };

// QEMU calls the function directly, so it is changed where it stands.
extern uint8_t cpu_clear_ignne[];

__attribute__((constructor)) static void disable_cpu_clear_ignne(void) {
    void *page = (void *)((uintptr_t)cpu_clear_ignne / PAGE * PAGE);
    if (mprotect(page, PAGE, PROT_READ | PROT_WRITE)) abort();
    cpu_clear_ignne[0] = RET;
    if (mprotect(page, PAGE, PROT_READ | PROT_EXEC)) abort();
}
