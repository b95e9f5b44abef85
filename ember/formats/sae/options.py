"""The options of `SAE.load`, and their checks."""

import re
from typing import Any, NamedTuple

from ember.errors import EmberError, finite_number, optional_flag


class LoadOptions(NamedTuple):
    """The arguments of `SAE.load`, as they were given or as a release is known to need them."""

    site: str | None = None
    output_site: str | None = None
    center: bool | None = None
    fold_value_biases: bool | None = None
    scaling_factor: float | None = None


def checked_stage(name: str, site: object) -> str | None:
    found = re.fullmatch(r"(?:\*:)?([a-z_]+)", site) if isinstance(site, str) else None
    if site is not None and not found:
        raise EmberError(f"a set's {name} is a stage of every layer, as 'mlp_input', not {site!r}")
    return found[1] if found else None


def checked_options(
    site: Any, output_site: Any, center: Any, fold_value_biases: Any, scaling_factor: Any
) -> LoadOptions:
    if scaling_factor is not None:
        scaling_factor = finite_number("scaling_factor", scaling_factor)
        if not 1e-30 < scaling_factor < 1e30:
            raise EmberError(f"scaling_factor must be from 1e-30 to 1e30, not {scaling_factor}")
    return LoadOptions(
        _checked_site("site", site),
        _checked_site("output_site", output_site),
        optional_flag("center", center),
        optional_flag("fold_value_biases", fold_value_biases),
        scaling_factor,
    )


def _checked_site(name: str, site: Any) -> str | None:
    if site is None:
        return None
    if not isinstance(site, str) or not (found := re.fullmatch(r"([0-9]{1,9}):(\w+)", site)):
        raise EmberError(
            f"{name} must be a layer from 0 and a stage, as in '8:heads', not {site!r}"
        )
    return f"{int(found[1])}:{found[2]}"
