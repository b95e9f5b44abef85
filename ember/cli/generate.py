"""Plain `ember`: continue a prompt, or dump what the model makes of it."""

import argparse
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import ember
from ember.api.generation import read_to_end
from ember.api.model import parts_of
from ember.audit.dumps import sidecar_of, write_dumps
from ember.cli import experiment_flags
from ember.cli.arguments import note
from ember.cli.conversation import converse, describe_timings
from ember.cli.generate_flags import parse
from ember.cli.host import describe_host
from ember.cli.lora_flags import adapter_files
from ember.cli.model_flags import check_arch, load_model
from ember.cli.prompt_flags import form_of, read_any_prompt, read_prompt
from ember.cli.sae_flags import files_of
from ember.errors import EmberError
from ember.formats.json_files import json_line, write_json
from ember.formats.output import check_apart, check_outputs
from ember.plan.plan import context_advice
from ember.text.chat import TEMPLATE_KEY

_NOT_IN_JSON = ("manifest", "captures")
_DEMO_PROMPTS = ("The capital of France is", "Once upon a time", "def fibonacci(n):")


def main(argv: list[str]) -> None:
    args = parse(argv)
    if args.interactive:
        job = _Job(args)
        converse(job.model, job.opening, partial(job.generate, reuse=job.model.context()))
    elif args.demo:
        job = _Job(args)
        for text in _DEMO_PROMPTS:
            note(f"prompt: {text}")
            job.generate(job.prompt_of(text))
    elif args.whole_prompt:
        if (whole := read_any_prompt(args)) is None:
            raise EmberError("give the ids with -p or --prompt-file, or pipe them in")
        job = _Job(args)
        job.run(job.ids_of(list(form_of(args).prompt_of(whole))))
    else:
        given = read_prompt(args)
        job = _Job(args)
        job.run(job.prompt_of("The" if given is None else given))


