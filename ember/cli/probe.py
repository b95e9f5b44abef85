"""ember 0.1's `--probe` flags, which answer with the `ember extract` command that replaces them."""

import shlex
from itertools import product
from pathlib import Path

from ember.cli.arguments import Parser
from ember.cli.model_flags import DEFAULT_MODEL

_POSITIONS = {
    "last": ["--token-position", "prompt_final"],
    "prompt_mean": ["--token-position", "full_prompt_mean"],
    "root": ["--token-position", "word_mean", "--word-field", "root"],
    "pattern": ["--token-position", "word_mean", "--word-field", "pattern"],
}


def answer(argv: list[str]) -> None:
    """Exits as bad usage does."""
    parser = Parser("ember", "")
    add = parser.add_argument
    add("-m", "--model", default=DEFAULT_MODEL)
    for flag in ("--arch", "--tokenizer", "--max-seq-len", "--probe-output-dir"):
        add(flag)
    add("--probe-stimuli", default="stimuli/nonce_root_pattern.json")
    add("--probe-output", default="data/activations.npy")
    add("--probe-output-prefix", default="probe")
    add("--probe-template", "--probe-templates", default="en_zero")
    add("--probe-position", "--probe-positions", default="last")
    args, _ = parser.parse_known_args(argv)
    common = ["ember", "extract", "--samples", args.probe_stimuli]
    for name in ("model", "arch", "tokenizer", "max_seq_len"):
        common += [f"--{name.replace('_', '-')}", vars(args)[name]] if vars(args)[name] else []
    pairs = list(product(args.probe_template.split(","), args.probe_position.split(",")))
    commands = []
    for template, position in pairs:
        if position not in _POSITIONS:
            parser.error(f"a probe position is one of {', '.join(_POSITIONS)}, not {position!r}")
        out = args.probe_output.removesuffix(".npy")
        if len(pairs) > 1 or args.probe_output_dir:
            name = f"{args.probe_output_prefix}_{template}_{position}"
            out = str(Path(args.probe_output_dir or "data/probe_matrix", name))
        own = ["--out", out, "--prompt-template", f"{{prompts.{template}}}", *_POSITIONS[position]]
        commands.append(shlex.join(common + own) + "\n")
    about = (
        "--probe is now `ember extract`, which writes an array for each layer and generates no text"
    )
    parser.exit(2, f"ember: error: {about}. Run:\n{''.join(commands)}")
