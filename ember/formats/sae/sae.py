"""A sparse autoencoder, a transcoder or a set of them, and where in a model each belongs."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike

from ember.errors import EmberError, as_path, indices_in, is_many, whole_number
from ember.formats import hub
from ember.formats.json_files import Json
from ember.formats.mapped_file import Stamp, hex_sha256
from ember.formats.recorded_paths import recorded_path
from ember.formats.sae.coder import Coder, Training, layer_in
from ember.formats.sae.finding import MEMBERS, files_of, format_at, locate
from ember.formats.sae.neuronpedia import neuronpedia_id, neuronpedia_url
from ember.formats.sae.opening import read_one, read_set
from ember.formats.sae.options import LoadOptions, checked_options
from ember.formats.sae.sets import Listing, find_set
from ember.formats.sae.stored import StoredArrays
from ember.formats.tensors import Floats

#: The stages that `center` applies to: the residual stream, and what is added to it.
CENTERED_STAGES = ("before_layer", "mid_layer", "after_layer", "after_attention", "after_mlp")


@dataclass(frozen=True, eq=False, repr=False)
class SAE:
    """A sparse autoencoder or a transcoder. `SAE.load` opens one, and `Model.splice` uses it.

    Like a model, it is pickled as a reference to its files.
    """

    arrays: StoredArrays
    coder: Coder
    training: Training
    options: LoadOptions

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        sae_id: str | None = None,
        *,
        site: str | None = None,
        output_site: str | None = None,
        center: bool | None = None,
        fold_value_biases: bool | None = None,
        scaling_factor: float | None = None,
    ) -> SAE | Any:
        """Open a published SAE, or one that a library of its kind has saved.

        Each option that is left out is read from the files, or known from the release's name.

        Args:
            source: The SAE's folder or file of weights, `owner/repo:folder` on the hub, or
                `release:id` as SAELens names them.
            sae_id: The folder or the id, if `source` is only a repository or a release.
            site: Where the SAE reads, such as "8:before_layer".
            output_site: Where a transcoder writes, such as "8:after_mlp".
            center: Whether each row's mean is taken out first, as TransformerLens's
                `center_writing_weights` does.
            fold_value_biases: Whether the value biases are subtracted from "heads" first, as
                TransformerLens's option of that name does.
            scaling_factor: What inputs were multiplied by in training, if the weights do not
                include it.

        Returns:
            The SAE. Its weights stay in the file's mapping. If the source is a whole set of
            transcoders, it is what `Transcoders.load` returns.
        """
        options = LoadOptions(site, output_site, center, fold_value_biases, scaling_factor)
        if listing := find_set(path := locate(source, sae_id)):
            return _open_set(listing, options)
        return open_sae(path, **options._asdict())

    @classmethod
    def from_arrays(
        cls,
        W_enc: ArrayLike,
        W_dec: ArrayLike,
        b_enc: ArrayLike | None = None,
        b_dec: ArrayLike | None = None,
        *,
        site: str,
        output_site: str | None = None,
        k: int | None = None,
        threshold: ArrayLike | None = None,
        apply_b_dec_to_input: bool | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> SAE:
        """An SAE or a transcoder that you trained, on activations as ember gives them.

        Its features are ReLU(x @ W_enc + b_enc), and its output is features @ W_dec + b_dec. The
        arrays are written to a folder, so that workers and replays find them.

        Args:
            W_enc: [width, features].
            W_dec: [features, output width].
            b_enc: [features]. By default, zeros.
            b_dec: [output width]. By default, zeros.
            site: Where the SAE reads, such as "8:after_layer".
            output_site: Where a transcoder writes, such as "8:after_mlp".
            k: Keep only each row's k largest features.
            threshold: Keep only features above this number, or above their own, as JumpReLU does.
            apply_b_dec_to_input: Whether the encoder reads x - b_dec. An SAE with a `b_dec` must
                say.
            folder: A new folder, which `load` can open again. By default, one in ember's cache.
        """
        from ember.formats.sae.given import as_saelens, write_folder

        options = checked_options(site, output_site, False, False, None)
        if options.site is None:
            raise EmberError("say where the SAE reads, as in site='8:after_layer'")
        given = {"W_enc": W_enc, "W_dec": W_dec, "b_enc": b_enc, "b_dec": b_dec}
        is_transcoder = options.output_site not in (None, options.site)
        tensors, settings = as_saelens(
            given | {"threshold": threshold}, k, apply_b_dec_to_input, is_transcoder
        )
        if is_transcoder and str(output_site).partition(":")[0] != site.partition(":")[0]:
            raise EmberError(f"{site} and {output_site} must be of one layer")
        settings["metadata"] = {
            "ember_site": options.site,
            "ember_output_site": options.output_site,
            "model_from_pretrained_kwargs": {"center_writing_weights": False},
            "prepend_bos": False,
        }
        target = None if folder is None else as_path(folder)
        return open_sae(write_folder(tensors, settings, target))

    def __post_init__(self) -> None:
        error, coder, training, options = self.arrays.error, self.coder, self.training, self.options
        if not (options.site or training.site):
            named = (
                f"ember has no site for {training.hook!r}" if training.hook else "it has no site"
            )
            raise error(f"{named}: say where it reads, as in site='8:after_layer'")
        if coder.is_transcoder and self.output_site == self.site:
            hook = training.output_hook
            named = f"ember has no site for {hook!r}: " if hook and not training.output_site else ""
            raise error(f"{named}say where this transcoder writes, as in output_site='8:after_mlp'")
        shares_a_space = coder.subtracts_bias or coder.normalization != "none" or coder.scales
        if self.is_transcoder and shares_a_space and not coder.is_transcoder:
            raise error("it is an autoencoder, which writes where it reads: give no output_site")
        if self.output_site.partition(":")[0] != str(self.layer):
            raise error(f"{self.site} and {self.output_site} must be of one layer")
        if training.set_layers and self.layer != layer_in(self.path.name):
            raise error(f"it is of a cross-layer set, so it cannot be moved to {self.site}")
        if training.needs_scaling and options.scaling_factor is None:
            raise error(
                "its inputs were scaled in training by a factor that the files do not hold. Give "
                "scaling_factor: SAELens lists it as norm_scaling_factor in pretrained_saes.yaml. "
                "Give 1 if the weights already include it"
            )
        if options.scaling_factor and coder.scales:
            raise error("its files state how its inputs were scaled: give no scaling_factor")
        is_plain = not self.is_transcoder and not coder.skip
        if options.scaling_factor and not (is_plain and coder.normalization == "none"):
            raise error("scaling_factor is only for an autoencoder with no other normalization")

    def __repr__(self) -> str:
        where = f"from {self.site} to" if self.is_transcoder else "at"
        kind = f"{self.n_features} {self.coder.activation} features"
        return f"<ember SAE, {kind} {where} {self.output_site}, from {self.path.parent}>"

    def __reduce__(self) -> tuple[object, ...]:
        return SAEHandle.open, (self.handle(), "this process")

    @property
    def path(self) -> Path:
        """The file of weights. It is mapped: once it is rewritten, the model refuses to run."""
        return self.arrays.path

    @property
    def files(self) -> list[Path]:
        """The weights, and any file of settings beside them."""
        return [path for path in files_of(self.path, format_at(self.path)) if path.exists()]

    @property
    def site(self) -> str:
        """The site that the SAE reads, such as "8:before_layer"."""
        return str(self.options.site or self.training.site)

    @property
    def output_site(self) -> str:
        """The site that the SAE reconstructs. Only a transcoder's differs from its `site`."""
        is_stated = self.coder.is_transcoder or self.training.is_listed
        stated = self.training.output_site if is_stated else None
        return self.options.output_site or stated or self.site

    @property
    def is_transcoder(self) -> bool:
        """Whether it reconstructs another site than the one that it reads."""
        return self.output_site != self.site

    @property
    def layer(self) -> int:
        """The layer of its sites. Once spliced in, its features are the site "LAYER:features"."""
        return int(self.site.partition(":")[0])

    @property
    def n_features(self) -> int:
        """The number of features."""
        return self.coder.n_features

    @property
    def center(self) -> bool | None:
        """Whether rows are centered first. None if nobody said."""
        return self.training.center if self.options.center is None else self.options.center

    @property
    def fold_value_biases(self) -> bool | None:
        """Whether value biases are subtracted first. None if nobody said."""
        given = self.options.fold_value_biases
        return self.training.fold_value_biases if given is None else given

    @property
    def scales(self) -> tuple[float, float]:
        """What the input is first multiplied by, and what the output is divided by."""
        return self.coder.scales or (self.options.scaling_factor or 1,) * 2

    @cached_property
    def decoder_factors(self) -> Floats | None:
        """What each feature's stored row of the decoder is multiplied by. None if all are 1."""
        coder, scale = self.coder, np.float32(self.scales[1])
        if not coder.by_decoder_norm and scale == 1:
            return None
        sizes = scale * (coder.decoder_norms if coder.by_decoder_norm else np.ones(self.n_features))
        return (1 / np.where(sizes == 0, 1, sizes)).astype(np.float32)

    def with_options(self, **options: Any) -> SAE:
        """The same weights with other options.

        Args:
            **options: Keyword arguments of `load`, such as `center=True`.

        Returns:
            A new SAE. This one stays as it is.
        """
        return replace(self, options=checked_options(**self.options._asdict() | options))

    def directions(self, features: int | Iterable[int], layer: int | None = None) -> Floats:
        """What features add to the output: their rows of the decoder, on the model's own scale.

        Args:
            features: A feature's index, or a list of indices.
            layer: Whose output. By default the SAE's own. A feature of a cross-layer set has
                another direction for each later layer.

        Returns:
            float32 [width] for one feature, or [features, width] for a list.
        """
        decoders = self.coder.decoder, *self.coder.later_decoders
        later = 0 if layer is None else whole_number("layer", layer, 0) - self.layer
        if not 0 <= later < len(decoders):
            last = f" to {self.layer + len(decoders) - 1}" if len(decoders) > 1 else " alone"
            raise EmberError(f"these features write to layer {self.layer}{last}, not to {layer}")
        self.arrays.require_unchanged()
        rows = decoders[later].of_inputs(chosen := indices_in("feature", features, self.n_features))
        self.arrays.require_unchanged()
        if (factors := self.decoder_factors) is not None:
            rows *= factors[chosen, None]
        return rows if is_many(features) else np.asarray(rows[0])

    @cached_property
    def neuronpedia_id(self) -> str | None:
        """The SAE's id on Neuronpedia, such as "gpt2-small/8-res-jb", if it has pages there."""
        return neuronpedia_id(self.path)

    def neuronpedia_url(self, feature: int) -> str | None:
        """The address of a feature's page on Neuronpedia. Nothing is fetched.

        Args:
            feature: The feature's index.

        Returns:
            The address, or None if the SAE has no `neuronpedia_id`.
        """
        [index] = indices_in("feature", [feature], self.n_features)
        return self.neuronpedia_id and neuronpedia_url(self.neuronpedia_id, index)

    @property
    def sha256(self) -> str:
        """A hash of the file of weights together with every setting that can change a result."""
        coder, training = self.coder, self.training
        deciding: list[list[object]] = [
            [self.arrays.sha256, self.site, self.output_site, self.options.scaling_factor or 1.0],
            [bool(self.center), bool(self.fold_value_biases), training.fold_ln is not False],
            [coder.activation, coder.k, coder.normalization],
            [coder.subtracts_bias, coder.by_decoder_norm],
        ]
        if coder.scales or coder.tests_by_decoder_norm:  # Settings may give the threshold too.
            thresholds = [] if coder.thresholds is None else np.unique(coder.thresholds).tolist()
            deciding.append([coder.scales, coder.tests_by_decoder_norm, *thresholds])
        return hex_sha256(json.dumps(deciding).encode())

    def describe(self) -> Json:
        """The SAE's path, format, hashes, sites and options, as manifests record them."""
        origin = hub.origin_of(self.path)
        return {
            "path": recorded_path(self.path),
            **({"hub_name": str(origin)} if origin else {}),
            **({"neuronpedia_id": self.neuronpedia_id} if self.neuronpedia_id else {}),
            "format": format_at(self.path).name,
            "sha256": self.sha256,
            "weights_sha256": self.arrays.sha256,
            "site": self.site,
            "output_site": self.output_site,
            "n_features": self.n_features,
            "options": self.reopening._asdict(),
        }

    def handle(self) -> SAEHandle:
        """What another process needs to open the same SAE. Pickling uses it."""
        arrays = self.arrays
        return SAEHandle(self.path, self.reopening, arrays.stamps, arrays.sha256, self.sha256)

    @property
    def reopening(self) -> LoadOptions:
        """The options with which `load` gives this SAE again from its `path`."""
        if self.training.is_listed:
            return self.options._replace(site=self.site, output_site=self.output_site)
        return self.options


