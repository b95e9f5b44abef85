"""Runs kernels: a range of waves on one team of threads, each after the one before has ended.

A wave is either a chain of row kernels, which one thread takes a row through, or a set of
independent tiled kernels. The kernels come from the other modules, as function pointers.
The threads are OpenMP's in the process that `use_openmp_in` names, and elsewhere simd/crew.h's.
"""
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cython.parallel cimport parallel, prange, threadid
from libc.stdint cimport int32_t, int64_t, uint64_t, uintptr_t
from libc.string cimport memset
from posix.unistd cimport getpid

from ember._step cimport Count, Pass, Run, Step, Walk, pieces, rows_of


cdef extern from "Python.h":
    int PyErr_CheckSignals()  # Declared without `except`, so that its exception stays pending.


cdef extern from "simd/float_mode.h" nogil:
    const uint64_t IEEE_MODE
    uint64_t swap_float_mode(uint64_t mode)


cdef extern from "simd/affinity.h" nogil:
    ctypedef struct CpuMask:
        pass

    bint confine_thread(const CpuMask *mask, CpuMask *before)
    void release_thread(const CpuMask *before)


cdef extern from "simd/atomics.h" nogil:
    int64_t read_counter(const int64_t *counter)
    void add_to_counter(int64_t *counter, int64_t amount)
    bint change_counter(int64_t *counter, int64_t before, int64_t after)
    void await_count(const int64_t *counter, int64_t count)


cdef extern from "simd/crew.h" nogil:
    ctypedef struct Member:
        pass

    ctypedef void (*Work)(void *job, int thread, int threads) noexcept nogil

    int64_t now_ns()
    int openmp_team_size()
    void run_on_crew(Member **crew, int wanted, bint everyone, Work work, void *job)


cdef enum:
    SIGNAL_PERIOD_MS = 100  # Taking the GIL can cost 5 ms, during which the other threads go on.
    TILES_A_CLOCK = 16      # Tiles between readings of the clock, so that short ones do not pay.
    MAX_RUNS = 64           # With more threads than this, several start on one run of tiles.


# A count that threads share. It fills a cache line, so that two counts do not slow each other.
ctypedef struct Counter:
    int64_t count
    char padding[56]


# How the threads of a region are set up, and whether they should give up.
ctypedef struct Team:
    char *scratch
    int64_t scratch_bytes   # for each thread
    const CpuMask *masks    # one for each thread, or NULL
    Counter *done           # for each wave
    Counter *taken          # for each run: its tiles, in all the waves so far
    int64_t signals_due_ms  # when the caller's thread next runs Python's signal handlers; 0: never
    int64_t interrupted     # 1 once a handler has raised an exception


# What a thread had before the region. It may be the caller's, or serve other libraries.
ctypedef struct ThreadState:
    uint64_t float_mode
    bint confined
    CpuMask mask


ctypedef struct Wave:
    const Step *steps
    int64_t n_steps


# What every thread of a region is given.
ctypedef struct Job:
    const Wave *waves
    int64_t n_waves
    const Pass *p
    Team *team


cdef int64_t count_tiles(const Wave *wave, const Pass *p) noexcept nogil:
    cdef int64_t i, total = 0
    for i in range(wave.n_steps):
        if wave.steps[i].count:
            total += (<Count>wave.steps[i].count)(&wave.steps[i], p)
        else:
            total = max(total, rows_of(&wave.steps[i], p))
    return total


cdef inline int64_t now_ms() noexcept nogil:
    return now_ns() // 1000000


cdef void hear_signals(Team *team) noexcept nogil:
    if team.signals_due_ms and now_ms() >= team.signals_due_ms:
        with gil:
            if PyErr_CheckSignals():
                add_to_counter(&team.interrupted, 1)
        team.signals_due_ms = now_ms() + SIGNAL_PERIOD_MS


