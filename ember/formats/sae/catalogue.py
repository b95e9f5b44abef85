"""SAELens's names for published SAEs, as rules: each one's place on the hub and on Neuronpedia.

tests/frozen/check_sae_releases.py checks them against all of SAELens 6.61.5's list.
"""

import difflib
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from ember.errors import EmberError
from ember.formats.hub_names import HubName, parse_name
from ember.formats.sae import gemma_scope_sparsities as sparsities


class Entry(NamedTuple):
    """An id of "*" stands for any, which then takes the place of the "*" in the path."""

    release: str
    id: str
    repo: str
    path: str
    #: The SAE's model and source on Neuronpedia, if it has any.
    page: str


def _each(rule: str, **axes: Iterable[Any]) -> Iterator[Entry]:
    """`rule` has an entry's fields between spaces. A path of "=" is the id."""
    for values in product(*axes.values()):
        release, own, repo, path, *page = rule.format_map(
            dict(zip(axes, values, strict=True))
        ).split()
        yield Entry(release, own, repo, path.replace("=", own), "".join(page))


def _gpt2() -> Iterator[Entry]:
    jb = "gpt2-small-res-jb {0} jbloom/GPT2-Small-SAEs-Reformatted = gpt2-small/{1}-res-jb"
    yield from _each(jb.format("blocks.{L}.hook_resid_pre", "{L}"), L=range(12))
    yield from _each(jb.format("blocks.11.hook_resid_post", 12))
    yield from _each(
        "gpt2-small-res-jb-feature-splitting blocks.8.hook_resid_pre_{w} "
        "jbloom/GPT2-Small-Feature-Splitting-Experiment-Layer-8 = gpt2-small/8-res_fs{w}-jb",
        w=[768 << n for n in range(8)],
    )
    kinds = {"attn_out": "att", "mlp_out": "mlp", "resid_mid": "res_mid", "resid_post": "res_post"}
    for (hook, short), width in product(kinds.items(), ["32k", "128k"]):
        kind, end = hook.replace("_", "-"), ".pt" * ((hook, width) == ("resid_post", "32k"))
        yield from _each(
            f"gpt2-small-{kind}-v5-{width} blocks.{{L}}.hook_{hook} "
            f"jbloom/GPT2-Small-OAI-v5-{width}-{kind}-SAEs v5_{width}_layer_{{L}}{end} "
            f"gpt2-small/{{L}}-{short}_{width}-oai",
            L=range(12),
        )
    yield from _each(
        "gpt2-small-mlp-tm blocks.{x[0]}.hook_mlp_out tommmcgrath/gpt2-small-mlp-out-saes "
        "sae_group_gpt2_blocks.{x[0]}.hook_mlp_out_24576:v{x[1]}",
        x=enumerate("100000001002"),
    )
    yield from _each(
        "gpt2-small-res_{x}-ajt blocks.{L}.hook_resid_pre neuronpedia/gpt2-small__res_{x}-ajt "
        "{L}-res_{x}-ajt gpt2-small/{L}-res_{x}-ajt",
        x=["sce", "scefr", "scl", "sle", "slefr", "sll"],
        L=[2, 6, 10],
    )


def _gemma_scope() -> Iterator[Entry]:
    """Gemma Scope's entries. The canonical ones come first, since some have a second page."""
    for name, width, layer, l0 in sparsities.listed(sparsities.CANONICAL):
        model, _, kind = name.replace("-pt", "").rpartition("-")
        folder, repo = f"layer_{layer}/width_{width}", f"google/gemma-scope-{name}"
        page = f"gemma-2-{model}/{layer}-gemmascope-{kind.replace('coders', 'coder')}-{width}"
        path = f"{folder}/average_l0_{l0}"
        if kind == "transcoders":
            yield Entry(f"gemma-scope-{name}", path, repo, path, page)
        else:
            yield Entry(f"gemma-scope-{name}-canonical", f"{folder}/canonical", repo, path, page)
    for name, width, layer, l0 in sparsities.listed(sparsities.OTHERS):
        yield from _each(
            f"gemma-scope-{name} layer_{layer}/width_{width}/average_l0_{l0} "
            f"google/gemma-scope-{name} = gemma-2-{name[:2]}/{layer}-gemmascope-{name[-3:]}-"
            f"{width}__l0-{l0}"
        )
    yield from _each(
        "gemma-scope-{x[0]}-pt-res-canonical embedding/width_4k/canonical "
        "google/gemma-scope-{x[0]}-pt-res embedding/width_4k/average_l0_{x[1]}",
        x=[("2b", 111), ("9b", 80)],
    )
    yield from _each("gemma-scope-{x} * google/gemma-scope-{x} *", x=sparsities.CANONICAL)


