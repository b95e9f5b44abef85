"""Copies memory on a team's threads. Into new arrays, most of that time is page faults."""
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from ember._share cimport Memory, memory_of, share_out, start_of
from ember._step cimport pieces


cdef enum:
    TILE_BYTES = 1 << 15
    FEWEST_SHARED = 1 << 19  # bytes. Fewer are copied sooner than a thread wakes.


# `end` counts the bytes of this piece and of all before it.
ctypedef struct Piece:
    char *target
    const char *source
    int64_t end


ctypedef struct Copy:
    const Piece *pieces  # after one that is empty
    int64_t n_pieces


cdef void copy_tile(void *given, int64_t tile, char *scratch) noexcept nogil:
    cdef const Copy *job = <Copy *>given
    cdef const Piece *piece = job.pieces
    cdef int64_t at = tile * TILE_BYTES, stop = min(at + TILE_BYTES, piece[job.n_pieces].end)
    cdef int64_t skipped, size, n_left = job.n_pieces
    while n_left > 1:  # To the last piece that ends before this tile.
        if piece[n_left // 2].end <= at:
            piece += n_left // 2
        n_left -= n_left // 2
    while at < stop:
        skipped, size = at - piece.end, min(stop, piece[1].end) - at
        piece += 1
        if size > 0:
            memcpy(piece.target + skipped, piece.source + skipped, size)
            at += size


cdef int copy_pieces(const Piece *listed, int64_t n_pieces, team) except -1:
    cdef Copy job = Copy(listed, n_pieces)
    cdef int64_t n_bytes = listed[n_pieces].end
    team = team if n_bytes >= FEWEST_SHARED else None
    return share_out(copy_tile, &job, pieces(n_bytes, TILE_BYTES), 0, team)


def copy_arrays(list pairs, team):
    """In each (target, source) of contiguous arrays, target[...] = source."""
    room = bytearray((len(pairs) + 1) * sizeof(Piece))
    cdef Piece *listed = <Piece *>start_of(room)
    cdef Memory target, source
    cdef int64_t i
    for i in range(len(pairs)):
        target, source = memory_of(pairs[i][0]), memory_of(pairs[i][1])
        if target.n_bytes != source.n_bytes:
            raise ValueError("the arrays differ in size")
        listed[i + 1] = Piece(target.start, source.start, listed[i].end + source.n_bytes)
    copy_pieces(listed, len(pairs), team)


def copy_ranges(target_array, source_array, ranges, team):
    """`ranges` is int64 [n, 3]: a first byte in the target, one in the source, and a length."""
    room = bytearray((len(ranges) + 1) * sizeof(Piece))
    cdef Piece *listed = <Piece *>start_of(room)
    cdef Memory target = memory_of(target_array), source = memory_of(source_array)
    cdef const int64_t *each = <const int64_t *>start_of(ranges)
    cdef int64_t i, to, start, size
    for i in range(len(ranges)):
        to, start, size = each[3 * i], each[3 * i + 1], each[3 * i + 2]
        if min(to, start, size, target.n_bytes - to - size, source.n_bytes - start - size) < 0:
            raise ValueError("a range lies outside its array")
        listed[i + 1] = Piece(target.start + to, source.start + start, listed[i].end + size)
    copy_pieces(listed, len(ranges), team)


def address(array):
    """Of an array's first value, or 0 for None. NumPy's own way takes ten times as long."""
    if array is None:
        return 0
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef uintptr_t start = <uintptr_t>view.buf
    PyBuffer_Release(&view)
    return start
