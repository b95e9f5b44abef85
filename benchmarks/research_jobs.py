"""The research jobs' inputs, and the loop of a process that times them. Both sides import this."""

import gc
import json
import random
import sys
import time
from pathlib import Path

import numpy as np

GPT2 = "openai-community/gpt2"
STORIES = [
    ("When John and Mary went to the shops,{} gave the bag to", " Mary", " John"),
    ("When Tom and James went to the park,{} gave the ball to", " Tom", " James"),
    ("When Dan and Sid went to the shops,{} gave an apple to", " Dan", " Sid"),
    ("After Martin and Amy went to the park,{} gave a drink to", " Martin", " Amy"),
]
CASES = [("<|endoftext|>" + text, *names) for text, a, b in STORIES for names in ((a, b), (b, a))]
CLEAN = [text.format(wrong) for text, _, wrong in CASES]
CORRUPT = [text.format(right) for text, right, _ in CASES]
_, RIGHT, WRONG = zip(*CASES, strict=True)

REPEATS = 5  # of a job that takes a small part of a second
STEPS, SIZES = 5, [100, 300, 1000]  # of EAP-IG, and of the circuits that are run
FIT_STEPS, FIT_RATE = 100, 0.04
N_SEEDS = 256
TEMPERATURE, TOP_P, GUESSES = 0.8, 0.95, 5
HOOK_FACTOR = 1.01
RESAMPLING_TEMPERATURE = 0.6
QUESTION = (
    "A shop sells pens at 3 dollars each and notebooks at 5 dollars each. Maya buys 4 pens and 6 "
    "notebooks, and pays with a 50 dollar note. How much change does she get? Think step by step.\n"
)
SENTENCES = [
    "First I need to find what the pens cost.",
    " Each pen costs 3 dollars, and she buys 4 of them.",
    " So the pens cost 4 times 3, which is 12 dollars.",
    " Next come the notebooks, at 5 dollars each.",
    " She buys 6 of them, so they cost 30 dollars.",
    " Together that makes 12 plus 30, or 42 dollars.",
    " Wait, let me check that I have used the right prices.",
    " Yes, pens are 3 dollars and notebooks are 5.",
    " She pays with 50 dollars, so I subtract 42 from 50.",
    " That leaves 8 dollars of change.",
]


def texts(count, length):
    """Token ids that every vocabulary has. `length` may be a range to draw from."""
    draw = random.Random(0)
    lengths = [length] if isinstance(length, int) else length
    return {
        "prompts": [draw.choices(range(300, 9000), k=draw.choice(lengths)) for _ in range(count)]
    }


def sentence_prefixes(encode):
    """For each sentence of a reply, the ids of all that comes before it."""
    return {"prompts": [encode(QUESTION + "".join(SENTENCES[:n])) for n in range(len(SENTENCES))]}


def pairs(count, encode):
    """The first IOI pairs and their answers, as ids."""
    return {
        "clean": list(map(encode, CLEAN[:count])),
        "corrupt": list(map(encode, CORRUPT[:count])),
        "right": encode("".join(RIGHT[:count])),
        "wrong": encode("".join(WRONG[:count])),
    }


def seeds(width):
    """Random gradients, for the last row of the stream."""
    return np.random.RandomState(0).standard_normal((N_SEEDS, width)).astype(np.float32)


def steered_layer(n_layers):
    return 2 * n_layers // 3


def serve(measure):
    """Answers each line of JSON on stdin, whose entries are the arguments of `measure`."""
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        print(json.dumps(measure(**json.loads(line))), file=answers, flush=True)


def timed(job):
    """A job is a generator: what it does before it first yields is not timed."""
    next(job)
    gc.collect()  # Of the models that earlier jobs left.
    started, used = time.perf_counter(), time.process_time()
    result = next(job)
    times = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - used}
    # getrusage's peak would start at that of the parent process.
    status = Path("/proc/self/status").read_text().split()
    peak = int(status[status.index("VmHWM:") + 1]) * 1024 / 1e6
    job.close()
    return times | {"megabytes": peak, "result": np.ravel(result).astype(float).tolist()}
