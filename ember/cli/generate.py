"""Plain `ember`: continue a prompt, or dump what the model makes of it."""

import argparse
import io
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import ember
from ember.cli.arguments import check_arch, check_outputs, note
from ember.cli.dumps import sidecar_of, write_dumps
from ember.cli.generate_flags import DEFAULT_MODEL, parse
from ember.cli.host import describe_host
from ember.errors import EmberError
from ember.experiments import ActivationStats, ZeroLayerOutput
from ember.formats.json_files import write_json

_DEMO_PROMPTS = ("The capital of France is", "Once upon a time", "def fibonacci(n):")
_COMMANDS = "Each line is continued on its own. /stats: last timings. /help. /quit or /exit."


def main(argv: list[str]) -> None:
    args = parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    job = _Job(args)
    if args.dump_logits or args.dump_layers:
        job.dump()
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
        outputs = args.outputs + [sidecar_of(p) for p in (args.dump_logits, args.dump_layers) if p]
        check_outputs(outputs)  # Before a download, too.
        if args.model is None:
            note(f"no --model given, so using {DEFAULT_MODEL}")
        self.model = ember.load(
            DEFAULT_MODEL if args.model is None else args.model,
            threads=args.threads,
            backend=args.backend,
            tokenizer=args.tokenizer,
        )
        check_outputs(outputs, inputs=[self.model.path, args.tokenizer])
        check_arch(args.arch, self.model)
        if self.experiment:
            self.experiment.sites(self.model.info)
        self.limit = self.model.context(args.max_seq_len).n_ctx
        if args.interactive:
            self.model.tokenize("")  # An unusable tokenizer should not wait for the first line.

    def _check_length(self, prompt: str, to_generate: int) -> None:
        ids, limit = self.model.tokenize(prompt), self.limit
        if not ids:
            raise EmberError("the prompt is empty: there must be at least one token")
        if len(ids) + to_generate > limit:
            more = f" plus {to_generate} to generate" if to_generate else ""
            raise EmberError(f"{len(ids)} prompt tokens{more} do not fit the context of {limit}")

    @contextmanager
    def _reported(self, trace: ember.Trace | None) -> Iterator[None]:
        """Around one prompt's work: everything that the flags ask to be said or written."""
        args = self.args
        if args.record_model_sha256:
            note(f"model sha256 {self.model.sha256}")
        if args.trace_run_metadata:
            for key, value in describe_host(self.model).items():
                note(f"{key}: {value}")
        zeroing = self.experiment
        if isinstance(zeroing, ZeroLayerOutput):
            note(f"{zeroing.name} is active: zeroing {zeroing.layer}:{zeroing.stage}")
        yield
        if args.dump_gguf_metadata:
            write_json(args.dump_gguf_metadata, dict(self.model._file.metadata), sort_keys=True)
        if trace:
            if args.trace_out:
                trace.save(args.trace_out)
            if args.trace_chrome:
                trace.save_chrome(args.trace_chrome)
            print(trace.profile(), file=sys.stderr)
        if isinstance(zeroing, ZeroLayerOutput):
            note(f"{zeroing.name} made {zeroing.interventions} intervention(s)")
        elif isinstance(stats := self.experiment, ActivationStats):
            note(f"{stats.name} wrote {len(stats.records)} records to {stats.path}")

    def _new_trace(self) -> ember.Trace | None:
        return ember.Trace(self.args.trace_values == "summary") if self.args.trace else None

    def _capped(self, manifest: ember.Manifest | None) -> ember.Manifest:
        """With the one setting that only the command line has."""
        assert manifest is not None
        manifest.data["execution"]["max_seq_len"] = self.limit
        return manifest

    def dump(self) -> None:
        args, trace = self.args, self._new_trace()
        self._check_length(args.prompt, 0)
        capture = ["*:after_layer"] if args.dump_layers else []
        with self._reported(trace):
            run = self.model.run(
                args.prompt, capture, "last", self.experiment, record=True, trace=trace
            )
            manifest = self._capped(run.manifest)
            write_dumps(self.model, run, manifest.data, args.dump_logits, args.dump_layers)
            if args.write_run_manifest:
                manifest.save(args.write_run_manifest)
            for path in filter(None, (args.dump_logits, args.dump_layers)):
                note(f"wrote {path} and {sidecar_of(path)}")

    def generate(self, prompt: str) -> str:
        """Stream the continuation to stdout, and return a line of timings."""
        args, trace, record = self.args, self._new_trace(), bool(self.args.write_run_manifest)
        self._check_length(prompt, args.max_tokens)
        stream = self.model.stream(
            prompt,
            args.max_tokens,
            args.sampler,
            experiment=self.experiment,
            record=record,
            trace=trace,
        )
        if args.seed is None and stream.seed is not None:
            note(f"sampling with --seed {stream.seed}")
        with self._reported(trace):
            for piece in stream:
                print(piece, end="", flush=True)
                time.sleep(args.delay_ms / 1000)
            print(flush=True)
            assert stream.completion is not None
            if record:
                self._capped(stream.completion.manifest).save(args.write_run_manifest)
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
