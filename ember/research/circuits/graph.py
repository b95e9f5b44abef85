"""A model as a graph of edges from senders to receivers, with EAP-IG's names."""

from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, starmap
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Model, ModelInfo, Site
from ember.api.access import require_one_stream
from ember.errors import whole_number
from ember.plan.values import Doubles
from ember.research.site_measures import is_function_of

#: [receivers, senders]: true for each edge of a set.
EdgeSet = NDArray[np.bool_]
#: The flat indices of an `EdgeSet`'s edges, which take less room.
EdgeList = NDArray[np.intp]
T = TypeVar("T", bound=np.integer)

HEAD_INPUTS = {"query": "q", "key": "k", "value": "v"}
#: The stages that a sink can start at, with whether that layer's heads and its MLP come before.
SINK_STARTS = {
    "before_layer": (False, False),
    "heads": (True, False),
    "mid_layer": (True, False),
    "after_layer": (True, True),
}
#: The families whose stream is the sum of the embedding, the attention layers and the MLPs.
_ADDITIVE = (
    *("gemma2", "gemma3", "gpt2", "gpt-oss", "gptneox", "llama", "mistral3", "olmo2", "olmoe"),
    *("lfm2", "lfm2moe", "phi3", "qwen2", "qwen3", "qwen3moe", "smollm3"),
)


def _require_a_sum(family: str) -> None:
    if family in _ADDITIVE:
        return
    why = "its stream is not known to be the plain sum of its heads and MLPs"
    if family == "gemma4":
        why = "its per-layer inputs, output scales and shared caches have no edges"
    elif family.startswith(("qwen35", "lfm3")):
        why = "a head also reads the stream through its gates, for which there are no edges"
    raise EmberError(
        f"ember cannot find circuits in {family}: {why}. It can in {', '.join(_ADDITIVE)}. "
        "patch_sweep and attribution_patching need no edges"
    )


class Sink(NamedTuple):
    """Where a circuit ends in place of the logits.

    Each row of a metric's `site` follows from that of `start`, which is a site of the stream or a
    layer's heads. The sink's edges are what `start` is made of.
    """

    site: str
    start: Site

    @classmethod
    def of(cls, model: Model, name: str | None) -> Self | None:
        """The sink for a metric of the site `name`, or None if the circuit ends at the logits."""
        if name is None or (site := model.expand_sites([name])[0]).layer is None:
            return None
        for start in model.sites[model.sites.index(site) :: -1]:
            if start.stage in SINK_STARTS and is_function_of(model, site, start):
                return cls(site, start)
        raise EmberError(f"a circuit cannot end at {site}, which no edges lead to")


def n_senders_of(info: ModelInfo, sink: Sink | None, convolutions: Sequence[int] = ()) -> int:
    """How many senders come before the sink."""
    start = sink.start if sink else Site(f"{info.n_layers}:before_layer")
    has_heads, has_mlp = SINK_STARTS[start.stage]
    layer = start.layer or 0
    absent = (info.n_heads - 1) * sum(each < layer + has_heads for each in convolutions)
    return 1 + layer * (info.n_heads + 1) + has_heads * info.n_heads + has_mlp - absent


@dataclass(frozen=True)
class Receiver:
    """One input, which reads the stream at `start` and makes of it `end`, or one head of that.

    The stream there is the sum of the first `n_senders` senders. `feeds` has the senders whose
    output depends on this input: several for shared keys or values, and none for the sink.
    """

    node: str
    start: str
    end: str
    head: int | None
    n_senders: int
    feeds: range

    @property
    def letter(self) -> str:
        """The letter q, k or v for a head's input, and otherwise ""."""
        return HEAD_INPUTS.get(self.end.partition(":")[2], "")

    @property
    def name(self) -> str:
        return f"{self.node}<{self.letter}>" if self.letter else self.node


