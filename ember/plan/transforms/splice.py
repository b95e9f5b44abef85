"""A plan with a sparse autoencoder or a transcoder in it, which changes no bit until it is edited.

With f the features of the input and e = target - reconstruction(f), the plan gains a site for each.
If the sites leave them as f' and e', the target becomes target + decode(f' - f) + (e' - e).

In a cross-layer set, the reconstruction and decode(f' - f) are sums over this layer and the earlier
ones. The error is always that of the features before their edits, so the target is the
reconstruction of f', plus e'.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ember.errors import EmberError
from ember.formats.sae.coder import Matrix
from ember.formats.sae.sae import SAE
from ember.formats.tensors import Tensor
from ember.plan.ops.change import AddChange, Change
from ember.plan.ops.columns import PickHeads
from ember.plan.ops.elementwise import ADD, SCALE, Elementwise
from ember.plan.ops.features import Decode, SignedThreshold, SignedTopK, Threshold, TopK
from ember.plan.ops.linear import Linear, Transposed
from ember.plan.ops.op import Op
from ember.plan.ops.rescale import Affine, Center, OverSpread, TimesSpread
from ember.plan.ops.site import AtSite
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.splice_points import Points, find_points
from ember.plan.values import Floats, Value, flat

_LAYER_NORM_EPS = 1e-5  # SAELens's


def features_site(sae: SAE) -> Site:
    return Site(f"{sae.layer}:features")


def spliced(plan: Plan, saes: Sequence[SAE]) -> Plan:
    """The plan with the SAEs' ops and sites. They run on the host, even in a layer on a device."""
    placed: list[tuple[Points, SAE]] = []
    layers = [sae.layer for sae in saes]
    for sae in saes:
        if features_site(sae) in plan.at or layers.count(sae.layer) > 1:
            raise EmberError(f"layer {sae.layer} has an SAE already, and a layer can have only one")
        placed.append((find_points(plan, sae), sae))
    ops, renamed, done = list[Op](), dict[Value, Value](), 0
    arriving = defaultdict[int, _Arriving](_Arriving)
    for points, sae in sorted(placed, key=lambda each: (each[0].index, each[1].layer)):
        splice = _Splice(sae, points, arriving)
        target, joining, result = points.put_back(splice.record_all())
        added = *points.taking, *splice.ops, *joining
        ops += (op.reading(renamed) for op in (*plan.ops[done : points.index], *added))
        renamed[target], done = result, points.index
    if arriving:
        raise EmberError(f"a transcoder writes to layer {min(arriving)}, which was given none")
    ops += (op.reading(renamed) for op in plan.ops[done:])
    files = (file for sae in saes for file in sae.arrays.files)
    return replace(plan, ops=tuple(ops), other_files=(*plan.other_files, *files))


@dataclass
class _Arriving:
    """What the earlier layers of a cross-layer set write to one layer."""

    #: Each one's decode(f' - f). They are not summed, so that lowering can drop each by itself.
    changes: list[Value] = field(default_factory=list)
    #: The sum of their decode(f).
    output: Value | None = None


