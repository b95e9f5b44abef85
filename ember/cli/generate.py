"""Plain `ember`: continue a prompt, or dump its logits."""

import argparse
import io
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import ember
from ember.cli.arguments import note
from ember.cli.generate_flags import DEFAULT_MODEL, parse
from ember.errors import EmberError
from ember.experiments import ActivationStats, ZeroLayerOutput
from ember.formats.output import check_writable, whole_file

_DEMO_PROMPTS = ("The capital of France is", "Once upon a time", "def fibonacci(n):")
_COMMANDS = "Each line is continued on its own. /stats: last timings. /help. /quit or /exit."


def main(argv: list[str]) -> None:
    args = parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    job = _Job(args)
    if args.dump_logits:
        job.dump_logits(args.dump_logits)
    elif args.interactive:
        job.converse()
    elif args.demo:
        for prompt in _DEMO_PROMPTS:
            note(f"prompt: {prompt}")
            job.generate(prompt)
    else:
        job.generate(args.prompt)


class _Job:
    """A model and an experiment, checked against the flags before any work is done."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.experiment: ember.Experiment | None = next(iter(args.zero_layer_output), None)
        if args.activation_stats:
            self.experiment = ActivationStats(args.activation_stats)
        if args.dump_logits:
            check_writable(args.dump_logits)
        if args.model is None:
            note(f"no --model given, so using {DEFAULT_MODEL}")
        self.model = ember.load(
            DEFAULT_MODEL if args.model is None else args.model,
            threads=args.threads,
            backend=args.backend,
            tokenizer=args.tokenizer,
        )
        info = self.model.info
        if args.arch not in (None, info.architecture):
            raise EmberError(f"--arch is {args.arch}, but {self.model.path} is {info.architecture}")
        if self.experiment:
            self.experiment.sites(info)
        files = [self.model.path, args.tokenizer, args.activation_stats, args.dump_logits]
        resolved = [Path(file).resolve() for file in files if file]
        if len(set(resolved)) < len(resolved):
            raise EmberError("an output would overwrite the model, the tokenizer or another output")

    def _prompt_ids(self, prompt: str, to_generate: int) -> list[int]:
        ids, limit = self.model.tokenize(prompt), self.model.context(self.args.max_seq_len).n_ctx
        if not ids:
            raise EmberError("the prompt is empty: there must be at least one token")
        if len(ids) + to_generate > limit:
            more = f" plus {to_generate} to generate" if to_generate else ""
            raise EmberError(f"{len(ids)} prompt tokens{more} do not fit the context of {limit}")
        return ids

    @contextmanager
    def _announced(self) -> Iterator[None]:
        zeroing = self.experiment
        if isinstance(zeroing, ZeroLayerOutput):
            note(f"{zeroing.name} is active: zeroing {zeroing.layer}:{zeroing.stage}")
        yield
        if isinstance(zeroing, ZeroLayerOutput):
            note(f"{zeroing.name} made {zeroing.interventions} intervention(s)")
        elif isinstance(stats := self.experiment, ActivationStats):
            note(f"{stats.name} wrote {len(stats.records)} records to {stats.path}")

    def dump_logits(self, path: Path) -> None:
        ids = self._prompt_ids(self.args.prompt, 0)
        with self._announced():
            logits = self.model.run(ids, experiment=self.experiment).logits
            with whole_file(path) as draft, draft.open("wb") as file:
                np.save(file, logits)
        note(f"wrote logits of shape {logits.shape} to {path}")

    def generate(self, prompt: str) -> str:
        """Stream the continuation to stdout, and return a line of timings."""
        args = self.args
        ids = self._prompt_ids(prompt, args.max_tokens)
        stream = self.model.stream(ids, args.max_tokens, args.sampler, experiment=self.experiment)
        if args.seed is None and stream.seed is not None:
            note(f"sampling with --seed {stream.seed}")
        with self._announced():
            for piece in stream:
                print(piece, end="", flush=True)
                time.sleep(args.delay_ms / 1000)
            print(flush=True)
        assert stream.completion is not None
        timings = stream.completion.timings
        line = (
            f"prefill {_rate(timings.prefill_tokens, timings.prefill_seconds)}; "
            f"decode {_rate(timings.decode_tokens, timings.decode_seconds)}"
        )
        if args.benchmark:
            note(line)
        return line

    def converse(self) -> None:
        note(_COMMANDS)
        timings = "nothing has been generated yet"
        while True:
            print("> ", end="", file=sys.stderr, flush=True)
            line = sys.stdin.readline()
            command = line.strip().lower()
            if not line or command in ("/quit", "/exit"):
                return
            if command in ("/help", "/stats"):
                note(_COMMANDS if command == "/help" else timings)
            elif command:
                try:
                    timings = self.generate(line.rstrip("\r\n"))
                except EmberError as error:
                    note(f"error: {error}")


def _rate(tokens: int, seconds: float) -> str:
    speed = f" ({tokens / seconds:.1f} tokens/s)" if seconds else ""
    return f"{tokens} tokens in {1000 * seconds:.1f} ms{speed}"