class Graph:
    """Senders and receivers, both in the order in which the model computes them.

    The last receiver is the logits, or else the `sink`. Nothing after that is in the graph.
    """

    def __init__(
        self,
        info: ModelInfo,
        n_kv_heads: int,
        is_parallel: bool,
        sink: Sink | None = None,
        convolutions: Sequence[int] = (),
    ) -> None:
        """In a parallel layer the MLP reads what the heads read, so it has no edge from them.

        The layers in `convolutions` have one head each.
        """
        self.info, self.n_kv_heads, self.is_parallel = info, n_kv_heads, is_parallel
        self.senders, self.receivers = ["input"], list[Receiver]()
        self.sink, count = sink, n_senders_of(info, sink, convolutions)
        self.convolutions, layers = list(convolutions), range(info.n_layers)
        self._first_heads = list(accumulate((self.n_heads(x) + 1 for x in layers), initial=1))
        for layer in layers:
            if self.first_head(layer) < count:
                self._add_attention(layer)
            if self.mlp(layer) < count:
                self._add_mlp(layer)
        ends = "logits", f"{info.n_layers - 1}:after_layer", "before_logits"
        if sink:
            ends = sink.site, sink.start, sink.start
        self.receivers.append(Receiver(*ends, None, count, range(0)))
        #: Whether the sink reads the last layer's heads themselves, and so nothing of the stream.
        self.ends_at_heads = sink is not None and sink.start.stage == "heads"
        #: The layers whose heads, and those whose MLP, some receiver reads through the stream.
        self.head_layers = [x for x in layers if self.mlp(x) <= count - self.ends_at_heads]
        self.mlp_layers = [x for x in layers if self.mlp(x) < count]
        #: For each site of the stream, the numbers of the receivers that read it.
        self.readers: dict[str, list[int]] = {}
        for number, receiver in enumerate(self.receivers[: -1 if self.ends_at_heads else None]):
            self.readers.setdefault(receiver.start, []).append(number)
        #: The sites in `readers`, and those at which the heads and the MLPs are read.
        self.sites = [*self.readers, *(f"{layer}:after_mlp" for layer in self.mlp_layers)]
        self.sites += [f"{layer}:heads" for layer in layers if self.first_head(layer) < count]
        counts = np.array([receiver.n_senders for receiver in self.receivers])
        self.all_edges: EdgeSet = np.arange(len(self.senders)) < counts[:, None]
        if sink and self.ends_at_heads:
            self.all_edges[-1, : self.first_head(sink.start.layer or 0)] = False
        self.n_edges = int(np.count_nonzero(self.all_edges))
        self._sender_number = {name: number for number, name in enumerate(self.senders)}
        self._receiver_number = {each.name: number for number, each in enumerate(self.receivers)}

    @classmethod
    def of(cls, model: Model, site: str | None = None) -> Self:
        """The model's graph. It ends at `site`, if the metric reads that in place of the logits."""
        require_one_stream(model, "a circuit", "use attribution_patching or patch_sweep")
        _require_a_sum(model.info.architecture)
        info, is_parallel = model.info, "0:mid_layer" not in model.sites
        n_kv_heads = max(model.site_shape(key)[0] or 1 for key in model.expand_sites(["*:key"]))
        convolutions = [x for x in range(info.n_layers) if f"{x}:pattern" not in model.sites]
        return cls(info, n_kv_heads, is_parallel, Sink.of(model, site), convolutions)

    @property
    def end(self) -> str:
        """The last node's name."""
        return self.receivers[-1].node

    @property
    def course(self) -> str:
        """Where a path must lead, for messages."""
        return f"from the input to {self.end if self.sink else 'the logits'}"

    def _add_attention(self, layer: int) -> None:
        first, n_heads = len(self.senders), self.n_heads(layer)
        for stage in HEAD_INPUTS:
            start, end = f"{layer}:before_layer", f"{layer}:{stage}"
            count = n_heads if stage == "query" else min(self.n_kv_heads, n_heads)
            sharing = n_heads // count
            for head in range(count):
                node = f"a{layer}.h{head}" if sharing == 1 else f"a{layer}.kv{head}"
                feeds = range(first + head * sharing, first + (head + 1) * sharing)
                self.receivers.append(Receiver(node, start, end, head, first, feeds))
        self.senders += [f"a{layer}.h{head}" for head in range(n_heads)]

    def _add_mlp(self, layer: int) -> None:
        mlp, end = self.mlp(layer), f"{layer}:mlp_input"
        start, count = f"{layer}:mid_layer", mlp
        if self.is_parallel:
            start, count = f"{layer}:before_layer", self.first_head(layer)
        self.receivers.append(Receiver(f"m{layer}", start, end, None, count, range(mlp, mlp + 1)))
        self.senders.append(f"m{layer}")

    def checked_size(self, n_edges: object) -> int:
        if (size := whole_number("n_edges", n_edges, 0)) > self.n_edges:
            raise EmberError(f"cannot keep {size:,} edges: this model has only {self.n_edges:,}")
        return size

    def n_heads(self, layer: int) -> int:
        return 1 if layer in self.convolutions else self.info.n_heads

    def first_head(self, layer: int) -> int:
        """The number of the sender that is a layer's head 0."""
        return self._first_heads[layer]

    def mlp(self, layer: int) -> int:
        return self.first_head(layer + 1) - 1

    def layer_of_head(self, sender: int) -> int | None:
        """The layer of a sender that is a head, or None for the input and the MLPs."""
        layer = bisect(self._first_heads, sender) - 1
        return layer if sender and sender != self.mlp(layer) else None

    def name(self, receiver: int, sender: int) -> str:
        return f"{self.senders[sender]}->{self.receivers[receiver].name}"

    def find(self, edge: object) -> tuple[int, int]:
        """The numbers of an edge's receiver and sender."""
        sender, _, receiver = str(edge).partition("->")
        row, column = self._receiver_number.get(receiver), self._sender_number.get(sender)
        if row is None or column is None:
            if self.sink:
                raise UnknownEdge(
                    f"there is no edge {edge!r} before {self.end}, where this circuit ends. Its "
                    f"edges have names such as {self.senders[-1]}->{self.end}"
                )
            head, key = f"a0.h{min(1, self.n_heads(0) - 1)}", self.receivers[self.n_heads(0)].name
            raise UnknownEdge(
                f"there is no edge {edge!r} in this model. Its edges have names such as "
                f"input->{head}<q>, input->{key}, input->m0 and {head}->logits"
            )
        if not self.all_edges[row, column]:
            why = f"{sender} is not before {receiver}"
            if receiver == self.end:
                why = f"{receiver} reads only its own layer's heads"
            raise UnknownEdge(f"there is no edge {edge!r}: {why}")
        return row, column

    def edge_set(self, names: Iterable[str]) -> EdgeSet:
        edges = np.zeros_like(self.all_edges)
        for name in names:
            edges[self.find(name)] = True
        return edges

    def ranked(self, scores: Doubles, edges: EdgeSet) -> NDArray[np.intp]:
        """[edges, 2]: each edge's receiver and sender, from the largest score in magnitude down."""
        return np.argwhere(edges)[np.argsort(-np.abs(scores[edges]), kind="stable")]

    def largest(self, scores: Doubles, count: int) -> EdgeSet:
        """The `count` largest edges. `display.tables.largest` would hold two more copies of all."""
        sizes = -np.abs(scores[self.all_edges])
        # Only those that reach the last place need sorting.
        last = np.partition(sizes, count - 1)[count - 1] if 0 < count < len(sizes) else np.inf
        order = (near := np.flatnonzero(~(sizes > last)))[np.argsort(sizes[near], kind="stable")]
        edges = np.zeros_like(self.all_edges)
        edges.flat[np.flatnonzero(self.all_edges)[order[:count]]] = True
        return edges

    def joined(self, turns: NDArray[T], never: int) -> NDArray[T]:
        """If edges are added in `turns`, the turn at which each is on a path to the end.

        A path starts at the input. Both arrays are [receivers, senders]. `never` is above every
        turn, and marks an edge that is not added or joins no path.
        """
        reached, read = np.full((2, len(self.senders)), never, turns.dtype)
        reached[0], joined = 0, np.full_like(turns, never)
        for rows, n_senders, fed, feeding in self._stages:
            own = np.maximum(turns[rows, :n_senders], reached[:n_senders])
            reached[fed] = own.min(axis=1)[feeding].min(axis=1, initial=never)
            joined[rows, :n_senders] = own
        for rows, n_senders, fed, feeding in reversed(self._stages):
            own = joined[rows, :n_senders]
            if feeding.size:
                onward = np.full(len(own), never, turns.dtype)
                np.minimum.at(onward, feeding, read[fed, None])
                np.maximum(own, onward[:, None], out=own)
            np.minimum(read[:n_senders], own.min(axis=0), out=read[:n_senders])
        return joined

    @cached_property
    def _stages(self) -> list[tuple[slice, int, slice, NDArray[np.intp]]]:
        """Each layer's attention, its MLP, and last the end.

        A stage has its receivers' rows, how many senders they read, the senders that they feed,
        and for each of those the rows within the stage that feed it.
        """
        stages, first = [], 0
        for _, listed in groupby(self.receivers, lambda each: each.node.partition(".")[0]):
            own = list(listed)
            fed = range(own[0].feeds.start, own[-1].feeds.stop)
            feeding = [[row for row, each in enumerate(own) if x in each.feeds] for x in fed]
            rows, inputs = slice(first, first + len(own)), np.array(feeding, np.intp, ndmin=2)
            stages.append((rows, own[0].n_senders, slice(fed.start, fed.stop), inputs))
            first = rows.stop
        return stages

    def pruned(self, edges: EdgeSet) -> EdgeSet:
        """The edges that are on a path from the input to the end. The others have no effect."""
        return np.asarray(self.joined((~edges).view(np.uint8), 1) == 0)


class UnknownEdge(EmberError, KeyError):
    __str__ = EmberError.__str__


class EdgeScores(Mapping[str, float]):
    """Every edge's score by its name, from the largest in magnitude down.

    Names are made when they are asked for, since a large model has a million edges.
    """

    def __init__(self, graph: Graph, matrix: Doubles, ranked_by: Doubles | None = None) -> None:
        self._graph, self._matrix = graph, matrix
        self._ranked_by = matrix if ranked_by is None else ranked_by

    def __repr__(self) -> str:
        return f"<the scores of {len(self):,} edges>"

    def __len__(self) -> int:
        return self._graph.n_edges

    def __iter__(self) -> Iterator[str]:
        graph = self._graph
        return starmap(graph.name, graph.ranked(self._ranked_by, graph.all_edges))

    def __getitem__(self, edge: str) -> float:
        return float(self._matrix[self._graph.find(edge)])
