"""`ember -i`: reads lines, and keeps the history."""

import sys
from collections.abc import Callable

import ember
from ember.api.reader import Form
from ember.cli.arguments import note
from ember.formats.given_prompts import GivenPrompt

_COMMANDS = "/reset forgets the history. /stats shows the last timings. /help. /quit or /exit."


def describe_timings(done: ember.Completion) -> str:
    def rate(tokens: int, seconds: float) -> str:
        speed = f" ({tokens / seconds:.1f} tokens/s)" if seconds else ""
        return f"{tokens} tokens in {1000 * seconds:.1f} ms{speed}"

    timings = done.timings
    prefill = rate(timings.prefill_tokens, timings.prefill_seconds)
    return f"prefill {prefill}; decode {rate(timings.decode_tokens, timings.decode_seconds)}"


def converse(form: Form, generate: Callable[[GivenPrompt], ember.Completion]) -> None:
    """Holds a chat, or else extends one running text. A turn that fails is forgotten."""
    note(_COMMANDS)
    if not form.chat:
        note("this model has no chat template, so the lines form one running text")
    turns: list[dict[str, str]] = []
    last: ember.Completion | None = None
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline().decode("utf-8-sig", "surrogateescape")
        command, text = line.strip().lower(), line.rstrip("\r\n")
        if not line or command in ("/quit", "/exit"):
            return
        if command == "/help":
            note(_COMMANDS)
        elif command == "/stats":
            note(describe_timings(last) if last else "nothing has been generated yet")
        elif command == "/reset":
            turns, last = [], None
        elif command:
            asked = {"role": "user", "content": text}
            shown = (turn["content"] + ("" if turn["role"] == "user" else "\n") for turn in turns)
            try:
                last = generate([*turns, asked] if form.chat else "".join(shown) + text)
                reply = last.message if form.chat else {"role": "assistant", "content": last.text}
                turns += [asked, reply]
            except ember.EmberError as error:
                note(f"error: {error}")
