"""Checks ember's rules for SAELens's releases against that library's whole list.

python tests/frozen/check_sae_releases.py SITE_PACKAGES/sae_lens/pretrained_saes.yaml
"""

import math
import sys
from collections import Counter, defaultdict
from pathlib import Path

import yaml

from ember import EmberError
from ember.formats.sae import catalogue, releases
from ember.formats.sae.neuronpedia import neuronpedia_id

WEIGHTS = {
    None: "sae_weights.safetensors",
    "gemma_2": "params.npz",
    "gemma_2_transcoder": "params.npz",
    "gemma_3": "params.safetensors",
    "llama_scope": "checkpoints/final.safetensors",
    "llama_scope_r1_distill": "sae_weights.safetensors",
    "dictionary_learning_1": "ae.pt",
}
#: The list gives these to SAEs of another layer, sparsity or site.
MISPLACED = {
    "gemma-2-9b/20-gemmascope-res-131k__l0-10",
    "gemma-2-9b/20-gemmascope-res-131k__l0-12",
    "pythia-70m-deduped/e-att-sm",
}


def problems(release, sae, pages):
    """Of one SAE of the list. `pages` are all that the list has for its files."""
    kind, repo = release["conversion_func"], release["repo_id"]
    cache = Path("/", "models--" + repo.replace("/", "--"), "snapshots", "0" * 40)
    path = cache / sae["path"] / WEIGHTS.get(kind, "")
    if (page := neuronpedia_id(path)) not in (pages or [None]):
        yield f"the page {page}, not {pages}"
    overrides = dict(release.get("config_overrides") or {})
    overrides.pop("dataset_path", None)
    if overrides.pop("normalize_activations", None) != releases.known_normalization(path):
        yield "another normalization"
    changes = overrides.pop("model_from_pretrained_kwargs", None)
    if changes and changes != {"center_writing_weights": releases.known_center(path)}:
        yield f"not {changes}"
    if overrides:
        yield f"not {overrides}"
    factors = sae.get("norm_scaling_factor", 1), releases.known_scaling_factor(path) or 1
    if kind != "llama_scope" and not math.isclose(*factors, rel_tol=1e-12):  # Its files have it.
        yield "another scaling factor"
    if (kind == "mwhanna_transcoder") != bool(releases.known_hooks(path)):
        yield "other hooks"


def main(listed):
    pages, counts, wrong = defaultdict(set), Counter(), []
    every = [(name, release, sae) for name, release in listed.items() for sae in release["saes"]]
    for _, release, sae in every:
        pages[release["repo_id"], sae["path"]] |= {sae.get("neuronpedia")} - MISPLACED - {None}
    for name, release, sae in every:
        place = release["repo_id"], sae["path"]
        try:
            found = catalogue.hub_name(f"{name}:{sae['id']}")
        except EmberError as error:
            counts["refused"] += 1
            own = [] if "does not read" in str(error) else [str(error)]
        else:
            counts.update(["found", *["linked"] * bool(pages[place])])
            own = [*problems(release, sae, pages[place])]
            own += [f"the place {found}"] * (not found or (found.repo, found.file) != place)
        wrong += [f"{name}:{sae['id']} has {each}" for each in own]
    ids = {(name, sae["id"]) for name, _, sae in every}
    known = {sae.get("neuronpedia") for _, _, sae in every} | {""}
    for entry in catalogue.entries():
        if entry.id != "*" and ((entry.release, entry.id) not in ids or entry.page not in known):
            wrong.append(f"{entry} is not in the list")
    print(*wrong[:50], f"{len(wrong)} wrong, of {dict(counts)}", sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(yaml.load(Path(sys.argv[1]).read_bytes(), yaml.CSafeLoader)))
