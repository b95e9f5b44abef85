"""Runs kernels: a range of waves on one team of threads, each after the one before has ended.

A wave is either a chain of row kernels, which one thread takes a row through, or a set of
independent tiled kernels. The kernels come from the other modules, as function pointers.
The threads are OpenMP's in the process that `use_openmp_in` names, and elsewhere simd/crew.h's.
"""
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_XDECREF, PyObject
from cython.parallel cimport parallel, prange, threadid
from libc.stdint cimport int32_t, int64_t, uint64_t, uintptr_t
from libc.string cimport memset
from posix.unistd cimport getpid

from ember._step cimport Count, Pass, Run, Share, Step, Walk, pieces, rows_of


cdef extern from "Python.h":
    PyObject *Py_True

    # These are declared without `except`, so that an exception stays pending.
    int PyErr_CheckSignals()
    PyObject *PyObject_CallNoArgs(PyObject *function)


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
    void set_counter(int64_t *counter, int64_t count)
    int64_t add_to_counter(int64_t *counter, int64_t amount)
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
    MAX_RUNS = 256          # With more threads than this, several start on one run of tiles.


# A count that threads share. It fills a cache line, so that two counts do not slow each other.
ctypedef struct Counter:
    int64_t count
    char padding[56]


# How the threads of a region are set up, how far they are, and whether they should give up.
# Waiting threads read only `n_ended`, which changes once in a wave.
ctypedef struct Region:
    char *scratch
    int64_t scratch_bytes   # for each thread
    const CpuMask *masks    # one for each thread, or NULL
    int64_t signals_due_ms  # when the caller's thread next runs Python's signal handlers; 0: never
    int64_t interrupted     # 1 once a handler or a chore has raised an exception
    PyObject *do_a_chore    # of backends/meanwhile.py, or NULL
    char padding[64]
    Counter n_ended         # waves
    Counter n_done          # tiles of the current wave
    Counter taken[MAX_RUNS]  # for each run: its wave << 32, plus the tiles claimed in that wave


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
    Region *region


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


cdef void hear_signals(Region *region) noexcept nogil:
    if region.signals_due_ms and now_ms() >= region.signals_due_ms:
        with gil:
            if PyErr_CheckSignals():
                add_to_counter(&region.interrupted, 1)
        region.signals_due_ms = now_ms() + SIGNAL_PERIOD_MS


cdef inline bint goes_on(Region *region, int64_t tile, int thread) noexcept nogil:
    if thread == 0 and tile % TILES_A_CLOCK == 0:
        hear_signals(region)
    return not read_counter(&region.interrupted)


cdef void run_tiles(
    const Job *job, int64_t wave, int64_t first, int64_t end, int thread
) noexcept nogil:
    cdef const Step *steps = job.waves[wave].steps
    cdef int64_t i, tile, count, n_steps = job.waves[wave].n_steps
    cdef char *scratch = job.region.scratch + thread * job.region.scratch_bytes
    if not steps.count:
        for tile in range(first, end):
            for i in range(n_steps if goes_on(job.region, tile, thread) else 0):
                if tile < rows_of(steps + i, job.p):
                    (<Run>steps[i].run)(steps + i, job.p, tile, scratch)
        return
    for i in range(n_steps):
        count = (<Count>steps[i].count)(steps + i, job.p)
        for tile in range(max(first, 0), min(end, count)):
            if goes_on(job.region, tile, thread):
                (<Run>steps[i].run)(steps + i, job.p, tile, scratch)
        first, end = first - count, end - count


cdef ThreadState enter_region(const Region *region, int thread) noexcept nogil:
    cdef ThreadState before
    before.confined = region.masks != NULL and confine_thread(region.masks + thread, &before.mask)
    before.float_mode = swap_float_mode(IEEE_MODE)
    return before


cdef void leave_region(const ThreadState *before) noexcept nogil:
    swap_float_mode(before.float_mode)
    if before.confined:
        release_thread(&before.mask)


cdef inline void note_done(Region *region, int64_t wave, int64_t own, int64_t total) noexcept nogil:
    if own and add_to_counter(&region.n_done.count, own) == total:
        set_counter(&region.n_done.count, 0)
        set_counter(&region.n_ended.count, wave + 1)


cdef int64_t take_from_run(
    const Job *job, int64_t wave, int64_t first, int64_t end, int64_t *taken, int thread
) noexcept nogil:
    # Works on one run of a wave's tiles, and returns how many this thread did. Each claim is half
    # of what is left. A counter that a later wave has used shows that nothing is left.
    cdef int64_t seen, start, stop, total = 0, none = wave << 32
    while True:
        seen = read_counter(taken)
        start = first + max(seen - none, 0)
        if start >= end:
            return total
        stop = start + pieces(end - start, 2)
        if change_counter(taken, seen, none + stop - first):
            run_tiles(job, wave, start, stop, thread)
            total += stop - start


cdef void do_chores(const Job *job) noexcept nogil:
    cdef const int64_t *n_ended = &job.region.n_ended.count
    cdef PyObject *result = Py_True
    with gil:
        while result == Py_True and read_counter(n_ended) < job.n_waves:
            result = PyObject_CallNoArgs(job.region.do_a_chore)
            Py_XDECREF(result)
    if result == NULL:
        job.region.signals_due_ms = 0
        add_to_counter(&job.region.interrupted, 1)


