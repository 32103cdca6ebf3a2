// How the threads of one call share its work.
//
// Every thread runs the same sequence of `SHARED` loops, and takes each loop's tasks from a common counter. A loop is
// over when its tasks are done, not when every thread has reached its end, as it would be with `omp for`. So a thread
// that has lost its core to another process holds up the others only while it has a task. It catches up later.
#pragma once

#include <omp.h>
#include <sched.h>
#include <stdatomic.h>

#include "vector.h"

#define SPINS_BEFORE_YIELD 256  // A few microseconds. After that, the thread that is awaited may need this core.

// Tasks are numbered through all the loops of a call.
typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t taken;
    _Alignas(CACHE_LINE) _Atomic int64_t done;
} Counters;

// One thread's place in the team's work.
typedef struct {
    Counters *counters;
    int64_t threads;
    int64_t base;         // The number of tasks in the loops before this one.
    int64_t first, stop;  // The tasks of this loop that the thread took last.
} Team;

// Runs `statement` on every thread, with a `Team *team`.
#define WITH_TEAM(statement)                                                           \
    do {                                                                               \
        Counters counters = {0};                                                       \
        _Pragma("omp parallel") {                                                      \
            Team *team = &(Team){.counters = &counters, .threads = omp_get_num_threads()}; \
            statement;                                                                 \
        }                                                                              \
    } while (0)

// A loop over `count` tasks, of which a thread takes at most `most` at once. No thread leaves it before all are done.
#define SHARED(team, task, count, most) \
    while (take_tasks(team, count, most)) for (int64_t task = (team)->first; task < (team)->stop; task++)

INLINE void pause_briefly(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// A thread first gets many consecutive tasks, which suits prefetching, then ever fewer, so that all finish together.
static inline int take_tasks(Team *team, int64_t count, int64_t most) {
    Counters *counters = team->counters;
    int64_t end = team->base + count, finished = team->stop - team->first, next = counters->taken;
    if (finished) counters->done += finished;
    while (next < end) {
        int64_t size = min64(ceil_div(end - next, team->threads), most);
        if (atomic_compare_exchange_weak(&counters->taken, &next, next + size)) {
            team->first = next - team->base, team->stop = team->first + size;
            return 1;
        }
    }
    for (int64_t spins = 0; counters->done < end; spins++)
        if (spins < SPINS_BEFORE_YIELD) pause_briefly();
        else sched_yield();
    team->base = end, team->first = team->stop = 0;
    return 0;
}
