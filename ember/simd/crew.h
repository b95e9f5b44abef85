/* Threads of ember's own, for where OpenMP has none: in a build without it, and after a fork.
 *
 * A crew serves one caller at a time, who works as thread 0. Its members start when first needed,
 * sleep when there is nothing to do, and last as long as the process. */
#pragma once
#include <Python.h>
#include <pthread.h>
#include <time.h>

#include "atomics.h"

#ifdef _OPENMP
#include <omp.h>
static inline int openmp_team_size(void) { return omp_get_num_threads(); }
#else
static inline int openmp_team_size(void) { return 1; }
#endif

/* Longer than Python takes between two decode steps, so that those need no waking. */
#define AWAKE_NS 2000000

typedef void (*Work)(void *job, int thread, int threads);

enum { IDLE, OFFERED, WORKING };

typedef struct Member {
    int64_t state; /* The three fields after it are the caller's to write only while it is IDLE. */
    Work work;
    void *job;
    int threads;
    int thread;
    pthread_mutex_t lock;
    pthread_cond_t offer;
    struct Member *next;
} Member;

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static void await_offer(Member *member) {
    for (int64_t tries = 0, until = now_ns() + AWAKE_NS; now_ns() < until; tries++) {
        if (read_counter(&member->state) == OFFERED) return;
        wait_a_moment(tries);
    }
    pthread_mutex_lock(&member->lock);
    /* Not a loop: even an offer that has been withdrawn means that more may come soon. */
    if (read_counter(&member->state) != OFFERED) pthread_cond_wait(&member->offer, &member->lock);
    pthread_mutex_unlock(&member->lock);
}

static void *serve(void *own) {
    for (Member *member = own;;) {
        await_offer(member);
        if (!change_counter(&member->state, OFFERED, WORKING)) continue;
        member->work(member->job, member->thread, member->threads);
        change_counter(&member->state, WORKING, IDLE);
    }
    return NULL;
}

/* NULL if the system has no thread to give. */
static Member *start_member(int thread) {
    Member *member = PyMem_RawMalloc(sizeof *member); /* So that tracemalloc sees it. */
    pthread_t id;
    if (!member) return NULL;
    *member = (Member){.state = IDLE, .thread = thread, .lock = PTHREAD_MUTEX_INITIALIZER,
                       .offer = PTHREAD_COND_INITIALIZER};
    if (pthread_create(&id, NULL, serve, member)) {
        PyMem_RawFree(member);
        return NULL;
    }
    pthread_detach(id);
    return member;
}

/* Calls `work` on up to `wanted` threads, and returns when all have. `*crew` is a list of members,
 * at first NULL. Unless the work needs `everyone`, a member that has not begun by the time that the
 * caller has finished is left out. */
static void run_on_crew(Member **crew, int wanted, int everyone, Work work, void *job) {
    int threads = 1;
    for (Member **link = crew; threads < wanted; link = &(*link)->next, threads++)
        if (!*link && !(*link = start_member(threads))) break;
    for (Member *member = *crew; member && member->thread < threads; member = member->next) {
        member->work = work;
        member->job = job;
        member->threads = threads;
        pthread_mutex_lock(&member->lock);
        change_counter(&member->state, IDLE, OFFERED);
        pthread_cond_signal(&member->offer);
        pthread_mutex_unlock(&member->lock);
    }
    work(job, 0, threads);
    for (Member *member = *crew; member && member->thread < threads; member = member->next) {
        if (!everyone) change_counter(&member->state, OFFERED, IDLE);
        for (int64_t tries = 0; read_counter(&member->state) != IDLE; tries++) wait_a_moment(tries);
    }
}