class _Splice:
    """Records the ops. Lowering drops those whose site nobody listens at."""

    def __init__(self, sae: SAE, points: Points, arriving: defaultdict[int, _Arriving]) -> None:
        self._sae, self._coder, self._points, self._arriving = sae, sae.coder, points, arriving
        self._input_scale, self._output_scale = map(np.float32, sae.scales)
        self._norms = sae.coder.decoder_norms if sae.coder.by_decoder_norm else None
        width = points.source.width
        self._count = width - 1 if sae.coder.normalization == "layer_norm" else width
        self.ops: list[Op] = []

    def record_all(self) -> Value:
        """Returns the value that takes the target's place."""
        points, coder = self._points, self._coder
        x = points.source
        if points.norm is not None:
            x = self._record(points.norm)
        x = self._as_trained(x, points.centers_source, points.value_bias)
        target = x
        if self._sae.is_transcoder:
            target = self._as_trained(points.target, points.centers_target, None)

        features = self._encode(x)
        changes = self._decode(self._change_at("features", features))
        parts = zip(changes, self._decode(features), strict=True)
        for layer, (change, output) in enumerate(parts, self._sae.layer):
            there = self._arriving[layer]
            there.changes.append(change)
            there.output = output if there.output is None else self._add(there.output, output)

        here, result = self._arriving.pop(self._sae.layer), points.target
        for change in here.changes:
            result = self._record(AddChange((result, self._rescaled(change, x)), _like(result)))
        assert here.output is not None
        output = self._affine(here.output, None, coder.decoder_bias / self._output_scale)
        if coder.skip is not None:
            output = self._add(output, self._multiply(x, coder.skip, None, "sae_skip"))
        negated = self._record(Elementwise((self._rescaled(output, x),), _like(output), SCALE, -1))
        change = self._change_at(
            "reconstruction_error", self._add(target, negated), bool(coder.skip)
        )
        return self._record(AddChange((result, change), _like(result)))

    def _record(self, op: Op) -> Value:
        self.ops.append(op.but(layer=self._sae.layer, on_device=False))
        return op.out

    def _change_at(self, stage: str, x: Value, may_be_held: bool = False) -> Value:
        edited = self._record(AtSite((x,), _like(x), Site(f"{self._sae.layer}:{stage}")))
        return self._record(Change((edited, x), _like(x), may_be_held))

    def _add(self, x: Value, y: Value) -> Value:
        return self._record(Elementwise((x, y), _like(x), ADD))

    def _affine(self, x: Value, factors: Floats | None, offsets: Floats | None) -> Value:
        if factors is None and offsets is None:
            return x
        return self._record(Affine((x,), _like(x), factors, offsets))

    def _multiply(self, x: Value, matrix: Matrix, bias: Floats | None, name: str) -> Value:
        weight = matrix.tensor
        if not matrix.transposed:
            return self._record(Linear((x,), flat(weight.shape[0]), weight, bias, name=name))
        product = self._record(Transposed((x,), flat(weight.shape[1]), weight, name=name))
        return self._affine(product, None, bias)

    def _as_trained(self, x: Value, centers: bool, value_bias: Floats | None) -> Value:
        x = self._affine(x, None, None if value_bias is None else -value_bias)
        if centers or self._coder.normalization == "layer_norm":
            return self._record(Center((x,), _like(x)))
        return x

    def _encode(self, x: Value) -> Value:
        coder = self._coder
        if coder.normalization != "none":
            eps = _LAYER_NORM_EPS if coder.normalization == "layer_norm" else 0
            x = self._record(OverSpread((x,), _like(x), self._count, eps))
        factors = None if self._input_scale == 1 else np.full(x.width, self._input_scale)
        x = self._affine(x, factors, -coder.decoder_bias if coder.subtracts_bias else None)
        if coder.activation == "gated":
            tested = self._multiply(x, coder.encoder, None, "sae_encoder")
            x = self._affine(tested, coder.gains, coder.encoder_bias)
        else:
            x = self._multiply(x, coder.encoder, coder.encoder_bias, "sae_encoder")
            x = tested = self._affine(x, self._norms, None)
        if coder.activation == "identity":
            return x
        if coder.activation == "signed_topk":
            return self._record(SignedTopK((x,), _like(x), coder.k))
        if coder.activation == "groupmax":
            group = x.width // coder.k
            return self._record(TopK((x,), _like(x), k=1, group=group, by_magnitude=False))
        if coder.activation in ("topk", "abstopk"):
            by_magnitude = coder.activation == "abstopk"
            return self._record(TopK((x,), _like(x), coder.k, x.width, by_magnitude))
        thresholds = np.zeros(x.width, np.float32) if coder.thresholds is None else coder.thresholds
        if coder.tests_by_decoder_norm:
            tested = self._affine(x, coder.decoder_norms, None)
        if coder.activation == "signed_jumprelu":
            return self._record(SignedThreshold((x,), _like(x), thresholds))
        return self._record(Threshold((x, tested), _like(x), thresholds))

    def _decode(self, features: Value) -> list[Value]:
        """The features times the decoder, without its bias, for this layer and any later ones.

        A cross-layer feature's slices are one stored row, which is read once for them all.
        """
        scaled = self._affine(features, self._sae.decoder_factors, None)
        decoded, found = dict[Tensor, Value](), []
        if not (own := self._coder.decoder).transposed:  # A feature is a column, so all is read.
            return [self._multiply(scaled, own, None, "sae_decoder")]
        for decoder, _ in (own, *self._coder.later_decoders):
            if (whole := decoder.whole or decoder) not in decoded:
                op = Decode((scaled,), flat(whole.shape[1]), whole, name="sae_decoder")
                decoded[whole] = self._record(op)
            x = decoded[whole]
            if decoder.whole:
                place = np.array([decoder.first_column // decoder.shape[1]], np.int32)
                x = self._record(PickHeads((x,), flat(decoder.shape[1]), place))
            found.append(x)
        return found

    def _rescaled(self, output: Value, x: Value) -> Value:
        """Undoes the normalization of the input `x`."""
        if self._coder.normalization == "none":
            return output
        return self._record(TimesSpread((output, x), _like(output), self._count))


def _like(x: Value) -> Value:
    """An SAE reads and writes flat rows, even at a site with heads."""
    return flat(x.width)
