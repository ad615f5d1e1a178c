// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
/*
 * Gives free memory back to cinderbox's monitor. It takes the place of Linux's mm/page_reporting.c, which is made for a
 * balloon, and reports every free page whether or not it costs the host anything.
 *
 * Here the monitor first says which pages it holds, and only those are looked at. So a clone never writes to, or evicts,
 * what it shares with its template. The other side is vmm/src/reclaim.rs. Snapshots keep this code for ever.
 */

#include <linux/io.h>
#include <linux/kernel_stat.h>
#include <linux/mm.h>
#include <linux/pagemap.h>
#include <linux/swap.h>
#include <linux/sysctl.h>
#include <linux/workqueue.h>

#include "internal.h"
#include "page_reporting.h"

#define PORT 0x520
#define BLOCK_ORDER 9
#define MAX_RUNS 254
/* Each tick wakes the host a few times. After a short command, the first one finds the guest idle and is the last. */
#define PERIOD (15 * HZ)
/* A guest is idle after this long with fewer faults and less CPU time than below. The smallest command has more. */
#define QUIET (10 * HZ)
#define BUSY_FAULTS 16
#define BUSY_NS (200 * NSEC_PER_MSEC)
/* The allocator is locked while this many pages are looked at and released. */
#define PAGES_PER_LOCK 8192

enum action { LIST_BLOCKS = 1, LIST_PAGES, RELEASE, SLEEP };

/* Its address goes to the port, and the monitor has answered when that write returns. */
struct message {
	u32 action;
	u32 count;
	/* Where a list goes on. 0 at its start and at its end. */
	u64 next;
	struct {
		u32 pfn, len;
	} runs[MAX_RUNS];
};

static struct {
	struct message held, freed;
} mail __aligned(PAGE_SIZE);

static DEFINE_MUTEX(turn);
static struct zone *locked_zone;
static unsigned long pages_under_lock;
static u64 last_faults, last_ns;
static unsigned long last_look = INITIAL_JIFFIES;

static void tick(struct work_struct *work);
static DECLARE_DELAYED_WORK(timer, tick);
static bool is_due = true;
/* A running guest has always written to something, so only another monitor lists nothing. */
static bool is_heard;

DEFINE_STATIC_KEY_FALSE(page_reporting_enabled);
unsigned int page_reporting_order;

static void send(struct message *message, enum action action)
{
	message->action = action;
	barrier();
	outl(__pa_symbol(message), PORT);
	barrier();
}

/* No page can be handed out between the look at it and its release. */
static void release_and_unlock(void)
{
	if (!locked_zone)
		return;
	if (mail.freed.count)
		send(&mail.freed, RELEASE);
	spin_unlock_irq(&locked_zone->lock);
	mail.freed.count = 0;
	pages_under_lock = 0;
	locked_zone = NULL;
	cond_resched();
}

static bool is_free(unsigned long pfn, unsigned int order)
{
	if (page_ref_count(pfn_to_page(pfn)))
		return false;
	for (; order <= MAX_PAGE_ORDER; order++) {
		struct page *head = pfn_to_page(ALIGN_DOWN(pfn, 1UL << order));

		if (PageBuddy(head) && buddy_order(head) >= order)
			return true;
	}
	return false;
}

static void release_if_free(unsigned long pfn, unsigned int order)
{
	struct zone *zone = page_zone(pfn_to_page(pfn));
	struct message *freed = &mail.freed;

	if (zone != locked_zone || freed->count == MAX_RUNS || pages_under_lock >= PAGES_PER_LOCK) {
		release_and_unlock();
		spin_lock_irq(&zone->lock);
		locked_zone = zone;
	}
	pages_under_lock += 1 << order;
	if (!is_free(pfn, order))
		return;
	if (!freed->count || freed->runs[freed->count - 1].pfn + freed->runs[freed->count - 1].len != pfn) {
		freed->runs[freed->count].pfn = pfn;
		freed->runs[freed->count++].len = 0;
	}
	freed->runs[freed->count - 1].len += 1 << order;
}

