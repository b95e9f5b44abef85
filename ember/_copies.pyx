"""Copies, adds and searches arrays on a team's threads. New arrays cost mostly page faults."""
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t, uint32_t, uintptr_t
from libc.string cimport memcpy

from ember._share cimport Memory, memory_of, share_out, start_of
from ember._step cimport pieces


cdef enum:
    TILE_BYTES = 1 << 15
    SUMMED_VALUES = 1 << 12  # of a tile, whose target stays in the first-level cache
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


def copy_ranges(list pairs, ranges, team):
    """In each (target, source) of contiguous arrays, copy the same ranges of rows.

    `ranges` is int64 [n, 3]: a first row in the target, one in the source, and a number of rows.
    """
    cdef int64_t i, to, start, size, row_bytes, n_pieces = 0, n_ranges = len(ranges)
    room = bytearray((len(pairs) * n_ranges + 1) * sizeof(Piece))
    cdef Piece *listed = <Piece *>start_of(room)
    cdef Memory target, source
    cdef const int64_t *each = <const int64_t *>start_of(ranges)
    for target_array, source_array in pairs:
        target, source = memory_of(target_array), memory_of(source_array)
        row_bytes = source.n_bytes // max(1, len(source_array))
        for i in range(n_ranges):
            to, start = each[3 * i] * row_bytes, each[3 * i + 1] * row_bytes
            size = each[3 * i + 2] * row_bytes
            if min(to, start, size, target.n_bytes - to - size, source.n_bytes - start - size) < 0:
                raise ValueError("a range lies outside its array")
            size += listed[n_pieces].end
            n_pieces += 1
            listed[n_pieces] = Piece(target.start + to, source.start + start, size)
    copy_pieces(listed, n_pieces, team)


# A target, and its sources among a list of addresses.
ctypedef struct Sum:
    float *target
    int64_t n_values
    const float **terms
    int64_t n_terms


ctypedef struct Sums:
    const Sum *each
    int64_t n_tiles  # of the longest


cdef void sum_tile(void *given, int64_t tile, char *scratch) noexcept nogil:
    cdef const Sums *job = <Sums *>given
    cdef Sum own = job.each[tile // job.n_tiles]
    cdef int64_t first = tile % job.n_tiles * SUMMED_VALUES, term, i
    cdef int64_t count = min(<int64_t>SUMMED_VALUES, own.n_values - first)
    if count <= 0:
        return
    cdef float *out = own.target + first
    cdef const float *x
    memcpy(out, own.terms[0] + first, count * sizeof(float))
    for term in range(1, own.n_terms):
        x = own.terms[term] + first
        for i in range(count):
            out[i] += x[i]


def add_arrays(list sums, team):
    """In each (target, terms) of contiguous float32 arrays, target = terms[0] + terms[1] + ..."""
    cdef int64_t i, n_terms = 0, n_bytes = 0
    for _, terms in sums:
        n_terms += len(terms)
    room = bytearray(len(sums) * sizeof(Sum) + n_terms * sizeof(float *))
    cdef Sum *each = <Sum *>start_of(room)
    cdef const float **listed = <const float **>(each + len(sums))
    cdef Sums job = Sums(each, 0)
    cdef Memory target, source
    for i, (array, terms) in enumerate(sums):
        target = memory_of(array)
        each[i] = Sum(<float *>target.start, target.n_bytes // sizeof(float), listed, len(terms))
        job.n_tiles = max(job.n_tiles, pieces(each[i].n_values, SUMMED_VALUES))
        n_bytes += len(terms) * target.n_bytes
        if not terms:
            raise ValueError("a sum has no terms")
        for term in terms:
            source = memory_of(term)
            if source.n_bytes != target.n_bytes:
                raise ValueError("the arrays differ in size")
            listed[0] = <const float *>source.start
            listed += 1
    team = team if n_bytes >= FEWEST_SHARED else None
    share_out(sum_tile, &job, len(sums) * job.n_tiles, 0, team)


ctypedef struct Search:
    Memory memory
    bint is_finite


cdef void search_array(void *given, int64_t index, char *scratch) noexcept nogil:
    cdef Search *own = <Search *>given + index
    cdef const uint32_t *bits = <const uint32_t *>own.memory.start
    cdef uint32_t carries = 0
    cdef int64_t i
    for i in range(own.memory.n_bytes // 4):  # Only the largest exponent carries into the sign.
        carries |= (bits[i] & 0x7F800000U) + 0x00800000U
    own.is_finite = not carries >> 31


def are_finite(list arrays, team):
    """For each contiguous float32 array, whether all its values are finite."""
    room = bytearray(len(arrays) * sizeof(Search))
    cdef Search *each = <Search *>start_of(room)
    cdef int64_t i, n_bytes = 0
    for i in range(len(arrays)):
        each[i].memory = memory_of(arrays[i])
        n_bytes += each[i].memory.n_bytes
    share_out(search_array, each, len(arrays), 0, team if n_bytes >= FEWEST_SHARED else None)
    return [each[i].is_finite for i in range(len(arrays))]


def address(array):
    """Of an array's first value, or 0 for None. NumPy's own way takes ten times as long."""
    if array is None:
        return 0
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef uintptr_t start = <uintptr_t>view.buf
    PyBuffer_Release(&view)
    return start
