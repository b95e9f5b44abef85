"""Plain `ember`: continue a prompt, or dump what the model makes of it."""

from __future__ import annotations

import argparse
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ember
from ember.api.access import parts_of, reader_of
from ember.api.generation import read_to_end
from ember.cli.arguments import note
from ember.cli.flags import experiments
from ember.cli.flags.generation import parse
from ember.cli.flags.models import load_model
from ember.cli.flags.prompts import form_of, read_any_prompt
from ember.errors import EmberError
from ember.formats.given_prompts import GivenPrompt
from ember.formats.json_files import json_line, write_json
from ember.formats.output import check_apart, check_outputs
from ember.plan.plan import context_advice
from ember.text.encoded import Encoded

_NOT_IN_JSON = ("manifest", "captures")
_DEMO_PROMPTS = ("The capital of France is", "Once upon a time", "def fibonacci(n):")


def main(argv: list[str]) -> None:
    args = parse(argv)
    if args.interactive:
        from ember.cli.conversation import converse

        generation = _Generation(args)
        reuse = generation.model.context()
        converse(generation.form, lambda given: generation.generate(generation.read(given), reuse))
    elif args.demo:
        generation = _Generation(args)
        for text in _DEMO_PROMPTS:
            note(f"prompt: {text}")
            generation.generate(generation.read(text))
    else:
        if (given := read_any_prompt(args)) is None and args.whole_prompt:
            raise EmberError("give the ids with -p or --prompt-file, or pipe them in")
        generation = _Generation(args)
        run = generation.dump if args.dump_logits or args.dump_layers else generation.generate
        run(generation.read("The" if given is None else given))


def _sidecars(args: argparse.Namespace) -> list[Path]:
    if not (dumps := [path for path in (args.dump_logits, args.dump_layers) if path]):
        return []
    from ember.audit.dumps import sidecar_of

    return list(map(sidecar_of, dumps))


