"""The pages of published SAEs' features on Neuronpedia. Nothing is fetched from there."""

import os
from pathlib import Path

from ember.formats import hub
from ember.formats.recorded_paths import folder_of
from ember.formats.sae.catalogue import entries
from ember.formats.sae.finding import FORMATS

#: The hub leads from an owner's old name, which SAELens has, to the new one.
_RENAMED = {"openmoss-team": "fnlp"}
#: What git and `hf download --local-dir` leave in a copy of a repository.
_MARKS = (".git", ".cache/huggingface")


def neuronpedia_url(identity: str, feature: int) -> str:
    return f"https://www.neuronpedia.org/{identity}/{feature}"


def _origin(weights: Path) -> tuple[str | None, str, Path] | None:
    """The owner if it is known, the repository's name, and the path in it."""
    if (name := hub.origin_of(weights)) and not name.is_space:
        owner, repo = name.repo.lower().split("/")
        return _RENAMED.get(owner, owner), repo, Path(name.file or "")
    for root in weights.parents:
        if any(os.path.exists(root / mark) for mark in _MARKS):  # noqa: PTH110 (Path's may raise)
            return None, root.name.lower(), weights.relative_to(root)
    return None


def neuronpedia_id(weights: Path) -> str | None:
    """The id of a published repository's file. A folder's name alone proves too little."""
    if not (origin := _origin(weights)):
        return None
    owner, repo, inside = origin
    places = [inside.as_posix()]
    if inside.relative_to(folder := folder_of(inside)).as_posix() in FORMATS:
        places.append(folder.as_posix())  # The folder's other files, such as steps, have no pages.
    for entry in entries():
        if entry.page and entry.path in places:
            its_owner, its_repo = entry.repo.lower().split("/")
            if its_repo == repo and owner in (None, its_owner):
                return entry.page
    return None
