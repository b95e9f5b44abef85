"""Opens a model again in another process, which is how a model is pickled."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from ember.api.loading import LoadedModel, ModelHandle

Opened = TypeVar("Opened")


@dataclass(frozen=True)
class Opener(Generic[Opened]):
    """`make` is the class `Model`, and `who` names the opening process in errors."""

    make: Callable[[LoadedModel], Opened]
    handle: ModelHandle
    pickled_tokenizer: bytes
    who: str

    def __repr__(self) -> str:
        return f"<the opener of {self.handle.files[0].path}>"

    def __call__(self) -> Opened:
        loaded = self.handle.open(self.who)
        loaded.reader.use(pickle.loads(self.pickled_tokenizer))
        return self.make(loaded)


def opener_of(
    make: Callable[[LoadedModel], Opened], model: LoadedModel, who: str
) -> Opener[Opened]:
    return Opener(make, model.handle(), pickle.dumps(model.reader.given_tokenizer), who)


def for_worker(model: LoadedModel, threads: int) -> LoadedModel:
    options = model.options._replace(threads=threads, numa=None)
    return replace(model, options=options, projector=None)