class _Generation:
    """A model and an experiment, checked against the flags before any work is done."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        outputs = args.outputs + _sidecars(args)
        check_outputs(outputs)  # This check comes before any download.
        self.media = [
            ember.Image(path, tiles=not args.one_tile) if kind == "image" else ember.Audio(path)
            for kind, path in args.media
        ]
        self.model = load_model(args, backend=args.backend, mmproj=args.mmproj)
        inputs = [self.model.path, args.tokenizer, args.prompt_file, *experiments.inputs(args)]
        inputs += [args.messages, *(path for _, path in args.media), args.json_schema_file]
        check_apart(outputs, inputs)
        if args.interactive and reader_of(self.model).is_for_chats:
            args.chat = True  # An edit's own prompts are then chats too.
        self.form = form_of(args)
        self.experiment = experiments.experiment_of(args, self.model)
        self.limit = self.model.info.context_length
        if args.max_seq_len is not None:
            self.limit = self.model.context(args.max_seq_len).n_ctx
        self.max_tokens = args.max_tokens
        if self.max_tokens is None:
            self.max_tokens = 256 if self.form.chat or args.constrained else 20
        if args.interactive:  # An unusable tokenizer or template should not wait for a line.
            self._fitting(self.read("Hello"), 0)

    def read(self, given: GivenPrompt) -> Encoded:
        prompt: Any = given
        if self.media:
            prompt = [*self.media, given]
            prompt = [{"role": "user", "content": prompt}] if self.form.chat else prompt
        reader = reader_of(self.model)
        reader.refuse_if_far_too_long([prompt, self.form.system], self.limit)
        return reader.one(self.form.prompt_of(prompt), any_length=True)

    def _fitting(self, prompt: Encoded, to_generate: int) -> str | list[int]:
        """A text is handed on as it was typed, so that a manifest has it."""
        if len(prompt.ids) + to_generate > self.limit:
            more = f" plus {to_generate} to generate" if to_generate else ""
            raise EmberError(
                f"{len(prompt.ids)} prompt tokens{more} do not fit the context of {self.limit}"
                + context_advice(self.model.info, self.limit)
            )
        return prompt.ids if prompt.typed is None else prompt.typed

    @contextmanager
    def _reported(self, trace: ember.Trace | None) -> Iterator[None]:
        """Says and writes what the flags ask for, before and after one prompt's work."""
        args = self.args
        if args.record_model_sha256:
            note(f"model sha256 {self.model.sha256}")
        if args.trace_run_metadata:
            from ember.cli.host import describe_host

            for key, value in describe_host(self.model).items():
                note(f"{key}: {value}")
        experiments.announce(self.experiment)
        try:
            yield
        except EmberError:
            self._report_trace(trace)  # The trace may show what went wrong.
            raise
        if args.dump_gguf_metadata:
            metadata = dict(parts_of(self.model).file.metadata)
            write_json(args.dump_gguf_metadata, metadata, sort_keys=True)
        self._report_trace(trace)
        experiments.report(self.experiment)

    def _report_trace(self, trace: ember.Trace | None) -> None:
        if trace:
            if self.args.trace_out:
                trace.save(self.args.trace_out)
            if self.args.trace_chrome:
                trace.save_chrome(self.args.trace_chrome)
            print(trace.profile(), file=sys.stderr)

    def _new_trace(self) -> ember.Trace | None:
        return ember.Trace(self.args.trace_values == "summary") if self.args.trace else None

    def _capped(self, manifest: ember.Manifest | None) -> ember.Manifest:
        """Adds --max-seq-len to the manifest, since the library has no such setting."""
        assert manifest is not None
        manifest.data["execution"]["max_seq_len"] = self.limit
        return manifest

    def dump(self, read: Encoded) -> None:
        from ember.audit.dumps import sidecar_of, write_dumps

        args, trace = self.args, self._new_trace()
        prompt = self._fitting(read, 0)
        capture = ["*:after_layer"] if args.dump_layers else []
        with self._reported(trace):
            run = self.model.run(prompt, capture, "last", self.experiment, record=True, trace=trace)
            manifest = self._capped(run.manifest)
            write_dumps(self.model, run, manifest, args.dump_logits, args.dump_layers)
            if args.write_run_manifest:
                manifest.save(args.write_run_manifest)
            if not math.isfinite(run.logits.max()):
                note("warning: the logits are not finite; `ember check` finds where that starts")
            for path in filter(None, (args.dump_logits, args.dump_layers)):
                note(f"wrote {path} and {sidecar_of(path)}")

    def _print(self, stream: ember.Stream) -> None:
        """In a chat or under a constraint, the answer goes to stdout and a thought to stderr."""
        is_split, thought, answer = self.form.chat or self.args.constrained, "", ""
        for piece in stream:
            if is_split:
                earlier, thought = thought, stream.thought or ""
                label = "ember: thought: " if thought and not earlier else ""
                printed, answer = answer, stream.answer or ""
                end = "\n" if thought and answer and not printed else ""
                print(label + thought.removeprefix(earlier), end=end, file=sys.stderr, flush=True)
                piece = answer.removeprefix(printed)
            print(piece, end="", flush=True)
            time.sleep(self.args.delay_ms / 1000)
        if thought and not answer:
            print(file=sys.stderr)

    def generate(self, read: Encoded, reuse: ember.Context | None = None) -> ember.Completion:
        """Stream the continuation to stdout, or print one line of JSON."""
        args, trace, record = self.args, self._new_trace(), bool(self.args.write_run_manifest)
        prompt = self._fitting(read, self.max_tokens)
        settings = self.max_tokens, args.sampler, args.stop, args.logprobs, self.experiment
        stream = self.model.stream(
            prompt, *settings, record=record, trace=trace, speculate=args.speculate, context=reuse
        )
        if args.seed is None and args.temperature and stream.seed is not None:
            note(f"sampling with --seed {stream.seed}")
        with self._reported(trace):
            if not args.json:
                self._print(stream)
            done = read_to_end(stream)
            print(_as_json(done) if args.json else "", flush=True)
            if record:
                self._capped(done.manifest).save(args.write_run_manifest)
        if args.benchmark:
            from ember.cli.conversation import describe_timings

            note(describe_timings(done))
        is_cut = done.stop_reason == "max_tokens"
        if done.valid is False:
            advice = ": raise -n, or bound its length" if is_cut else ""
            raise EmberError(f"what was printed must not be used{advice}")
        if done.answer is None:
            note(f"the reply ended before its answer{': raise -n' if is_cut else ''}")
        return done


def _as_json(done: ember.Completion) -> str:
    fields = {name: value for name, value in vars(done).items() if name not in _NOT_IN_JSON}
    fields["logprobs"] = None if done.logprobs is None else done.logprobs.tolist()
    return json_line({"schema_version": 1, **fields, "timings": asdict(done.timings)})
