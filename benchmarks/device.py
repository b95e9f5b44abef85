"""Times a model on an OpenCL device: decode against its bandwidth, and prefill against the CPU.

python -P benchmarks/device.py --shape Qwen3-8B --mix Q8_0 --mix Q4_K_M
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import pyopencl as cl

import ember
from ember.audit.speed import CpuLimits
from ember.backends.opencl.driver import choose_device, summary

sys.path.append(str(Path(__file__).parent))
from shapes import model_file

READ_ALL = """
kernel void read_all(global const uint4 *x, global uint *out) {
    uint4 all = 0;
    for (int i = 0; i < 8; i++) all ^= x[(get_group_id(0) * 8 + i) * 256 + get_local_id(0)];
    if ((all.x ^ all.y ^ all.z ^ all.w) == 1) *out = 1;
}
"""
DECODE_STEPS = 32


def seconds(job):
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def bandwidth_meter(device):
    """Reads up to 2 GiB of random bytes, far more than any cache holds, ten times."""
    context = cl.Context([device])
    queue, size = cl.CommandQueue(context), min(2 << 30, device.max_mem_alloc_size) >> 25 << 25
    data, out = (cl.Buffer(context, cl.mem_flags.READ_WRITE, n) for n in (size, 4))
    noise = np.random.default_rng(0).integers(0, 256, 1 << 25, np.uint8)
    for start in range(0, size, noise.size):
        cl.enqueue_copy(queue, data, noise, dst_offset=start)
    kernel = cl.Kernel(cl.Program(context, READ_ALL).build(), "read_all")

    def read():
        for _ in range(10):
            kernel(queue, (size // 128,), (256,), data, out)
        queue.finish()

    read()
    return lambda: 10 * size / seconds(read)


def step_seconds(context, depth, n_sequences=1):
    """Of one step, with the logits copied back. The context holds `depth` tokens a sequence."""
    sequences = list(range(n_sequences))
    batch = ember.Batch([7] * n_sequences, sequences=sequences)
    spent = seconds(lambda: [context.decode(batch) for _ in range(DECODE_STEPS)])
    for sequence in sequences:
        context.truncate(depth, sequence)
    return spent / DECODE_STEPS


def measure(path, args, bytes_a_second):
    started = time.perf_counter()
    model = ember.load(path, None, args.precision, n_gpu_layers=-1, device=args.device)
    print(f"\n{path.name}, {args.precision}: loaded in {time.perf_counter() - started:.1f} s")
    ids = np.random.default_rng(0).integers(0, model.info.vocab_size, max(args.depth, 512)).tolist()
    on_cpu = ember.load(path, args.threads, args.precision)
    n_bytes = CpuLimits(on_cpu).bytes_read()

    for depth, n_sequences in ((16, 1), (args.depth, 1), (16, 8)):
        context = model.context()
        context.decode(ids[:depth], logits="none")
        for _ in range(n_sequences - 1):
            context.fork()
        step_seconds(context, depth, n_sequences)
        rounds = [
            (step_seconds(context, depth, n_sequences), bytes_a_second())
            for _ in range(args.rounds)
        ]
        step, limit = np.median(rounds, axis=0)
        share = np.median([n_bytes / spent / rate for spent, rate in rounds])
        print(
            f"decode, {n_sequences} at depth {depth:<5}{n_sequences / step:9.1f} tokens/s   "
            f"weights at {share:.0%} of {limit / 1e9:.0f} GB/s"
        )

    on_cpu.run(ids[:1])
    for n_tokens in (52, 512):
        model.run(ids[:n_tokens])
        own = [seconds(lambda n=n_tokens: model.run(ids[:n])) for _ in range(args.rounds)]
        started = time.perf_counter()
        expected = on_cpu.run(ids[:n_tokens]).logits
        ratio = (time.perf_counter() - started) / np.median(own)
        assert model.run(ids[:n_tokens]).logits.tobytes() == expected.tobytes()
        print(
            f"prefill of {n_tokens:<14}{n_tokens / np.median(own):9.1f} tokens/s   "
            f"{ratio:.1f} times {args.threads} CPU thread(s), with their bits"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="part of a name (default: a GPU)")
    parser.add_argument("--shape", default="Qwen3-8B", help="one of shapes.py's")
    parser.add_argument("--mix", action="append", help="default: Q8_0")
    parser.add_argument("--precision", default="high")
    parser.add_argument("--depth", type=int, default=2048, help="of the long decode")
    parser.add_argument("--threads", type=int, default=2, help="of the CPU")
    parser.add_argument("--rounds", type=int, default=5, help="on the device; the CPU has one")
    args = parser.parse_args()
    device = choose_device(args.device)
    print(f"{summary(device)}, driver {device.driver_version}")
    meter = bandwidth_meter(device)
    for mix in args.mix or ["Q8_0"]:
        measure(model_file(args.shape, mix), args, meter)


if __name__ == "__main__":
    main()