cdef void take_shares(void *given, int thread, int threads) noexcept nogil:
    # A wave's tiles are cut into runs of consecutive tiles, one for each thread, so that a thread
    # reads on where its prefetches lead. When its own run is done it helps with the others, so a
    # slow thread holds up little. It looks at them only until the wave has ended, so the time that
    # a wave loses does not grow with their number.
    #
    # A wave ends when its tiles are done. A barrier would wait for every thread, even one that
    # has no core, and so triples a decode step beside a busy neighbour.
    cdef Job job = (<Job *>given)[0]
    cdef int64_t *n_ended = &job.region.n_ended.count
    cdef int64_t wave = 0, n_tiles, n_runs, turn, run, n_done
    if thread == 0 and job.region.do_a_chore:
        do_chores(&job)
    cdef ThreadState before = enter_region(job.region, thread)
    while wave < job.n_waves:
        n_tiles = count_tiles(&job.waves[wave], job.p)
        n_runs = min(n_tiles, <int64_t>job.p.threads, <int64_t>MAX_RUNS)
        for turn in range(n_runs):
            run = (thread + turn) % n_runs
            n_done = take_from_run(
                &job, wave, pieces(n_tiles * run, n_runs), pieces(n_tiles * (run + 1), n_runs),
                &job.region.taken[run].count, thread,
            )
            note_done(job.region, wave, n_done, n_tiles)
            if read_counter(n_ended) > wave:
                break
        if n_tiles:
            await_count(n_ended, wave + 1)
        wave = max(wave + 1, read_counter(n_ended))
    leave_region(&before)


cdef void take_fixed_rows(void *given, int thread, int threads) noexcept nogil:
    # Each of the `threads` must run this, and all at once.
    cdef Job job = (<Job *>given)[0]
    cdef int64_t wave, n_tiles, first, end
    cdef ThreadState before = enter_region(job.region, thread)
    for wave in range(job.n_waves):
        n_tiles = count_tiles(&job.waves[wave], job.p)
        first, end = pieces(n_tiles * thread, threads), pieces(n_tiles * (thread + 1), threads)
        if n_tiles:
            run_tiles(&job, wave, first, end, thread)
            note_done(job.region, wave, 1, threads)
            await_count(&job.region.n_ended.count, wave + 1)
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


cdef int run_waves(
    const Wave *waves, int64_t n_waves, const Pass *p, char *scratch, int64_t scratch_bytes,
    uintptr_t masks, bint fixed_rows, bint hears_signals, do_a_chore,
) except -1:
    cdef Region region
    cdef Job job = Job(waves, n_waves, p, &region)
    region.scratch, region.scratch_bytes = scratch, scratch_bytes
    region.masks = <const CpuMask *>masks
    region.signals_due_ms = now_ms() + SIGNAL_PERIOD_MS if hears_signals else 0
    region.do_a_chore = NULL if do_a_chore is None or p.threads == 1 else <PyObject *>do_a_chore
    region.interrupted = region.n_ended.count = region.n_done.count = 0
    memset(region.taken, 0, min(p.threads, <int>MAX_RUNS) * sizeof(Counter))
    if getpid() == openmp_process:
        with nogil:
            run_with_openmp(&job, fixed_rows)
    else:
        run_with_a_crew(&job, fixed_rows)
    return -1 if region.interrupted else 0  # The exception is pending.


cdef void run_shared(const Step *step, const Pass *p, int64_t tile, char *scratch) noexcept nogil:
    (<Share>step.weight)(<void *>step.bias, tile, scratch)


cdef class Team:
    """A model's threads, for work that is in no plan. Other modules call it through _share.pxd."""

    cdef int threads
    cdef uintptr_t masks
    cdef object masks_owner

    def __cinit__(self, int threads, masks):
        self.threads, self.masks_owner = threads, masks
        self.masks = 0 if masks is None else masks.ctypes.data

    def __reduce__(self):
        return type(None), ()  # A result that is pickled leaves its model's threads behind.

    def share(self, uintptr_t work, uintptr_t job, int64_t n_tiles, int64_t scratch_bytes):
        # All threads take part, however few the tiles: libgomp would end those left out.
        cdef Step step
        cdef Pass p
        cdef Wave wave = Wave(&step, 1)
        memset(&step, 0, sizeof(Step))
        memset(&p, 0, sizeof(Pass))
        step.run, step.weight, step.bias = <uintptr_t>run_shared, work, job
        p.n_rows, p.threads = n_tiles, self.threads
        cdef char *scratch = <char *>PyMem_Malloc(self.threads * scratch_bytes)
        if scratch == NULL:
            raise MemoryError
        try:
            run_waves(&wave, 1, &p, scratch, scratch_bytes, self.masks, False, False, None)
        finally:
            PyMem_Free(scratch)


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

    def count_tiles(self, int64_t wave, arguments):
        """The pieces of work that threads can share in a wave. `arguments` are those of `run`."""
        cdef Pass p = pass_of(arguments)
        return count_tiles(self.waves + wave, &p)

    def run(self, int64_t first, int64_t last, arguments, do_a_chore=None):
        """Run waves first to last - 1 without the GIL. See backends/cpu/program.py's arguments.

        Where the other threads can do without it, the caller's first calls `do_a_chore`, until that
        returns False or the waves have ended.
        """
        cdef Pass p = pass_of(arguments)
        run_waves(
            self.waves + first, last - first, &p, <char *><uintptr_t>arguments.scratch,
            arguments.scratch_bytes, arguments.masks, arguments.fixed_rows, arguments.hears_signals,
            do_a_chore,
        )


cdef Pass pass_of(given):
    return Pass(
        given.n_rows, given.n_logit_rows, given.n_keys, given.threads,
        <const int32_t *><uintptr_t>given.tokens, <const int32_t *><uintptr_t>given.positions,
        <const Walk *><uintptr_t>given.walks, given.n_walks, <char ***><uintptr_t>given.pages,
        <char **><uintptr_t>given.buffers, given.n_slots, <char *><uintptr_t>given.common,
        <float **><uintptr_t>given.kept,
    )
