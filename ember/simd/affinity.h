/* Confines the calling thread to some CPUs for a while. Outside Linux there are never any masks. */
#pragma once

#ifdef __linux__
#include <sched.h>
typedef cpu_set_t CpuMask;
/* Returns whether it did, and so whether `before` must be restored. */
static inline int confine_thread(const CpuMask *mask, CpuMask *before) {
    return !sched_getaffinity(0, sizeof *before, before) &&
           !sched_setaffinity(0, sizeof *mask, mask);
}
static inline void release_thread(const CpuMask *before) {
    sched_setaffinity(0, sizeof *before, before);
}
#else
typedef struct { char bits[128]; } CpuMask;
static inline int confine_thread(const CpuMask *mask, CpuMask *before) { return 0; }
static inline void release_thread(const CpuMask *before) {}
#endif