def _gemma_scope_2() -> Iterator[Entry]:
    layers = {
        "270m": [5, 9, 12, 15],
        "1b": [7, 13, 17, 22],
        "4b": [9, 17, 22, 29],
        "12b": [12, 24, 31, 41],
        "27b": [16, 31, 40, 53],
    }
    folders = {"res": "resid_post", "mlp": "mlp_out", "att": "attn_out"}
    for size, tuning in product(layers, ["pt", "it"]):
        name, model = f"gemma-scope-2-{size}-{tuning}", f"gemma-3-{size}{'-it' * (tuning == 'it')}"
        widths = ["16k", "65k", "262k", *["1m"] * (tuning == "pt" or size == "27b")]
        if model not in ("gemma-3-12b-it", "gemma-3-27b"):
            yield from _each(
                f"{name}-res layer_{{L}}_width_{{w}}_l0_medium google/{name} resid_post/= "
                f"{model}/{{L}}-gemmascope-2-res-{{w}}",
                L=layers[size],
                w=widths,
            )
        for width, linked in _TRANSCODER_PAGES.get(model, {}).items():
            yield from _each(
                f"{name}-transcoders-all layer_{{L}}_width_{width}_l0_small_affine google/{name} "
                f"transcoder_all/= {model}/{{L}}-gemmascope-2-transcoder-{width}",
                L=linked,
            )
        yield from _each(f"{name}-{{x[0]}} * google/{name} {{x[1]}}/*", x=folders.items())
        yield from _each(f"{name}-{{x[0]}}-all * google/{name} {{x[1]}}_all/*", x=folders.items())
        yield from _each(f"{name}-transcoders * google/{name} *")
        yield from _each(f"{name}-transcoders-all * google/{name} transcoder_all/*")


_TRANSCODER_PAGES: dict[str, dict[str, Iterable[int]]] = {
    "gemma-3-4b-it": {"16k": [0, 1, 2, 3, 4, 6, 7, 9, 10, 12], "262k": range(34)},
    "gemma-3-27b-it": {"262k": range(62)},
}


def _llama_scope() -> Iterator[Entry]:
    yield from _each(
        "llama_scope_lx{x[0]}_{w[0]}x l{L}{x[0]}_{w[0]}x fnlp/Llama3_1-8B-Base-LX{x[1]}-{w[0]}x "
        "Llama3_1-8B-Base-L{L}{x[1]}-{w[0]}x llama3.1-8b/{L}-llamascope-{x[2]}-{w[1]}",
        x=[("a", "A", "att"), ("m", "M", "mlp"), ("r", "R", "res")],
        w=[(8, "32k"), (32, "131k")],
        L=range(32),
    )
    yield from _each(
        "llama_scope_r1_distill l{L}r_{x[0]} fnlp/Llama-Scope-R1-Distill "
        "{x[1]}-Slimpajama-{x[2]}-OpenR1-Math-220k/L{L}R "
        "deepseek-r1-distill-llama-8b/{L}-llamascope-{x[3]}-res-32k",
        x=[
            ("800m_slimpajama", "800M", "0", "slimpj"),
            ("400m_slimpajama_400m_openr1_math", "400M", "400M", "slimpj-openr1"),
            ("800m_openr1_math", "0", "800M", "openr1"),
        ],
        L=range(32),
    )


