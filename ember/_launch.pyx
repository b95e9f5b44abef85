"""Enqueues a list of OpenCL kernels without returning to Python between them.

The caller passes the addresses of the driver's two functions, so ember builds without OpenCL.
"""
from libc.stdint cimport int32_t, int64_t, uint32_t, uintptr_t


ctypedef int32_t (*SetArgument)(
    void *kernel, uint32_t index, size_t size, const void *value
) noexcept nogil

ctypedef int32_t (*Enqueue)(
    void *queue, void *kernel, uint32_t n_dimensions, const size_t *offset, const size_t *items,
    const size_t *group, uint32_t n_events, const void *events, void *event,
) noexcept nogil

# After it come `n_buffers` handles, and then `n_numbers` numbers that are passed as one struct.
ctypedef struct Launch:
    int64_t kernel
    int64_t items           # in a work group
    int64_t groups[3]       # A launch with none is skipped.
    int64_t n_buffers
    int64_t n_numbers


cdef int32_t launch_one(
    SetArgument set_argument, Enqueue enqueue, void *queue, const Launch *launch
) noexcept nogil:
    cdef const int64_t *arguments = <const int64_t *>(launch + 1)
    cdef size_t items[3]
    cdef size_t group[3]
    cdef int32_t i, status
    for i in range(3):
        group[i] = 1 if i else launch.items
        items[i] = launch.groups[i] * group[i]
        if not items[i]:
            return 0
    for i in range(launch.n_buffers + 1):
        status = set_argument(
            <void *>launch.kernel, i, 8 * (1 if i < launch.n_buffers else launch.n_numbers),
            arguments + i,
        )
        if status:
            return status
    return enqueue(queue, <void *>launch.kernel, 3, NULL, items, group, 0, NULL, NULL)


def launch_all(
    uintptr_t set_argument, uintptr_t enqueue, uintptr_t queue, const int64_t[::1] words
):
    """`words` is launches, one after another. Returns OpenCL's first error code, or 0."""
    cdef const Launch *launch
    cdef int64_t at = 0
    cdef int32_t status = 0
    with nogil:
        while at < words.shape[0] and not status:
            launch = <const Launch *>&words[at]
            status = launch_one(<SetArgument>set_argument, <Enqueue>enqueue, <void *>queue, launch)
            at += sizeof(Launch) // 8 + launch.n_buffers + launch.n_numbers
    return status