cdef void run_tile(
    const Wave *wave, const Pass *p, int64_t tile, Team *team, int thread
) noexcept nogil:
    cdef int64_t i, count
    cdef const Step *step
    cdef char *scratch = team.scratch + thread * team.scratch_bytes
    if read_counter(&team.interrupted):
        return
    if thread == 0 and tile % TILES_A_CLOCK == 0:
        hear_signals(team)
    for i in range(wave.n_steps):
        step = &wave.steps[i]
        if step.count:
            count = (<Count>step.count)(step, p)
            if tile < count:
                (<Run>step.run)(step, p, tile, scratch)
                return
            tile -= count
        elif tile < rows_of(step, p):
            (<Run>step.run)(step, p, tile, scratch)


cdef inline int count_runs(const Pass *p) noexcept nogil:
    return min(p.threads, <int>MAX_RUNS)


cdef ThreadState enter_region(const Team *team, int thread) noexcept nogil:
    cdef ThreadState before
    before.confined = team.masks != NULL and confine_thread(team.masks + thread, &before.mask)
    before.float_mode = swap_float_mode(IEEE_MODE)
    return before


cdef void leave_region(const ThreadState *before) noexcept nogil:
    swap_float_mode(before.float_mode)
    if before.confined:
        release_thread(&before.mask)


cdef int64_t take_from_run(
    const Job *job, int64_t wave, int64_t end, int64_t *taken, int64_t goal, int thread
) noexcept nogil:
    # Works on one run of a wave's tiles, which ends before tile `end`. `taken` counts the run's
    # tiles that any thread has claimed, in all waves so far, and is `goal` when none is left. Each
    # claim is half of what is left. Returns how many tiles this thread did.
    cdef int64_t size, tile, total = 0, left = goal - read_counter(taken)
    while left > 0:
        size = pieces(left, 2)
        if change_counter(taken, goal - left, goal - left + size):
            for tile in range(end - left, end - left + size):
                run_tile(&job.waves[wave], job.p, tile, job.team, thread)
            total += size
        left = goal - read_counter(taken)
    return total


cdef void take_shares(void *given, int thread, int threads) noexcept nogil:
    # A wave's tiles are cut into runs of consecutive tiles, one for each thread, so that a thread
    # reads on where its prefetches lead. When its own run is done it helps with the others, so a
    # slow thread holds up little.
    #
    # A wave ends when its tiles are done. A barrier would wait for every thread, even one that
    # has no core, and so triples a decode step beside a busy neighbour.
    cdef Job job = (<Job *>given)[0]
    cdef int run, turn, n_runs = count_runs(job.p)
    cdef int64_t i, n_tiles, first, end, n_done
    cdef int64_t goals[MAX_RUNS]
    cdef ThreadState before = enter_region(job.team, thread)
    memset(goals, 0, sizeof(goals))
    for i in range(job.n_waves):
        n_tiles, n_done = count_tiles(&job.waves[i], job.p), 0
        for turn in range(n_runs):
            run = (thread + turn) % n_runs
            first, end = pieces(n_tiles * run, n_runs), pieces(n_tiles * (run + 1), n_runs)
            goals[run] += end - first
            if first < end:
                n_done += take_from_run(
                    &job, i, end, &job.team.taken[run].count, goals[run], thread
                )
        if n_done:
            add_to_counter(&job.team.done[i].count, n_done)
        await_count(&job.team.done[i].count, n_tiles)
    leave_region(&before)


cdef void take_fixed_rows(void *given, int thread, int threads) noexcept nogil:
    # Each of the `threads` must run this, and all at once.
    cdef Job job = (<Job *>given)[0]
    cdef int64_t i, n_tiles, first, end, tile
    cdef ThreadState before = enter_region(job.team, thread)
    for i in range(job.n_waves):
        n_tiles = count_tiles(&job.waves[i], job.p)
        first, end = pieces(n_tiles * thread, threads), pieces(n_tiles * (thread + 1), threads)
        for tile in range(first, end):
            run_tile(&job.waves[i], job.p, tile, job.team, thread)
        add_to_counter(&job.team.done[i].count, 1)
        await_count(&job.team.done[i].count, threads)
    leave_region(&before)