def _sae_bench() -> Iterator[Entry]:
    runs = [
        (12, "4k", [0, 97, 308, 976, 3088, 9765, 30881]),
        (14, "16k", [0, 146, 463, 1464, 4632, 14648, 46322]),
        (16, "65k", []),
    ]
    for power, width, steps in runs:
        saved = [("", "", "final"), *(("_checkpoints", f"_step_{n}", n) for n in steps)]
        run = f"width-2pow{power}_date-1109"
        yield from _each(
            f"sae_bench_gemma-2-2b_{{x[0]}}_{run} "
            "blocks.{L}.hook_resid_post__trainer_{n}{s[1]} "
            f"canrager/saebench_gemma-2-2b_{run} "
            f"gemma-2-2b_{{x[0]}}_{run}/resid_post_layer_{{L}}{{s[0]}}/trainer_{{n}}{{s[1]}} "
            f"gemma-2-2b/{{L}}-sae_bench-{{x[1]}}-res-{width}__trainer_{{n}}_step_{{s[2]}}",
            x=[("topk", "topk"), ("vanilla", "standard")],
            L=[5, 12, 19],
            n=range(6),
            s=saved,
        )
        run = f"width-2pow{power}_date-{'0108' if power == 12 else '0107'}"
        owner, folder = "canrager", f"gemma-2-2b_matryoshka_batch_top_k_{run}"
        if power == 12:
            owner, folder = "adamkarvonen", "MatryoshkaBatchTopK_gemma-2-2b__0108"
        yield from _each(
            f"saebench_gemma-2-2b_{run} blocks.12.hook_resid_post__trainer_{{n}} "
            f"{owner}/saebench_gemma-2-2b_{run} {folder}/resid_post_layer_12/trainer_{{n}} "
            f"gemma-2-2b/12-sae_bench-matryoshka-res-{width}__trainer_{{n}}_step_final",
            n=range(6),
        )
    for kind, count in {"gated": 20, "panneal": 28, "standard": 24, "topk": 24}.items():
        run = f"pythia70m_sweep_{kind}_ctx128_{'0712' if kind == 'standard' else '0730'}"
        for layer, n in product([3, 4], range(count)):
            if (kind, layer) != ("standard", 3) or n < 20:
                yield from _each(
                    f"sae_bench_{run} blocks.{layer}.hook_resid_post__trainer_{n} canrager/lm_sae "
                    f"{run}/resid_post_layer_{layer}/trainer_{n} pythia-70m-deduped/{layer}-"
                    f"sae_bench-{kind}-res-{'16k' if n & 2 else '4k'}__trainer_{n}_step_final"
                )
    for model, page, n, end in [
        ("llama-3.1-8b-instruct", "llama3.1-8b-it", 1, 28),
        ("qwen2.5-7b-instruct", "qwen2.5-7b-it", 1, 28),
        ("gpt-oss-20b", "gpt-oss-20b", 0, 24),
    ]:
        yield from _each(
            f"{model}-andyrdt resid_post_layer_{{L}}_trainer_{n} andyrdt/saes-{model} "
            f"resid_post_layer_{{L}}/trainer_{n} {page}/{{L}}-resid-post-aa",
            L=range(3, end, 4),
        )


def _qwen() -> Iterator[Entry]:
    # A model's layers, and the thousands of features with 50 and with 100 active.
    models = {
        "3-1.7B-Base": (28, 32, 32),
        "3-8B-Base": (36, 64, 64),
        "3-30B-A3B-Base": (48, 32, 128),
        "3.5-2B-Base": (24, 32, 32),
        "3.5-9B-Base": (32, 64, 64),
        "3.5-27B": (64, 80, 80),
        "3.5-35B-A3B-Base": (40, 32, 128),
    }
    for model, (n_layers, *widths) in models.items():
        yield from _each(
            f"qwen-scope-{model.lower()}-w{{x[0]}}k-l{{x[1]}} layer{{L}} "
            f"Qwen/SAE-Res-Qwen{model}-W{{x[0]}}K-L0_{{x[1]}} =.sae.pt",
            x=zip(widths, [50, 100], strict=True),
            L=range(n_layers),
        )
    sets = [("4b", "", 36), ("8b", "", 36), ("14b", "", 40)]
    sets += [("0.6b", "-lowl0", 28), ("1.7b", "-lowl0", 28), ("14b", "-lowl0", 40)]
    for size, end, n_layers in sets:
        name = f"qwen3-{size}-transcoders{end}"
        yield from _each(
            f"mwhanna-{name} layer_{{L}} mwhanna/{name} =.safetensors "
            f"qwen3-{size}/{{L}}-transcoder-hp{end}",
            L=range(n_layers),
        )


