"""One experiment of a lineup, and the events as that experiment should see them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ember.experiments.actors import Actor
from ember.experiments.edits import BY_KEY
from ember.experiments.parts import Place, Places
from ember.experiments.protocol import Event, as_generated
from ember.plan.sites import Site


@dataclass
class Member:
    """One experiment of a lineup, with its sites."""

    actor: Actor
    sites: frozenset[Site]
    #: Whether it came in a `Part`. It is then the job that tells it of the beginning and the end.
    in_job: bool
    #: None while it sees the call's sequences as they are.
    places: Places | None = None

    def place(self, prompt: int) -> Place:
        return Place(prompt) if self.places is None else self.places[prompt]

    def shown(self, event: Event) -> Event:
        return event if self.places is None else self.places.shown(event)

    def visit(
        self, method: Callable[..., None], event: Event, values: NDArray[Any], *more: object
    ) -> None:
        """Call one of the actor's methods with the events that the experiment should see."""
        event, actor = self.shown(event), self.actor
        steps = [] if actor.experiment.any_order else as_generated(event, not actor.row_wise)
        if not steps:
            method(event, values, *more)
        for rows, step in steps:
            keys = slice(int(step.positions.max()) + 1 if event.site.stage in BY_KEY else None)
            method(step, own := values[rows, ..., keys], *more)
            values[rows, ..., keys] = own
