"""A result that keeps its model, to run more with it."""

import pickle
from typing import Any, Self

from ember import EmberError, Model
from ember.records.result import Result


class Runnable(Result):
    """The base of a result that keeps its model, in the unstored field `_model` of its dataclass.

    That is None if the result was loaded without its model. An unpickled result has the model's
    pickle there, until it is first run.
    """

    _model: Model | bytes | None

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        try:
            is_open = isinstance(self._model, Model)
            return state | {"_model": pickle.dumps(self._model)} if is_open else state
        except EmberError:  # The model is closed.
            return state | {"_model": None}

    def _require_model(self) -> Model:
        if isinstance(self._model, bytes):
            object.__setattr__(self, "_model", pickle.loads(self._model))
        if not isinstance(self._model, Model):
            raise EmberError("to run a saved result, give its model: load_result(path, model)")
        return self._model

    def _with_model(self, model: Model) -> Self:
        """This result, which was loaded from a file, with the model that made it."""
        raise NotImplementedError


def runnable(result: Runnable, model: Model) -> Runnable:
    return result._with_model(model)
