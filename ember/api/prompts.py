"""Names that have moved to the front door."""

from ember.api.reader import Prompt, check_prompt, row_tokens

__all__ = ["Prompt", "check_prompt", "row_tokens"]
