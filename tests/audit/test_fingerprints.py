import hashlib
import struct

import numpy as np

from ember.audit import fingerprints


def test_the_fingerprints_of_ember_0_1():
    assert fingerprints.fingerprint(np.array([3, 4], np.float32)) == 1793966071118510769
    ramp = np.arange(130, dtype=np.float32).reshape(2, 65)
    assert fingerprints.fingerprint(ramp) == 14306989276963080217


def test_the_hash_is_of_row_major_little_endian_bytes():
    values = np.array([[1, 3], [2, 4]], np.float32).T
    assert fingerprints.sha256(values) == hashlib.sha256(struct.pack("<4f", 1, 2, 3, 4)).hexdigest()


def test_norm_and_maximum():
    assert fingerprints.l2_norm(np.array([3, -4], np.float32) * 2**100) == 5 * 2**100
    assert fingerprints.abs_max(np.array([1, np.nan, -2], np.float32)) == 2
