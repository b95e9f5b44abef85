"""What every op must say of itself, so that nothing else needs to know its class."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.formats.tensors import Tensor
from ember.plan.values import Cache, Doubles, Floats, HasFields, Indices, Recurrence, Rows, Value

#: What a trace calls the ops of these GGUF weights. Readers of ember 0.1's traces expect the names.
TRACE_NAMES = {
    "token_embd": "lm_head",
    "output": "lm_head",
    "output_norm": "final_norm",
    "attn_norm": "attn_rms_norm",
    "ffn_norm": "mlp_rms_norm",
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_output": "o_proj",
    "ssm_q": "linear_q_proj",
    "ssm_k": "linear_k_proj",
    "ssm_v": "linear_v_proj",
    "attn_gate": "linear_gate_proj",
    "ssm_beta": "linear_beta_proj",
    "ssm_alpha": "linear_alpha_proj",
    "ssm_out": "linear_out_proj",
    "ffn_gate": "gate_proj",
    "ffn_up": "up_proj",
    "ffn_down": "down_proj",
    "ffn_gate_inp": "router",
}

#: For each value that enters a site, that site's stage. Ops take their names in a trace from it.
Stages = Mapping[Value, str]


class Kernel(NamedTuple):
    """A native kernel, by its name in a Cython module's KERNELS, and its constant arguments."""

    name: str
    matrix: Tensor | None = None
    weight: NDArray[np.floating] | Indices | None = None
    bias: Floats | None = None
    #: How many neighbouring values go together, such as a head's.
    group: int = 0
    #: A whole number that the kernel explains, such as a first column.
    offset: int = 0
    constant: float = 0.0
    cache: Cache | None = None
    #: The key-value heads, for a kernel that has no `cache` to tell it.
    n_kv_heads: int = 0
    #: How many keys a row sees: 0 is all so far, and -1 all of the pass.
    window: int = 0
    #: A soft cap on attention's scores, or 0.
    cap: float = 0.0


#: "relp" holds norms' scales fixed, takes an activation's slope as f(x) / x, and gives each factor
#: of a product half of its gradient.
Rule = Literal["exact", "relp"]
RULES = ("exact", "relp")


class Recorder(Protocol):
    """What an op's `backward` rule records its ops on."""

    rule: Rule
    #: Whether a norm's scale is a constant, as it is under relp.
    holds_norms: bool
    #: The values whose gradients the caller sees.
    shown: set[Value]
    #: The forward op that makes each value.
    makers: dict[Value, Op]

    def record(self, op: Op) -> Value:
        """Append an op, and return its `out`."""


#: Values that an op reads, each with the op's share of its gradient.
Shares = Iterable[tuple[Value, Value]]


class Op(HasFields):
    """Makes the value `out` of its `inputs`. A subclass declares any further fields."""

    inputs: tuple[Value, ...]
    out: Value
    #: Where the op stands, and the GGUF name of its weight if it has one.
    layer: int | None = field(default=None, kw_only=True)
    name: str = field(default="", kw_only=True)
    #: Whether the op runs on a device, as transforms/placement.py decides.
    on_device: bool = field(default=False, kw_only=True)
    #: The state that a recurrent op reads at a sequence's first row, and leaves after its last.
    #: Its `reference` gets one more input: that state by sequence, whose entries it replaces.
    carries: Recurrence | None = field(default=None, kw_only=True)

    #: A "row" kernel reads and writes one row at a time. A "tile" kernel cuts up its own work.
    access: ClassVar[Literal["row", "tile"]] = "row"
    #: The rows of its inputs that it reads: those that it makes, all, or the chosen ones.
    reads: ClassVar[Literal["own", "all", "chosen"]] = "own"
    #: Whether the kernel goes along each sequence, as that of an op that `carries` a state does.
    walks: ClassVar[bool] = False
    #: Whether the kernel may write its result over its first input.
    in_place: ClassVar[bool] = False
    #: Whether the op is linear only while a scale that depends on its input is held fixed.
    freezes: ClassVar[bool] = False
    #: Whether the op stays on the CPU in a layer that is on a device.
    cpu_only: ClassVar[bool] = False
    #: The cost of each number in `out`, for an op that does not override `flops`.
    flops_per_value: ClassVar[int] = 0
    #: The op's name and kind in a trace, for an op that does not override `traced_as`.
    trace_label: ClassVar[tuple[str, str] | None] = None

    def reference(self, rows: Rows, *inputs: Any) -> Any:
        """The op in NumPy float64. Each array is [rows, width], or [rows, heads, keys]."""
        raise NotImplementedError

    def kernel(self) -> Kernel:
        raise NotImplementedError

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        """Record the ops that carry `gradient`, which is that of `out`, back to the inputs."""
        raise EmberError(f"the op {self.kernel().name} has no gradient")

    def flops(self, positions: Indices) -> int:
        """The cost for rows at these positions. A multiply-add counts as two, and exp as one."""
        return self.flops_per_value * self.out.width * len(positions)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        """The op's name and kind in a trace."""
        return self.trace_label or (type(self).__name__.lower(), "Other")

    def is_linear(self) -> bool:
        """Whether the op has a `pull_back`."""
        return type(self).pull_back is not Op.pull_back

    def push_forward(self, rows: Rows, *inputs: Doubles) -> Doubles:
        """A linear op's `reference`, computed with the same bits on every CPU."""
        out: Doubles = self.reference(rows, *inputs)
        return out

    def pull_back(self, direction: Doubles, x: Doubles | None) -> Doubles:
        """The direction whose dot product with a linear op's input gives `direction` . `out`.

        `x` is the first input. It is given only to an op that `freezes` a scale at that input.
        """
        raise NotImplementedError

    def after(self, previous: Op) -> Op | None:
        """One op that does the work of `previous` and then of this one, with the same bits."""
        return None

    def is_zero(self, zeros: Container[Value]) -> bool:
        """Whether `out` is 0 in every pass, given that the values in `zeros` are."""
        return False

    def is_its_first_input(self, zeros: Container[Value]) -> bool:
        """Whether the op need not run, given that the values in `zeros` are 0 in every pass."""
        return False

    def steps(self) -> list[Op]:
        """The ops that do this op's work in turn, if it has no one kernel. The last makes `out`."""
        return []

    def runs_unread(self) -> Literal["all", "chosen"] | None:
        """The rows for which the op must run although nothing reads `out`, if there are any."""
        return None

    def wants_blocks(self) -> bool:
        """Whether the kernel reads its first input quantized."""
        return False

    @property
    def operands(self) -> tuple[Value, ...]:
        """The inputs that are arrays, and not state."""
        return tuple([x for x in self.inputs if x.state is None])

    @property
    def weight_label(self) -> str:
        return TRACE_NAMES.get(self.name, self.name)

    def reading(self, renamed: Mapping[Value, Value]) -> Self:
        """The same op, with some of its inputs exchanged."""
        if renamed.keys().isdisjoint(self.inputs):
            return self
        return self.but(inputs=tuple([renamed.get(x, x) for x in self.inputs]))

    def but(self, **fields: object) -> Self:
        """A copy with other fields. `dataclasses.replace` would be a third of a compilation."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **fields)
        return twin
