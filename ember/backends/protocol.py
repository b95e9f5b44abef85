"""What a backend does: it compiles a plan, and runs the segments that the driver asks for."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from ember.backends.schedule import Look, Request, Schedule
from ember.backends.snapshots import Snapshots
from ember.formats.json_files import Json
from ember.levels import Team
from ember.plan.ops.linear import Linear
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Floats, Rows

Precision = Literal["high", "fast"]
PRECISIONS = ("high", "fast")
#: The most rows in a pass, unless an experiment must see a longer prompt whole. It bounds working
#: memory. A matmul shares each read of its weights among even fewer rows.
PASS_ROWS = 256
#: How much of the freed cache pages is kept for reuse. With fresh pages, page faults would make a
#: short prompt 4% slower.
SPARE_BYTES = 128 << 20
# One layer's cache: [keys or values, position, KV head, head_dim], as the backend computed it.
# Or a recurrent state, in the shape of its Recurrence.
CacheValues = NDArray[Any]


class Pass(Protocol):
    """One forward pass, with its memory reserved. Arrays have the rows in the caller's order."""

    schedule: Schedule

    def run(self, first: int, last: int) -> None:
        """Run waves `first` to `last` - 1, counted through all the segments."""

    def read(self, looks: tuple[Look, ...]) -> dict[Site, Floats]:
        """The values of the looks that have any rows. The arrays are reused: copy to keep them."""

    def write(self, look: Look, *parts: Floats) -> None:
        """Set a look's values to the rows of these arrays, in turn."""

    def commit(self) -> None:
        """Keep the recurrent states that the pass has made as snapshots, after its last wave."""


class Session(Protocol):
    """The states and working memory of one caller, for any number of sequences.

    A cache is written by position and has no length of its own. So a pass that fails leaves
    nothing to undo: what it wrote is overwritten before anything reads it. Recurrent states are
    in `snapshots`: a plan that has any must start each sequence at one of those.
    """

    snapshots: Snapshots[Any]
    team: Team | None

    def state_bytes(self, n_positions: int) -> int:
        """The host's memory that the caches of a sequence of this length take."""

    def row_bytes(self, plan: Plan, request: Request, n_keys: int, chosen: float) -> int:
        """A pass's working memory for each row, if the fraction `chosen` of rows is chosen."""

    def require_room(self, n_positions: int, what: str) -> None:
        """Raise if a sequence of this length cannot fit."""

    def prepare(self, plan: Plan, request: Request) -> None:
        """Compile now what `begin` would. It may be called while another pass is running."""

    def begin(self, plan: Plan, request: Request, rows: Rows) -> Pass:
        """`plan` is the backend's own, or one that transforms made of it."""

    def truncate(self, sequence: int, length: int) -> None:
        """Rewind a sequence to its first `length` positions."""

    def fork(self, source: int, target: int) -> None:
        """Give `target` the state of `source`. Neither sees what the other then writes."""

    def read(self, sequence: int, length: int) -> list[CacheValues]:
        """One array for each of the plan's caches, and then for each of its recurrences."""

    def write(self, sequence: int, length: int, states: list[CacheValues]) -> None:
        """The inverse of `read`."""


class Backend(Protocol):
    name: str
    precision: Precision
    plan: Plan
    team: Team | None

    def session(self) -> Session: ...

    def on_host(self) -> "Backend":
        """The same model with nothing on a device, for ops that only the CPU has."""

    def extended(self, plan: Plan) -> "Backend":
        """A backend for this one's plan with more ops in it. The two share all weights."""

    def multiply(self, ops: Sequence[Linear], xs: Sequence[Floats]) -> list[Floats]:
        """Apply float32 matrices that are in no plan, each to equally many rows, on the CPU."""

    def describe(self) -> Json:
        """A manifest's `cpu_level` and `threads`, and its `device` if there is one."""

    def describe_placement(self) -> dict[str, str]:
        """Which parts of the model run where, in words for the user."""
