"""Tells from their names whether a lens is for another model of the same shape.

A GGUF file's names are chosen freely, so only a name that clearly is some model's counts.
"""

import re
from collections.abc import Sequence

#: Words that say who published a file, or in what form, and not which weights it has.
_NOISE = re.compile(
    r"(?<![a-z0-9])(i?q\d(_[a-z0-9]+)*|b?fp?(16|32)|mxfp4|auto|\d+bit|\d{5}-of-\d{5}|bnb|qat|ud|i1|imat"
    r"(rix)?|gguf|ggml|hf|pt|meta|google|openai|unsloth|(?<=gpt2.)(small|1(17|24)m))(?![a-z0-9])"
)
_SAYS_WHICH = re.compile(r"[a-z].*(?<![a-z0-9])[ae]?[\d.x]*\d[bm](?![a-z0-9])|gpt.?2")
_OWNERS = "allenai eleutherai google huggingfacetb meta-llama microsoft mistralai openai qwen"
_LONGEST = 200  # A damaged file's name may have megabytes, which the patterns would take hours on.
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _last_part(name: str) -> str:
    return name.lower().rstrip("/").rpartition("/")[2][:_LONGEST]


def _key(name: str) -> str:
    """A name reduced to the part that says which weights it has.

    "meta-llama/Llama-3.1-8B-Instruct" and "Meta Llama 3.1 8B it Q4_K_M" have the same key.
    """
    bare = _NOISE.sub("", _last_part(name)).replace("instruct", "it")
    return re.sub(r"[^a-z0-9]", "", bare)


def is_among(wanted: str, names: Sequence[str]) -> bool:
    """Whether any of `names` is the wanted one. It may begin with its owner: "Qwen_Qwen3-8B"."""
    owners = {*_OWNERS.split(), wanted.lower().partition("/")[0]}
    owned = (
        rest for owner, _, rest in (x.partition("_") for x in names) if owner.lower() in owners
    )
    return _key(wanted) in map(_key, (*names, *owned))


def contradicting(wanted: str, repository: str | None, others: Sequence[str]) -> str | None:
    """The model's name, if its names show that it is not the `wanted` one.

    Args:
        wanted: As the lens's file has it. That may be a folder on its maker's machine.
        repository: The checkpoint that ember converted the model from, if any.
        others: The model's name in its file, and the file's own.
    """
    if not (_REPOSITORY.fullmatch(wanted) or _SAYS_WHICH.search(_last_part(wanted))):
        return None
    if is_among(wanted, [repository, *others] if repository else others):
        return None
    return repository or next((x for x in others if _SAYS_WHICH.search(_last_part(x))), None)