def _others() -> Iterator[Entry]:
    pythia = "pythia-70m-deduped"
    yield from _each(
        f"{pythia}-{{x[0]}}-sm blocks.{{L}}.hook_{{x[1]}} ctigges/{pythia}__{{x[0]}}-sm_processed "
        f"{{L}}-{{x[0]}}-sm {pythia}/{{L}}-{{x[0]}}-sm",
        x=[("att", "attn_out"), ("mlp", "mlp_out"), ("res", "resid_post")],
        L=range(6),
    )
    # SAELens has the page of an SAE of attention for this one.
    yield from _each(
        f"{pythia}-res-sm blocks.0.hook_resid_pre ctigges/{pythia}__res-sm_processed e-res-sm"
    )
    yield from _each(
        "mistral-7b-res-wg blocks.{L}.hook_resid_pre JoshEngels/Mistral-7B-Residual-Stream-SAEs "
        "mistral_7b_layer_{L}",
        L=[8, 16, 24],
    )
    yield from _each(
        "llama-3-8b-it-res-jh blocks.25.hook_resid_post Juliushanhanhan/llama-3-8b-it-res = "
        "llama3-8b-it/25-res-jh"
    )
    yield from _each(
        "gemma-2b-it-res-jb blocks.12.hook_resid_post jbloom/Gemma-2b-IT-Residual-Stream-SAEs "
        "gemma_2b_it_=_16384 gemma-2b-it/12-res-jb"
    )
    for layer, end in {0: "_anthropic", 6: "_anthropic_fast_lr", 10: "", 12: "", 17: ""}.items():
        yield from _each(
            f"gemma-2b-res-jb blocks.{layer}.hook_resid_post jbloom/Gemma-2b-Residual-Stream-SAEs "
            f"gemma_2b_=_16384{end} " + f"gemma-2b/{layer}-res-jb" * (layer != 17)
        )
    for model, kind, l0, path, n_layers, linked in [
        ("gemma-2-2b", "res", 40, "standard/=", 25, range(12, 25)),
        ("gemma-2-2b", "res-snap", 40, "snap/=", 25, range(0)),
        ("gemma-2-9b", "res", 60, "=", 41, range(20, 21)),
        ("gemma-3-1b", "res", 40, "=", 25, range(0)),
    ]:
        for layer in range(n_layers):
            yield from _each(
                f"{model}-{kind}-matryoshka-dc blocks.{layer}.hook_resid_post "
                f"chanind/{model}-batch-topk-matryoshka-saes-w-32k-l0-{l0} {path} "
                + f"{model}/{layer}-res-matryoshka-dc"
                * (layer in linked)
            )
    yield from _each(
        "inkling-2-mini-saes blocks.{x[0]}.{x[1]} neuronpedia/inkling-2-mini-saes "
        "{x[2]}-matryoshka-32k/layer_{x[0]} inkling-2-mini/{x[0]}-{x[2]}-matryoshka-32k",
        x=[
            (24, "mlp.hook_in", "mlpin"),
            (35, "hook_resid_post", "residpost"),
            (36, "mlp.hook_in", "mlpin"),
        ],
    )
    # The release of these is refused by name, but the whole set has the same pages.
    yield from _each(
        f"{_CROSS_LAYER} layer_{{L}} mntss/clt-gemma-2-2b-2.5M W_enc_{{L}}.safetensors "
        "gemma-2-2b/{L}-clt-hp",
        L=range(26),
    )


_CROSS_LAYER = "mntss-gemma-2-2b-2.5m-clt-as-per-layer"
_REFUSED = {
    re.escape(_CROSS_LAYER): "it is a cross-layer set. Load it whole, as mntss/clt-gemma-2-2b-2.5M",
    r"gpt2-small-hook-z-kk|goodfire-llama-.+|deepseek-r1-distill-llama-8b-qresearch": (
        "its files have a layout of their own. Give their arrays to SAE.from_arrays"
    ),
    r"temporal-sae-.+|gemma-2-2b-res-befond-50m": "ember lacks its architecture",
}


@cache
def entries() -> list[Entry]:
    groups = _gpt2, _gemma_scope, _gemma_scope_2, _llama_scope, _sae_bench, _qwen, _others
    return [entry for group in groups for entry in group()]


def hub_name(text: str) -> HubName | None:
    """Where `release:id` is. None if there is no such release."""
    release, _, wanted = text.partition(":")
    if "/" in release:
        return None
    for pattern, cause in _REFUSED.items():
        if re.fullmatch(pattern, release):
            raise EmberError(f"ember does not read SAELens's release {release}: {cause}")
    if not (own := {entry.id: entry for entry in entries() if entry.release == release}):
        return None
    if wanted and (entry := own.get(wanted) or own.get("*")):
        return parse_name(f"{entry.repo}:{entry.path.replace('*', wanted)}")
    if "*" in own:
        raise EmberError(f"give the id of an SAE too: a folder of {own['*'].repo}:{own['*'].path}")
    near = difflib.get_close_matches(wanted, own, 3, 0) if wanted else list(own)[:3]
    problem = f"{release} has no SAE {wanted!r:.200}" if wanted else "give the id of an SAE too"
    raise EmberError(f"{problem}. Its ids include {', '.join(near)}, as in {release}:{near[0]}")


def suggestion(text: str) -> str:
    """For a message, the release that a mistyped one may stand for."""
    releases = {entry.release for entry in entries()}
    near = difflib.get_close_matches(text.partition(":")[0], releases, 1, 0.8)
    return f". Did you mean {near[0]}?" if near else ""