@dataclass(frozen=True, eq=False, repr=False)
class Transcoders(Sequence[SAE]):
    """A transcoder for each layer of a model, as a sequence of `SAE`s. `Model.splice` takes it.

    Attributes:
        path: The set's folder, or its file of settings.
    """

    path: Path
    _members: tuple[SAE, ...]

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        site: str | None = None,
        output_site: str | None = None,
    ) -> Transcoders:
        """Open a per-layer or cross-layer set, in the layout of circuit-tracer or Gemma Scope 2.

        Args:
            source: The set's folder or its config.yaml, or `owner/repo:folder` on the hub. Where
                each layer has a folder, `*` stands for its number, as in
                "transcoder_all/layer_*_width_16k_l0_small".
            site: The stage that each layer's transcoder reads, such as "mlp_input". By default,
                as the files say.
            output_site: The stage that they write, such as "after_mlp".

        Returns:
            The set. Its weights stay in the files' mappings.
        """
        if (listing := find_set(locate(source))) is None:
            raise EmberError(
                f"{source} is no set of transcoders: a set has {', '.join(MEMBERS)}, or a "
                "config.yaml that lists its files. SAE.load opens a single one"
            )
        return _open_set(listing, LoadOptions(site, output_site))

    def __len__(self) -> int:
        return len(self._members)

    @overload
    def __getitem__(self, layer: int) -> SAE: ...
    @overload
    def __getitem__(self, layer: slice) -> Sequence[SAE]: ...
    def __getitem__(self, layer: int | slice) -> SAE | Sequence[SAE]:
        return self._members[layer]

    def __repr__(self) -> str:
        kind = "cross-layer" if self.is_cross_layer else "per-layer"
        size = f"{sum(sae.n_features for sae in self)} features in {len(self)} layers"
        return f"<ember set of {kind} transcoders, {size}, from {self.path}>"

    @property
    def is_cross_layer(self) -> bool:
        """Whether a feature writes to every later layer too."""
        return bool(self[0].training.set_layers)


def open_sae(source: str | os.PathLike[str], **given: Any) -> SAE:
    """Open one SAE as `SAE.load` does, from a source that is no set."""
    return SAE(*read_one(source, LoadOptions(**given)))


def _open_set(listing: Listing, given: LoadOptions) -> Transcoders:
    return Transcoders(listing.path, tuple(SAE(*each) for each in read_set(listing, given)))


class SAEHandle(NamedTuple):
    """What another process needs to open the same SAE, and to know that it did."""

    path: Path
    options: LoadOptions
    stamps: tuple[Stamp, ...]
    weights_sha256: str
    sha256: str

    def open(self, who: str) -> SAE:
        try:
            sae = open_sae(self.path, **self.options._asdict())
        except EmberError as error:
            raise EmberError(f"{who} needs the SAE at the same path: {error}") from error
        if sae.arrays.stamps == self.stamps:  # The very files, so they need not be read again.
            sae.arrays.sha256 = self.weights_sha256
        if sae.sha256 != self.sha256:
            raise EmberError(f"{who} has other weights or settings for the SAE at {self.path}")
        return sae