/* Linux itself refuses a page that is dirty, mapped or otherwise in use. */
static void evict_if_cached(unsigned long pfn, unsigned int order)
{
	struct folio *folio = page_folio(pfn_to_page(pfn));

	if (!folio_test_lru(folio) || !folio_try_get(folio))
		return;
	if (folio_test_lru(folio) && folio_trylock(folio)) {
		if (!folio_test_anon(folio) && !folio_test_swapbacked(folio) && !folio_test_unevictable(folio))
			mapping_evict_folio(folio->mapping, folio);
		folio_unlock(folio);
	}
	folio_put(folio);
}

static void for_each_held(enum action list, void (*visit)(unsigned long pfn, unsigned int order))
{
	unsigned int order = list == LIST_BLOCKS ? BLOCK_ORDER : 0;
	struct message *held = &mail.held;

	do {
		held->count = 0;
		send(held, list);
		is_heard |= held->count;
		for (u32 run = 0; run < held->count; run++) {
			unsigned long pfn = held->runs[run].pfn, end = pfn + held->runs[run].len;

			for (; pfn < end; pfn += 1 << order)
				if (pfn_valid(pfn))
					visit(pfn, order);
		}
		release_and_unlock();
		cond_resched();
	} while (held->next);
}

/* Single pages would split the host's huge ones, which a guest at work is soon to need again. */
static void release(bool single_pages)
{
	lru_add_drain_all();
	drain_all_pages(NULL);
	for_each_held(LIST_BLOCKS, release_if_free);
	if (single_pages)
		for_each_held(LIST_PAGES, release_if_free);
}

/* Whether the guest was idle since the last call, and that is long enough ago. Calls that overlap only misjudge it. */
static bool was_idle(void)
{
	u64 faults = 0, ns = 0;
	bool is_idle;
	int cpu;

	for_each_online_cpu(cpu) {
		const u64 *time = kcpustat_cpu(cpu).cpustat;

		faults += per_cpu(vm_event_states, cpu).event[PGFAULT];
		ns += time[CPUTIME_USER] + time[CPUTIME_NICE] + time[CPUTIME_SYSTEM];
	}
	is_idle = faults - last_faults < BUSY_FAULTS && ns - last_ns < BUSY_NS &&
		  time_after_eq(jiffies, last_look + QUIET);
	last_look = jiffies;
	last_faults = faults;
	last_ns = ns;
	return is_idle;
}

static void tick(struct work_struct *work)
{
	bool is_idle;

	mutex_lock(&turn);
	is_idle = was_idle();
	if (is_idle) {
		lru_add_drain_all();
		for_each_held(LIST_PAGES, evict_if_cached);
	}
	release(is_idle);
	/* Dirty pages can go once they are written. With none, there is no timer until something happens. */
	if (is_idle && !global_node_page_state(NR_FILE_DIRTY)) {
		WRITE_ONCE(is_due, false);
		send(&mail.freed, SLEEP);
	} else if (is_heard) {
		schedule_delayed_work(&timer, PERIOD);
	}
	mutex_unlock(&turn);
}

/* The allocator calls this for each page that returns to it. */
void __page_reporting_notify(void)
{
	if (!READ_ONCE(is_due) && !xchg(&is_due, true))
		schedule_delayed_work(&timer, PERIOD);
}

/* 0 says that work has just ended, and starts the timer. 1 releases every free page now, and begins a new period. */
static int write_sysctl(const struct ctl_table *table, int write, void *buffer, size_t *len, loff_t *offset)
{
	if (!write || !*len)
		return -EINVAL;
	if (*(char *)buffer == '0') {
		was_idle();
		__page_reporting_notify();
		return 0;
	}
	mutex_lock(&turn);
	release(true);
	WRITE_ONCE(is_due, true);
	if (is_heard)
		mod_delayed_work(system_wq, &timer, PERIOD);
	else
		cancel_delayed_work(&timer);
	mutex_unlock(&turn);
	return 0;
}

static struct ctl_table sysctls[] = {
	{ .procname = "report_free_pages", .mode = 0200, .proc_handler = write_sysctl },
};

static int __init start_reporting(void)
{
	register_sysctl_init("vm", sysctls);
	static_branch_enable(&page_reporting_enabled);
	schedule_delayed_work(&timer, PERIOD);
	return 0;
}
late_initcall(start_reporting);
