"""Write many prompts' activations to a run directory.

Run the same command again to resume.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import ember
from ember.cli.arguments import (
    Parser,
    at_least,
    checked,
    index_list,
    note,
    position_list,
    site_list,
)
from ember.cli.flags import experiments, jobs, models, prompts
from ember.convert.sources import from_ollama, is_checkpoint
from ember.errors import EmberError
from ember.formats.mapped_file import sha256_at
from ember.research import ablation_sweep, extract
from ember.research.extraction.config import read_config
from ember.research.extraction.settings import POSITIONS, SETTING_NAMES

# A config file's keys that have another name here.
_RENAMED = {
    "model_path": "model",
    "input_jsonl_path": "samples",
    "output_dir": "out",
    "architecture": "arch",
    "tokenizer_path": "tokenizer",
}
_OPTIONS = ("layers", "sites", "run_id", *SETTING_NAMES)
# Keys that config files written for ember 0.1 may have. They are accepted and ignored, since
# batching, resuming and hashing always happen.
_SETTLED = ("batch_size", "resume", "record_model_sha256", "llama_cpp_binary")
_FIXED = {"dtype": "f32", "output_format": "npy"}
# What a run's config cannot hold, with the argument and the flag that give it.
_LEFT_OUT = {"experiment": ("experiments", "--edit"), "saes": ("sae", "--sae")}


def _occurrence(text: str) -> int | str:
    return int(text) if text.strip().lstrip("-").isdecimal() else text


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parser() -> Parser:
    parser = Parser("ember extract", __doc__)
    group = parser.add_argument_group("input and output")
    add = group.add_argument
    add("--config", type=Path, metavar="FILE", help="TOML or JSON; flags override its keys")
    add("--samples", metavar="FILE", help="JSON Lines, CSV, or one prompt a line")
    prompts.add_input_format(group)
    add("--out", metavar="DIR", help="the run directory to make")
    add("--prompt-template", metavar="TEXT", help="with fields in braces (default: {prompt})")
    prompts.add_chat(group)
    about = "a sample's other fields to keep, such as label,split (default: all)"
    add("--keep-fields", type=_names, action="extend", metavar="LIST", help=about)
    add("--sample-id-field", metavar="NAME", help="the field with a sample's id (default: id)")
    about = "store no words or ids of the prompts"
    add("--prompt-hashes-only", action="store_true", default=None, help=about)
    add = parser.add_argument_group("what to extract").add_argument
    about = "outputs of 0,4-7,-1 (default: all)"
    add("--layers", type=checked(index_list), action="extend", metavar="LIST", help=about)
    about = "such as '*:heads'. Both flags may be repeated"
    add("--sites", type=site_list, action="extend", metavar="LIST", help=about)
    about = f"{', '.join(POSITIONS)} (default: prompt_final)"
    add("--token-position", choices=POSITIONS, metavar="WHICH", help=about)
    about = "such as assistant or 3:. Their mean is kept, unless --token-position is given"
    add("--positions", type=checked(position_list), metavar="LIST", help=about)
    add("--word-field", metavar="NAME", help="the field with the word to find (default: word)")
    about = "accept a word that is found only inside another"
    add("--word-parts", action=argparse.BooleanOptionalAction, help=about)
    about = "whether a vector may take in position 0, which is often huge (default: apart)"
    add("--first-position", choices=jobs.choices_of(ablation_sweep, "first_position"), help=about)
    add("--occurrence", type=_occurrence, metavar="WHICH", help="first, last, N from 1, or a field")
    add("--window", type=at_least(1), metavar="N", help="tokens read at once, for long texts")
    add("--stride", type=at_least(1), metavar="N", help="how far it moves (default: half)")
    add("--write-logits", action="store_true", default=None, help="also the last token's logits")
    group = models.add_model_group(parser, default="the config's")
    models.add_arch(group)
    group.add_argument("--max-seq-len", type=at_least(1), metavar="N", help="refuse longer prompts")
    group.add_argument("--backend", metavar="NAME", help="native (the default) or reference")
    jobs.add_scheduler(group)
    experiments.add_group(parser)
    parser.set_defaults(run_id=None, run_metadata=None, long_rope=None)
    return parser


def _fill_from_config(args: argparse.Namespace) -> dict[str, list[str]]:
    """Returns the recorded hashes of the files that no flag has replaced, by the flag's name."""
    if args.layers or args.sites:  # These two are one choice, so either flag overrides both keys.
        args.layers, args.sites = args.layers or [], args.sites or []
    config = read_config(args.config)
    for key in config.pop("left_out"):
        name, flag = _LEFT_OUT.get(key, (key, f"--{key.replace('_', '-')}"))
        if not vars(args).get(name) and key not in config:
            raise EmberError(
                f"{args.config} does not hold its run's {key}: give {flag} again. To go without, "
                "copy the file elsewhere, less any line left_out"
            )
    hashes = {_RENAMED.get(key, key): own for key, own in config.pop("hashes").items()}
    hashes = {name: own for name, own in hashes.items() if not vars(args)[name]}
    if args.model is not None:  # These two describe the config's own model.
        config.pop("architecture", None)
        if not is_checkpoint(args.model):
            config.pop("type", None)
        if (pulled := from_ollama(args.model)) and isinstance(config.get("lora"), list):
            own = [[str(path), 1.0] for path in pulled.adapters]  # The name brings these.
            config["lora"] = [pair for pair in config["lora"] if pair not in own]
    known = [*_RENAMED, *_OPTIONS, "backend", "precision", "lora", "type", "bos", "long_rope"]
    for key, value in config.items():
        if key in _FIXED and value != _FIXED[key]:
            raise EmberError(f"{args.config}: {key} must be {_FIXED[key]!r}, not {value!r}")
        if key not in (*known, *_SETTLED, *_FIXED):
            raise EmberError(f"{args.config}: unknown key {key!r}; the keys are {', '.join(known)}")
        if key in _RENAMED and not isinstance(value, str | None):
            raise EmberError(f"{args.config}: {key} must be text, not {value!r}")
        if key in known and vars(args)[name := _RENAMED.get(key, key)] is None:
            setattr(args, name, value)
    return hashes


