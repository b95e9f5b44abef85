"""What a model's results show: runs, completions, scores, gradients, and batches of them."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.api.batches import N_GUESSES, place_in
from ember.api.results import Capturing, Completion, Gradients, Run, Score
from ember.display.batches import BatchPresenter, ItemPresenter
from ember.display.captions import about_of, labels_of
from ember.display.labels import Axis, quoted
from ember.display.presenter import Presenter
from ember.display.tables import Table
from ember.display.views import About, Bars, Line, Maps, Texts, View
from ember.errors import EmberError
from ember.plan.values import Floats
from ember.records.origin import origin_of
from ember.text.probabilities import exp, log_probabilities

_BARS = 10  # of the likeliest next tokens
_PROMPT_END = 12  # tokens that stand for a prompt in a batch's table


def _captures(result: Capturing) -> list[View]:
    rows = [[site, str(list(values.shape))] for site, values in result.captures.items()]
    return [Table.of_rows(["site", "shape"], rows).titled("Captures")] if rows else []


def _end_of(result: Capturing, ids: list[int]) -> str:
    text = "".join(labels_of(origin_of(result), ids[-_PROMPT_END:]))
    return text if len(ids) <= _PROMPT_END else f"…{text}"


def _with_prompt(labels: list[str], values: NDArray[np.float64]) -> Line:
    """`values` are of the last tokens, and the others have none."""
    padded = np.pad(values, (len(labels) - len(values), 0), constant_values=np.nan)
    return Line("", Axis.of_prompt(labels), padded)


class _RunPresenter(ItemPresenter[Run]):
    def about(self) -> About:
        return about_of(origin_of(self.result))

    def _likeliest(self, n_rows: int, count: int) -> Table:
        """After each of the last `n_rows` tokens."""
        run, origin = self.result, origin_of(self.result)
        if not len(run.logits):
            raise EmberError('this run has no logits: run it with logits="last" or "all"')
        rows = []
        for position, logits in enumerate(run.logits[-n_rows:], len(run.tokens) - n_rows):
            if not np.isfinite(logits.max()):
                raise EmberError(f"the logits at position {position} are not finite")
            best = log_probabilities(logits, 0, count)[1]
            token, *guesses = labels_of(origin, [run.tokens[position], *(id_ for id_, _ in best)])
            for rank, (guess, (id_, value)) in enumerate(zip(guesses, best, strict=True), 1):
                rows.append([position, token, rank, guess, id_, exp(value)])
        names = ["position", "token", "rank", "next_token", "next_id", "probability"]
        return Table.of_rows(names, rows)

    def views(self) -> list[View]:
        if not len(self.result.logits):
            return [Table({}, "Run", "This run has no logits."), *_captures(self.result)]
        best = self.top(_BARS).columns
        tokens = Axis("next token", list(map(quoted, best["next_token"])))
        bars = Bars("The likeliest next tokens", "probability", tokens, best["probability"])
        return [bars, *_captures(self.result)]

    def table(self) -> Table:
        return self._likeliest(len(self.result.logits), N_GUESSES)

    def top(self, k: int) -> Table:
        return self._likeliest(1, k)

    def summary(self) -> dict[str, Any]:
        row = {"text": _end_of(self.result, self.result.tokens), "length": len(self.result.tokens)}
        if not len(self.result.logits):
            return row
        best = self.top(1).columns
        return row | {name: best[name][0] for name in ("next_token", "probability")}


class _CompletionPresenter(ItemPresenter[Completion]):
    def about(self) -> About:
        return about_of(origin_of(self.result), with_prompts=self.result.logprobs is None)

    def text(self) -> Texts | None:
        done = self.result
        if done.logprobs is None:
            return None
        labels = labels_of(origin_of(done), [*done.prompt_tokens, *done.tokens])
        return Texts("Completion", "log-probability", [_with_prompt(labels, done.logprobs)])

    def summary(self) -> dict[str, Any]:
        done = self.result
        return {"text": done.text, "length": len(done.tokens), "stop_reason": done.stop_reason}

    def views(self) -> list[View]:
        summary = self.summary()
        table = Table.of_rows(list(summary), [list(summary.values())])
        if text := self.text():
            return [text, table, *_captures(self.result)]
        note = "With logprobs=0, each token would have a log-probability to show."
        return [replace(table, title="Completion", note=note), *_captures(self.result)]

    def table(self) -> Table:
        done, start = self.result, len(self.result.prompt_tokens)
        return Table.of(
            position=np.arange(start, start + len(done.tokens)),
            token=labels_of(origin_of(done), done.tokens),
            id=np.array(done.tokens, np.int64),
            **({} if done.logprobs is None else {"logprob": done.logprobs}),
        )

    def top(self, k: int) -> Table:
        if self.result.logprobs is None:
            raise EmberError(
                "top ranks tokens by log-probability, which `complete` gives with logprobs=0"
            )
        return self.table().largest("logprob", k)


class _ScorePresenter(ItemPresenter[Score]):
    def about(self) -> About:
        return about_of(origin_of(self.result), with_prompts=False)

    def text(self) -> Texts:
        score = self.result
        line = _with_prompt(labels_of(origin_of(score), score.tokens), score.logprobs)
        return Texts(f"Score: perplexity {score.perplexity:.4g}", "log-probability", [line])

    def summary(self) -> dict[str, Any]:
        score = self.result
        return {"scored": score.n_scored, "total": score.total, "perplexity": score.perplexity}

    def views(self) -> list[View]:
        return [self.text(), self.largest_listed("The least likely"), *_captures(self.result)]

    def table(self) -> Table:
        score, ids = self.result, self.result.tokens[self.result.start :]
        return Table.of(
            position=range(score.start, len(score.tokens)),
            token=labels_of(origin_of(score), ids),
            id=ids,
            logprob=score.logprobs,
            rank=score.ranks,
        )

    def top(self, k: int) -> Table:
        return self.table().largest("logprob", k)


class _GradientsPresenter(ItemPresenter[Gradients]):
    def about(self) -> About:
        return about_of(origin_of(self.result), with_prompts=False)

    def _norms_at(self, gradient: Floats) -> NDArray[np.float64]:
        """One for each token. A site may have rows only for the last ones, as the logits have."""
        rows = gradient.reshape(len(gradient), -1).astype(np.float64)
        missing = len(self.result.tokens) - len(rows)
        return np.pad(np.linalg.norm(rows, axis=1), (missing, 0), constant_values=np.nan)

    def _norms(self) -> tuple[list[str], list[str], NDArray[np.float64]]:
        """The sites, the tokens, and the norms, [sites, tokens]."""
        found = self.result
        norms = np.array(list(map(self._norms_at, found.captures.values())))
        return list(found.captures), labels_of(origin_of(found), found.tokens), norms

    def summary(self) -> dict[str, Any]:
        return {"text": _end_of(self.result, self.result.tokens), "value": self.result.value}

    def views(self) -> list[View]:
        sites, tokens, norms = self._norms()
        title = f"Gradients of a metric of {self.result.value:.4g}"
        axes = Axis("site", sites), Axis.of_prompt(tokens)
        return [Maps(title, "norm of the gradient", {"": norms}, *axes)]

    def table(self) -> Table:
        sites, tokens, norms = self._norms()
        positions: dict[str, Any] = {"position": range(len(tokens)), "token": tokens}
        return Table.of_grid([{"site": sites}, positions], norm=norms)

    def top(self, k: int) -> Table:
        return self.table().largest("norm", k)


_PRESENTERS: dict[type, type[ItemPresenter[Any]]] = {
    Run: _RunPresenter,
    Completion: _CompletionPresenter,
    Score: _ScorePresenter,
    Gradients: _GradientsPresenter,
}


def _by_prompt(batch: list[Any]) -> dict[int, Any]:
    """Items keep their prompts' numbers in a list that was sorted or cut, but not in a mixture."""
    origin = origin_of(batch)
    places = [place_in(origin, item) if origin else None for item in batch]
    found = {place: item for place, item in zip(places, batch, strict=True) if place is not None}
    return found if len(found) == len(batch) else dict(enumerate(batch))


def presenter_of(result: object) -> Presenter[Any]:
    if isinstance(result, list):
        title = f"{type(result[0]).__name__}s of a batch" if result else "An empty batch"
        about = about_of(origin_of(result), with_prompts=False)
        return BatchPresenter(_by_prompt(result), "prompt", title, about)
    kind = next(kind for kind in _PRESENTERS if isinstance(result, kind))
    return _PRESENTERS[kind](result)