cdef void run_with_openmp(Job *job, bint fixed_rows) noexcept nogil:
    cdef int thread, threads = job.p.threads
    if fixed_rows:
        with parallel(num_threads=threads):
            take_fixed_rows(job, threadid(), openmp_team_size())
    else:
        for thread in prange(threads, num_threads=threads, schedule="static"):
            take_shares(job, thread, threads)


cdef class Crew:
    cdef Member *members


cdef int64_t openmp_process = 0, crews_process = 0
cdef list idle_crews = []


cdef int run_with_a_crew(Job *job, bint fixed_rows) except -1:
    # The GIL guards the list, so a fork never finds it locked.
    global crews_process
    if crews_process != getpid():  # A fork has none of its parent's threads.
        idle_crews.clear()
        crews_process = getpid()
    cdef Crew crew = idle_crews.pop() if idle_crews else Crew()
    cdef Work work = take_fixed_rows if fixed_rows else take_shares
    with nogil:
        run_on_crew(&crew.members, job.p.threads, fixed_rows, work, job)
    idle_crews.append(crew)
    return 0


def use_openmp_in(int64_t process):
    """Name, by its id, the only process in which OpenMP's threads may be used. 0 is none."""
    global openmp_process
    openmp_process = process


cdef int raise_if(bint exception_pending) except -1:
    return -1 if exception_pending else 0


cdef class Program:
    """Waves in native form. It holds addresses only: the caller keeps their memory alive."""

    cdef Step *steps
    cdef Wave *waves

    def __cinit__(self, list waves):
        cdef int64_t i, used = 0
        self.steps = <Step *>PyMem_Calloc(sum(map(len, waves)), sizeof(Step))
        self.waves = <Wave *>PyMem_Calloc(len(waves), sizeof(Wave))
        if self.steps == NULL or self.waves == NULL:
            raise MemoryError
        for i in range(len(waves)):
            self.waves[i] = Wave(self.steps + used, len(waves[i]))
            for fields in waves[i]:
                self.steps[used] = fields
                used += 1

    def __dealloc__(self):
        PyMem_Free(self.steps)
        PyMem_Free(self.waves)

    def run(
        self, int64_t first, int64_t last, int64_t n_rows, int64_t n_logit_rows, int64_t n_keys,
        int threads, uintptr_t tokens, uintptr_t positions, uintptr_t pages, uintptr_t buffers,
        uintptr_t walks, int64_t n_walks,
        uintptr_t scratch, int64_t scratch_bytes, uintptr_t progress, uintptr_t masks,
        bint fixed_rows, bint hears_signals, int64_t n_slots,
    ):
        """Run waves first to last - 1 without the GIL. Only the main thread `hears_signals`.

        `progress` is a cache line of memory for each wave.
        """
        cdef Pass p = Pass(
            n_rows, n_logit_rows, n_keys, threads, <const int32_t *>tokens,
            <const int32_t *>positions, <const Walk *>walks, n_walks,
            <char ***>pages, <char **>buffers, n_slots,
        )
        cdef Counter taken[MAX_RUNS]
        cdef Team team = Team(
            <char *>scratch, scratch_bytes, <const CpuMask *>masks, <Counter *>progress, &taken[0],
            now_ms() + SIGNAL_PERIOD_MS if hears_signals else 0, 0,
        )
        cdef Job job = Job(self.waves + first, last - first, &p, &team)
        memset(team.done, 0, job.n_waves * sizeof(Counter))
        memset(taken, 0, count_runs(&p) * sizeof(Counter))
        if getpid() == openmp_process:
            with nogil:
                run_with_openmp(&job, fixed_rows)
        else:
            run_with_a_crew(&job, fixed_rows)
        raise_if(team.interrupted)
