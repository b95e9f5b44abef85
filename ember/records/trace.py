"""A record of every op of a call: its shapes, its time and, if asked, a summary of its output."""

import os
import time
from collections import defaultdict

import numpy as np

from ember._summary import summarize
from ember.errors import EmberError, as_path, flag
from ember.formats.json_files import Json, write_json
from ember.plan.ops.op import Op
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Floats, Indices

# The `layer` of an op outside the layers. Readers of ember 0.1's traces expect this number.
_NO_LAYER = 2**64 - 1


class Trace:
    """Collects the name, shapes and time of every op that runs. Pass one as `trace=`.

    Tracing changes no bit of the run. But each op then runs as a native call of its own, so a
    traced pass takes longer than the sum of its events.

    Args:
        values: Whether each event also gets its output's L2 norm, largest magnitude and
            fingerprint, and the first two again without position 0.

    Attributes:
        events: A dict for each op or hook, in order. Its keys include `name`, `layer`, `phase`,
            `duration_ns`, `input_shape` and `output_shape`.
    """

    def __init__(self, values: bool = False) -> None:
        self.events: list[Json] = []
        self._values = flag("values", values)
        self._origin_ns = time.perf_counter_ns()
        self._experiment: str | None = None

    def __repr__(self) -> str:
        milliseconds = sum(event["duration_ns"] for event in self.events) / 1e6
        return f"<ember.Trace, {len(self.events)} event(s) in {milliseconds:.2f} ms>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the events as a JSON array.

        Args:
            path: The file to write.
        """
        write_json(as_path(path), self.events)

    def save_chrome(self, path: str | os.PathLike[str]) -> None:
        """Write the events in the Trace Event format, for Perfetto and chrome://tracing.

        Args:
            path: The file to write.
        """
        slices = [
            {
                "name": event["name"],
                "cat": event["op_kind"],
                "ph": "X",
                "ts": event["start_ns"] / 1000,
                "dur": event["duration_ns"] / 1000,
                "pid": 1,
                "tid": 1,
                # Values are text, since these viewers read numbers as doubles, losing bits.
                "args": {k: str(v) for k, v in event.items() if (k, v) != ("layer", _NO_LAYER)},
            }
            for event in self.events
        ]
        title = "ember" + (f" with {self._experiment}" if self._experiment else "")
        name = {"name": "process_name", "ph": "M", "pid": 1, "tid": 1, "args": {"name": title}}
        write_json(as_path(path), {"traceEvents": [name, *slices], "displayTimeUnit": "ns"})

    def profile(self) -> str:
        """Sum up where the time went.

        Returns:
            A text table for each phase, with each op's time over all layers, largest first.
        """
        phases: dict[str, dict[str, list[Json]]] = defaultdict(lambda: defaultdict(list))
        for event in self.events:
            phases[event["phase"]][event["name"]].append(event)
        lines = []
        if self._experiment:
            lines.append(f"traced with the experiment {self._experiment} active")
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


class TraceWriter:
    """Adds one call's events to a trace."""

    def __init__(self, trace: Trace, plan: Plan, experiment: str | None) -> None:
        if not isinstance(trace, Trace):
            raise EmberError(f"trace must be an ember.Trace or None, not {trace!r}")
        self._trace, self._experiment = trace, experiment
        trace._experiment = experiment
        self._stages = {op.inputs[0]: site.stage for site, op in plan.at.items()}
        self._quantizing_ns = 0

    def add_op(
        self, op: Op, phase: str, positions: Indices, times: range, output: Floats | None
    ) -> None:
        if op.out.dtype == "blocks":  # Quantizing counts as part of the matmul that follows.
            self._quantizing_ns = len(times)
            return
        start_ns, self._quantizing_ns = times.start - self._quantizing_ns, 0
        shape = [len(positions), op.inputs[0].width if op.inputs else 1]
        if op.inputs and op.inputs[0].by_key:
            shape.append(int(positions.max()) + 1)
        event = self._add(*op.traced_as(self._stages), op.layer, phase, positions)
        self._measure(event, range(start_ns, times.stop), shape, output, positions)
        event["estimated_flops"] = op.flops(positions) * (op.out.slots or 1)

    def add_hook(
        self, site: Site, phase: str, positions: Indices, start_ns: int, values: Floats
    ) -> None:
        event = self._add(f"hook_{site.stage}", "Other", site.layer, phase, positions)
        times = range(start_ns, time.perf_counter_ns())
        self._measure(event, times, list(values.shape), values, positions)

    def _add(self, name: str, kind: str, layer: int | None, phase: str, positions: Indices) -> Json:
        event = {
            "name": name,
            "layer": _NO_LAYER if layer is None else layer,
            "op_kind": kind,
            "phase": phase,
            "token_index": int(positions[0]),
            "experiment": self._experiment,
        }
        self._trace.events.append(event)
        return event

    def _measure(
        self,
        event: Json,
        times: range,
        input_shape: list[int],
        output: Floats | None,
        positions: Indices,
    ) -> None:
        output = np.empty(0, np.float32) if output is None else output
        event.update(
            start_ns=times.start - self._trace._origin_ns,
            duration_ns=len(times),
            input_shape=input_shape,
            output_shape=list(output.shape),
            input_bytes=4 * int(np.prod(input_shape)),
            output_bytes=output.nbytes,
            estimated_flops=0,
        )
        if self._trace._values:
            # The keys are those of ember 0.1's traces. The fingerprint reads every 64th value.
            names = "output_l2_norm", "output_abs_max", "output_fingerprint"
            event.update(zip(names, summarize(np.ascontiguousarray(output)), strict=True))
            # Position 0 can be so large that it hides the other rows.
            later = output[positions != 0] if output.size else output
            norm, largest, _ = summarize(np.ascontiguousarray(later))
            event.update(output_l2_norm_without_first=norm, output_abs_max_without_first=largest)
