"""What is kept of a run or a job: models, origins, results, manifests and traces."""

from typing import TYPE_CHECKING

from ember.lazy import lazy_names

if TYPE_CHECKING:
    from ember.records.manifest import Manifest as Manifest
else:  # A result's fields name this class, but only a recorded run should wait for it.
    __getattr__ = lazy_names(__name__)
