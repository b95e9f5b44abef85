"""Walks GGUF's arrays of strings. Vocabularies have up to a million, too many for Python's loop."""
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport uint64_t
from libc.string cimport memcpy


def walk(const unsigned char[::1] data, uint64_t at, uint64_t count, list strings=None):
    """Where `count` strings from `at` end, or -1 if past the data. Appends them to `strings`."""
    cdef uint64_t size = data.shape[0], length, _index
    for _index in range(count):
        if at > size or size - at < 8:
            return -1
        memcpy(&length, &data[at], 8)
        at += 8
        if length > size - at:
            return -1
        if strings is not None:
            strings.append(PyUnicode_DecodeUTF8(<const char *>&data[0] + at, length, "replace"))
        at += length
    return at