def _require_same_files(
    args: argparse.Namespace, model: ember.Model, hashes: dict[str, list[str]]
) -> None:
    found: dict[str, Callable[[], list[str]]] = {
        "model": lambda: [model.sha256],
        "tokenizer": lambda: [model.describe()["tokenizer"]["sha256"]],
        "lora": lambda: [adapter.sha256 for adapter in model.adapters],
        "samples": lambda: [sha256_at(Path(args.samples))],
    }
    for name, recorded in hashes.items():
        if not set(recorded) <= set(found[name]()):
            raise EmberError(
                f"{vars(args)[name]} differs from the {name} that the run of {args.config} read: "
                f"give the file that you mean with --{name}"
            )


def main(argv: list[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    hashes = _fill_from_config(args) if args.config else {}
    if missing := [name for name in ("model", "samples", "out") if not vars(args)[name]]:
        parser.error(f"give --{', --'.join(missing)}, or a --config that has them")
    if str(args.backend).startswith("llama-cpp"):
        raise EmberError("ember does not drive llama.cpp: the backends are native and reference")
    if not Path(args.samples).exists():  # This check comes before any download.
        raise EmberError(f"cannot read {args.samples}: there is no such file")
    model = models.load_model(args, backend=args.backend or "native")
    _require_same_files(args, model, hashes)
    options = {name: value for name in _OPTIONS if (value := vars(args)[name]) not in (None, [])}
    options["keep_fields"] = args.keep_fields  # An empty list keeps none.
    options["experiment"] = experiment = experiments.experiment_of(args, model)
    is_reused = Path(args.out, str(args.run_id or ""), "manifest.json").exists()
    run = extract(model, args.samples, args.out, scheduler=args.scheduler, progress=True, **options)
    if not is_reused:
        experiments.report_edits(experiment)
    note(f"{run.manifest['sample_count']} sample(s) in {len(run.names)} array(s)")
    print(run.path)
