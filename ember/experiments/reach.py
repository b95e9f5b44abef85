"""Fits an edit to a call's prompts, before any work: finds its regions, and checks its lists."""

from collections.abc import Hashable, Sequence

from ember.errors import EmberError, naming
from ember.experiments.edits import NEVER, EachPrompt, Edit
from ember.text.regions import Text, find
from ember.text.roles import Role


def bound(edit: Edit, texts: Sequence[Text], samples: int) -> Edit:
    """The edit for these texts, each of which is so many sequences in a row."""
    edit._check_prompts([text.prompt for text in texts])
    varies = isinstance(edit, EachPrompt)
    if not any(own._reads_prompts for own in edit._plain()) and not (varies and samples > 1):
        return edit
    each: list[Edit | None] = []
    known: dict[Hashable, Edit] = {}  # Without a role, texts of one length share an edit.
    for number, text in enumerate(texts):
        if (own := edit._for(number)) and own._reads_prompts:
            has_role = any(isinstance(region, Role) for region in own._regions())
            key = own, len(text.prompt), len(text.answer), number if has_role else None
            if key not in known:
                with naming(f"{own!r}, for prompt {number}"):
                    known[key] = own._bound(text)
            own = known[key]
        # A thought is followed token by token, so each sample needs an edit of its own.
        follows = own is not None and any(getattr(x, "part", None) for x in own._regions())
        given = edit._for(number)
        each += [
            own,
            *(given._bound(text) if follows and given else own for _ in range(1, samples)),
        ]
    if not varies and len(set(each)) == 1:
        return each[0] or edit
    return EachPrompt(each, isinstance(edit, EachPrompt) and edit._own_seeds) if each else edit


def require_positions(edit: Edit, number: int, text: Text) -> None:
    """Raise if the edit lists a position that sequence `number` lacks, or none that is read."""
    length, n_tokens, max_tokens = len(text.prompt), text.end, text.max_tokens
    n_read = n_tokens - (max_tokens is not None)
    if edit.positions is None or (edit.phase == "decode" and n_read <= length):
        return
    if not isinstance(edit.positions, list):
        if n_read < n_tokens == length + 1 and not len(find(edit.positions, text).listed):
            raise EmberError(
                f"{edit!r} is for the one token after prompt {number}, which is predicted but "
                "never read. That token is chosen at the prompt's last position: give positions=-1"
            )
        return
    end = length if edit.phase == "prefill" else n_tokens
    if max_tokens and edit.phase != "prefill" and any(length <= at < end for at in edit.positions):
        end = NEVER  # As in range(1, 1000): a generation may end before an edit of its tokens does.
    if lacking := [at for at in edit.positions if not -length <= at < end]:
        later = f", and at most {end - length} after them" if length < end < NEVER else ""
        raise EmberError(
            f"{edit!r}: prompt {number} has no position {lacking[0]}, since it has {length} "
            f"token(s){later}. Count from 0, or from the prompt's end with negative positions. "
            "positions=PerPrompt([...]) gives each prompt its own, or [] for none"
        )
    positions = [at + length if at < 0 else at for at in edit.positions]
    if edit.phase == "decode" and max(positions) < length:
        raise EmberError(
            f"{edit!r} is for generated tokens, but its positions are all in prompt {number}, of "
            f"{length} token(s): leave out phase, or count on from position {length}"
        )
    if min(positions) >= n_read:
        other = "generate more tokens" if max_tokens else "give what follows it as continuation="
        raise EmberError(
            f"{edit!r} is for the last token of sequence {number}, which is predicted but never "
            f"read: edit an earlier position, or {other}"
        )
