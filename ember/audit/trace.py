"""A record of every op of a call: its shapes, its time and, if asked, a summary of its output."""

import os
import time
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from ember.audit import fingerprints
from ember.audit.op_names import estimated_flops, name_and_kind
from ember.errors import as_path, flag
from ember.formats.json_files import Json, write_json
from ember.plan import ops
from ember.plan.lowering import Quantize
from ember.plan.sites import Site

Floats = NDArray[np.float32]
Positions = NDArray[np.int32]

_NO_LAYER = 2**64 - 1  # As ember 0.1 wrote it.


class Trace:
    """Pass one as `trace=`, and it collects `events`. Tracing changes no bit of the run.

    Each op then runs as a native call of its own, so a traced pass is slower than the sum shown.
    """

    def __init__(self, values: bool = False) -> None:
        self.events: list[Json] = []
        self._values = flag("values", values)
        self._origin_ns = time.perf_counter_ns()
        self._quantizing_ns = 0
        self._stage_of: dict[ops.Value, str] = {}
        self._experiment: str | None = None

    def _begin_call(self, plan: ops.Plan, experiment: str | None) -> None:
        self._stage_of = {hook.inputs[0]: site.stage for site, hook in plan.hooks.items()}
        self._experiment = experiment

    def _add_op(
        self,
        op: ops.Op,
        phase: str,
        positions: Positions,
        start_ns: int,
        end_ns: int,
        output: Floats | None,
    ) -> None:
        if isinstance(op, Quantize):  # Counted as part of the matmul that follows.
            self._quantizing_ns = end_ns - start_ns
            return
        start_ns, self._quantizing_ns = start_ns - self._quantizing_ns, 0
        shape = [len(positions), op.inputs[0].width if op.inputs else 1]
        if isinstance(op, ops.Mix):
            shape.append(int(positions.max()) + 1)
        event = self._add(*name_and_kind(op, self._stage_of), op.layer, phase, positions)
        self._measure(event, start_ns, end_ns, shape, output)
        event["estimated_flops"] = estimated_flops(op, positions)

    def _add_hook(
        self, site: Site, phase: str, positions: Positions, start_ns: int, values: Floats
    ) -> None:
        event = self._add(f"hook_{site.stage}", "Other", site.layer, phase, positions)
        self._measure(event, start_ns, time.perf_counter_ns(), list(values.shape), values)

    def _add(
        self, name: str, kind: str, layer: int | None, phase: str, positions: Positions
    ) -> Json:
        event = {
            "name": name,
            "layer": _NO_LAYER if layer is None else layer,
            "op_kind": kind,
            "phase": phase,
            "token_index": int(positions[0]),
            "experiment": self._experiment,
        }
        self.events.append(event)
        return event

    def _measure(
        self, event: Json, start_ns: int, end_ns: int, input_shape: list[int], output: Floats | None
    ) -> None:
        output = np.empty(0, np.float32) if output is None else output
        event.update(
            start_ns=start_ns - self._origin_ns,
            duration_ns=end_ns - start_ns,
            input_shape=input_shape,
            output_shape=list(output.shape),
            input_bytes=4 * int(np.prod(input_shape)),
            output_bytes=output.nbytes,
            estimated_flops=0,
        )
        if self._values:
            event.update({f"output_{k}": v for k, v in fingerprints.summary(output).items()})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the events as a JSON array."""
        write_json(as_path(path), self.events)

    def save_chrome(self, path: str | os.PathLike[str]) -> None:
        """Write the Trace Event format, for Perfetto and chrome://tracing."""
        slices = [
            {
                "name": event["name"],
                "cat": event["op_kind"],
                "ph": "X",
                "ts": event["start_ns"] / 1000,
                "dur": event["duration_ns"] / 1000,
                "pid": 1,
                "tid": 1,
                # As text: these viewers read numbers as doubles, which cannot hold 64 bits.
                "args": {k: str(v) for k, v in event.items() if (k, v) != ("layer", _NO_LAYER)},
            }
            for event in self.events
        ]
        title = "ember" + (f" with {self._experiment}" if self._experiment else "")
        name = {"name": "process_name", "ph": "M", "pid": 1, "tid": 1, "args": {"name": title}}
        write_json(as_path(path), {"traceEvents": [name, *slices], "displayTimeUnit": "ns"})

    def profile(self) -> str:
        """A table for each phase: the time of each op, over all layers, largest first."""
        phases: dict[str, dict[str, list[Json]]] = defaultdict(lambda: defaultdict(list))
        for event in self.events:
            phases[event["phase"]][event["name"]].append(event)
        lines = (
            [f"traced with the experiment {self._experiment} active"] if self._experiment else []
        )
        for phase, by_name in phases.items():
            spent = {name: sum(e["duration_ns"] for e in each) for name, each in by_name.items()}
            total = max(sum(spent.values()), 1)
            title = f"{phase}, {total / 1e6:.2f} ms"
            lines.append(f"{title:26}{'calls':>8}{'ms':>11}{'share':>8}{'GFLOP/s':>9}")
            for name in sorted(spent, key=lambda name: -spent[name]):
                ns, calls = max(spent[name], 1), by_name[name]
                rate = sum(event["estimated_flops"] for event in calls) / ns
                lines.append(
                    f"  {name:24}{len(calls):8}{ns / 1e6:11.3f}{ns / total:8.1%}{rate:9.1f}"
                )
        return "\n".join(lines)