class _Job:
    """A model and an experiment, checked against the flags before any work is done."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        outputs = args.outputs + [sidecar_of(p) for p in (args.dump_logits, args.dump_layers) if p]
        check_outputs(outputs)  # Before a download, too.
        self.media: list[ember.Image | ember.Audio] = [
            ember.Image(path, tiles=not args.one_tile) for path in args.image
        ]
        self.media += map(ember.Audio, args.audio)
        self.model = load_model(args, backend=args.backend, mmproj=args.mmproj)
        inputs = [self.model.path, args.tokenizer, args.prompt_file, *experiment_flags.inputs(args)]
        inputs += [args.messages, *args.image, *args.audio, *files_of(self.model)]
        inputs += [args.json_schema_file, *adapter_files(self.model)]
        check_apart(outputs, inputs)
        check_arch(args.arch, self.model)
        self.experiment = experiment_flags.experiment_of(args, self.model)
        self.limit = self.model.context(args.max_seq_len).n_ctx
        #: The messages that a chat starts with. None if this is no chat.
        self.opening: list[dict[str, str]] | None = None
        if args.chat or (args.interactive and TEMPLATE_KEY in parts_of(self.model).file.metadata):
            self.opening = (
                [] if args.system is None else [{"role": "system", "content": args.system}]
            )
        self.max_tokens = args.max_tokens
        if self.max_tokens is None:
            self.max_tokens = 20 if self.opening is None and not args.constrained else 256
        if args.interactive:  # An unusable tokenizer or template should not wait for a line.
            self._check_length(self.prompt_of("Hello"), 0)

    def prompt_of(self, text: str) -> str | list[int]:
        parts_of(self.model).reader.refuse_if_far_too_long([text, self.opening], self.limit)
        if self.opening is None:
            return self.model.encode([*self.media, text]) if self.media else text
        content = [*self.media, text] if self.media else text
        return self.model.tokenize_chat([*self.opening, {"role": "user", "content": content}])

    def ids_of(self, whole: list[Any]) -> list[int]:
        """Of ids or messages. As in `Model.chat`, the assistant's turn follows the messages."""
        if not self.args.messages:
            return self.model.encode(whole)
        parts_of(self.model).reader.refuse_if_far_too_long(whole, self.limit)
        return self.model.tokenize_chat(whole)

    def run(self, prompt: str | list[int]) -> None:
        if self.args.dump_logits or self.args.dump_layers:
            self.dump(prompt)
        else:
            self.generate(prompt)

    def _check_length(self, prompt: str | list[int], to_generate: int) -> None:
        ids, limit = self.model.tokenize(prompt) if isinstance(prompt, str) else prompt, self.limit
        if not ids:
            raise EmberError("the prompt is empty: there must be at least one token")
        if len(ids) + to_generate > limit:
            more = f" plus {to_generate} to generate" if to_generate else ""
            raise EmberError(
                f"{len(ids)} prompt tokens{more} do not fit the context of {limit}"
                + context_advice(self.model.info, limit)
            )

    @contextmanager
    def _reported(self, trace: ember.Trace | None) -> Iterator[None]:
        """Around one prompt's work: everything that the flags ask to be said or written."""
        args = self.args
        if args.record_model_sha256:
            note(f"model sha256 {self.model.sha256}")
        if args.trace_run_metadata:
            for key, value in describe_host(self.model).items():
                note(f"{key}: {value}")
        experiment_flags.announce(self.experiment)
        try:
            yield
        except EmberError:
            self._report_trace(trace)  # It may well show what went wrong.
            raise
        if args.dump_gguf_metadata:
            write_json(
                args.dump_gguf_metadata, dict(parts_of(self.model).file.metadata), sort_keys=True
            )
        self._report_trace(trace)
        experiment_flags.report(self.experiment)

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
        """With the one setting that only the command line has."""
        assert manifest is not None
        manifest.data["execution"]["max_seq_len"] = self.limit
        return manifest

    def dump(self, prompt: str | list[int]) -> None:
        args, trace = self.args, self._new_trace()
        self._check_length(prompt, 0)
        capture = ["*:after_layer"] if args.dump_layers else []
        with self._reported(trace):
            run = self.model.run(prompt, capture, "last", self.experiment, record=True, trace=trace)
            manifest = self._capped(run.manifest)
            write_dumps(self.model, run, manifest.data, args.dump_logits, args.dump_layers)
            if args.write_run_manifest:
                manifest.save(args.write_run_manifest)
            if not math.isfinite(run.logits.max()):
                note("warning: the logits are not finite; `ember check` finds where that starts")
            for path in filter(None, (args.dump_logits, args.dump_layers)):
                note(f"wrote {path} and {sidecar_of(path)}")

    def generate(
        self, prompt: str | list[int], reuse: ember.Context | None = None
    ) -> ember.Completion:
        """Stream the continuation to stdout, or print one line of JSON."""
        args, trace, record = self.args, self._new_trace(), bool(self.args.write_run_manifest)
        self._check_length(prompt, self.max_tokens)
        settings = self.max_tokens, args.sampler, args.stop, args.logprobs, self.experiment
        stream = self.model.stream(
            prompt, *settings, record=record, trace=trace, speculate=args.speculate, context=reuse
        )
        if args.seed is None and args.temperature and stream.seed is not None:
            note(f"sampling with --seed {stream.seed}")
        with self._reported(trace):
            if not args.json:
                for piece in stream:
                    print(piece, end="", flush=True)
                    time.sleep(args.delay_ms / 1000)
            done = read_to_end(stream)
            print(_as_json(done) if args.json else "", flush=True)
            if record:
                self._capped(done.manifest).save(args.write_run_manifest)
        if args.benchmark:
            note(describe_timings(done))
        if done.valid is False:
            advice = ": raise -n, or bound its length" if done.stop_reason == "max_tokens" else ""
            raise EmberError(f"what was printed must not be used{advice}")
        return done


def _as_json(done: ember.Completion) -> str:
    fields = {name: value for name, value in vars(done).items() if name not in _NOT_IN_JSON}
    fields["logprobs"] = None if done.logprobs is None else done.logprobs.tolist()
    return json_line({"schema_version": 1, **fields, "timings": asdict(done.timings)})
