/* Counters that threads share. What a thread wrote before it added is seen by one that reads. */
#pragma once
#include <sched.h>
#include <stdint.h>

static inline int64_t read_counter(const int64_t *counter) {
    return __atomic_load_n(counter, __ATOMIC_ACQUIRE);
}

static inline void set_counter(int64_t *counter, int64_t count) {
    __atomic_store_n(counter, count, __ATOMIC_RELEASE);
}

/* Returns the new count. */
static inline int64_t add_to_counter(int64_t *counter, int64_t amount) {
    return __atomic_add_fetch(counter, amount, __ATOMIC_ACQ_REL);
}

/* Returns whether the counter was at `from`, and so has been changed. */
static inline int change_counter(int64_t *counter, int64_t from, int64_t to) {
    return __atomic_compare_exchange_n(counter, &from, to, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

/* After a few microseconds it offers its core, which the awaited thread may need. */
static inline void wait_a_moment(int64_t tries) {
    if (tries >= 200) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static inline void await_count(const int64_t *counter, int64_t count) {
    for (int64_t tries = 0; read_counter(counter) < count; tries++) wait_a_moment(tries);
}
