"""Probabilities and sampling in NumPy, with the operations that stored results were made by."""

import decimal
import math
from collections import Counter
from functools import cache
from itertools import accumulate, repeat

import numpy as np

DIGITS = decimal.Context(24, decimal.ROUND_HALF_EVEN, -999_999, 999_999, traps=[])


@cache
def _table():
    def powers(exponent, count):
        factors = repeat(DIGITS.exp(decimal.Decimal(exponent)), count - 1)
        return list(map(float, accumulate(factors, DIGITS.multiply, initial=decimal.Decimal(1))))

    return np.outer(powers(-1, 747), powers(-1 / 256, 256)).ravel()


@np.errstate(all="ignore")
def exp_below_zero(x):
    rest = np.maximum(x, -746) * -256
    whole = np.rint(rest)
    rest -= whole
    series = rest * (1 / 24 / 256**4)
    for factor in (-1 / 6 / 256**3, 1 / 2 / 256**2, -1 / 256):
        series = (series + factor) * rest
    return (series + 1) * _table().take(whole.astype(np.intp), mode="clip")


def _total(terms):
    total = 0.0
    for start in range(0, len(terms), 8192):
        total += float(terms[start : start + 8192].sum())
    return total


@np.errstate(all="ignore")
def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - float(DIGITS.ln(decimal.Decimal(_total(exp_below_zero(shifted)))))


@np.errstate(all="ignore")
def kl(expected, actual):
    p, q = log_softmax(expected), log_softmax(actual)
    shares = exp_below_zero(p)
    total = _total(np.where(shares != 0, shares * (p - q), shares))
    return total if math.isnan(total) else max(0.0, total)


def _fma(a, b, c):
    """The product is exact in float64. Rounding the sum twice differs once in 2^29 cases."""
    a, b, c = (np.float32(x).astype(np.float64) for x in (a, b, c))
    return (a * b + c).astype(np.float32)


@np.errstate(all="ignore")
def weights(logits, top):
    """simd/formulas.h's exp of each logit less `top`."""
    x = logits - np.float32(top)
    n = _fma(x, float.fromhex("0x1.715476p0"), 3 * 2.0**22) - np.float32(3 * 2**22)
    r = _fma(n, float.fromhex("0x1.05c610p-29"), _fma(n, float.fromhex("-0x1.62e430p-1"), x))
    series = np.float32(1) / 5040
    for divisor in (720, 120, 24, 6, 2):
        series = _fma(r, series, np.float32(1) / divisor)
    power = np.exp2(n)
    return np.where(x < -86, np.float32(0), _fma(power, _fma(r * r, series, r), power))


def _passing(each, target, side):
    totals = np.add.reduceat(each, np.arange(0, len(each), 256)).cumsum(dtype=float)
    block = int(np.searchsorted(totals, target * totals[-1], side))
    within = each[block * 256 :][:256].cumsum(dtype=float)
    before = totals[block - 1] if block else 0.0
    share = min((target * totals[-1] - before) / (totals[block] - before), 1 - 2**-52)
    return block * 256 + int(np.searchsorted(within, share * within[-1], side))


def best(logits, count):
    return np.sort(np.argsort(-logits, kind="stable")[:count])


def _nucleus_size(logits, p):
    top = float(logits.max())
    total = float(weights(logits, top).sum())
    floor = top + math.log(total * (1 - p) / len(logits) / 2)
    ranked = weights(np.sort(logits[logits >= floor])[::-1], top)
    return _passing(ranked, min(p * total / float(ranked.sum()), 1), "left") + 1


@np.errstate(all="ignore")
def filtered(logits, steps, history=()):
    """The ids and logits that are left after a chain's described steps."""
    ids, logits = np.arange(len(logits)), logits.copy()
    for step in steps:
        kind, count = step["step"], len(ids)
        if kind == "temperature" and np.isfinite((logits / step["value"]).max()):
            logits /= step["value"]
        elif kind in ("temperature", "top_k"):
            count = step.get("k", 1)
        elif kind == "top_p" and step["p"] < 1:
            count = max(_nucleus_size(logits, step["p"]), step["min_keep"])
        elif kind == "min_p" and step["p"]:
            count = max((logits >= logits.max() + math.log(step["p"])).sum(), step["min_keep"])
        elif kind == "logit_bias":
            for token, bias in step["biases"]:
                own = logits[ids == token].astype(float)
                logits[ids == token] = -np.inf if bias is None else own + bias
        elif kind == "penalties":
            for token, times in Counter(history[-step["last_n"] :]).items():
                own = logits[ids == token].astype(float)
                own = np.where(own > 0, own / step["repeat"], own * step["repeat"])
                logits[ids == token] = own - times * step["frequency"] - step["presence"]
        kept = best(logits, count)
        ids, logits = ids[kept], logits[kept]
    return ids, logits


def draw(ids, logits, uniform):
    return int(ids[_passing(weights(logits, logits.max()), uniform, "right")])
