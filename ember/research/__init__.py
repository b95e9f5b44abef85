"""Jobs built on ember's API: replay a recorded run, and compare two models."""

from ember.research.comparison import Comparison, compare
from ember.research.replaying import Replay, replay

__all__ = ["Comparison", "Replay", "compare", "replay"]
