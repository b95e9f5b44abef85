"""Is commit B faster or slower than commit A? Builds each in its own environment, and alternates.

python benchmarks/compare_commits.py A B [--patch FILE] [--pairs N] [-- PYTEST_ARGUMENT...]
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from statistics import median

HERE = Path(__file__).absolute().parent
CONFIDENCE = 0.95


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, **options)
    if result.returncode:
        sys.exit(f"{' '.join(result.args)} failed:\n{(result.stdout + result.stderr).decode()}")
    return result.stdout


def build(commit, side, patch, work):
    commit = run("git", "rev-parse", "--verify", commit, cwd=HERE).decode().strip()
    folder = work / f"{side}-{commit}-{zlib.crc32(patch.read_bytes()) if patch else 0:x}"
    if (folder / "env/bin/ember").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    source = folder / "source"
    source.mkdir(parents=True)
    run("tar", "-x", input=run("git", "archive", commit, cwd=HERE.parent), cwd=source)
    if patch:
        run("patch", "-p1", "-i", patch.absolute(), cwd=source)
    run(sys.executable, "-m", "venv", folder / "env")
    run(folder / "env/bin/pip", "install", f"{source}[bench]")
    return folder


def seconds_by_test(folder, arguments):
    """Both sides run this checkout's benchmarks, so only ember differs."""
    results = folder / "results.json"
    run(folder / "env/bin/pytest", *arguments, f"--benchmark-json={results}", cwd=HERE.parent)
    tests = json.loads(results.read_text())["benchmarks"]
    return {test["name"]: test["stats"]["median"] for test in tests}


def interval(ratios):
    """For their median, by Wilcoxon's signed ranks: a noisy neighbour's outliers do little harm."""
    logs = list(map(math.log, ratios))
    means = sorted((a + b) / 2 for i, a in enumerate(logs) for b in logs[i:])
    ways = [1]  # that the ranks 1 to n can give each sum
    for rank in range(1, len(logs) + 1):
        ways = [a + b for a, b in zip(ways + [0] * rank, [0] * rank + ways, strict=True)]
    cut = 0
    while sum(ways[: cut + 2]) <= (1 - CONFIDENCE) / 2 * sum(ways):
        cut += 1
    return [math.exp(each) for each in (means[cut], median(means), means[-1 - cut])]


def verdict(low, high):
    return "slower" if low > 1 else "faster" if high < 1 else "inside noise"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("a")
    parser.add_argument("b")
    parser.add_argument("--patch", type=Path, help="apply this to B")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the builds")
    parser.add_argument("--pairs", type=int, default=30, help="at least 6 (default: 30)")
    parser.add_argument("pytest", nargs="*", default=["benchmarks/test_quick.py"])
    args = parser.parse_intermixed_args()
    if args.pairs < 6:
        parser.error("fewer than 6 pairs give no interval")
    ratios = {}
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(args.keep or temporary).absolute()
        print("building", file=sys.stderr)
        sides = [build(args.a, "a", None, work), build(args.b, "b", args.patch, work)]
        for pair in range(args.pairs):
            print(f"\rpair {pair + 1} of {args.pairs}", end="", file=sys.stderr)
            times = {side: seconds_by_test(side, args.pytest) for side in sides[:: (-1) ** pair]}
            for name, seconds in times[sides[0]].items():
                ratios.setdefault(name, []).append(times[sides[1]][name] / seconds)
    print(file=sys.stderr)
    for name, each in ratios.items():
        low, middle, high = interval(each)
        print(
            f"{name}: B takes {middle:.3f} of A's time "
            f"({CONFIDENCE:.0%}: {low:.3f} to {high:.3f}): {verdict(low, high)}"
        )


if __name__ == "__main__":
    main()
