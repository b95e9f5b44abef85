"""Lets the sequences of a generated batch share what they have in common, so it is read once."""

from collections.abc import Sequence
from dataclasses import replace

from ember.plan.values import Floats
from ember.row_tokens import shared_length
from ember.runtime.call import Call, count_edits, whole_rows
from ember.runtime.sequences import Sequences
from ember.runtime.spans import PASS_COST, Span


class Stems:
    """Keeps the cache and the logits of the last prompt that was read, as the stem.

    That prompt's further samples are forks of the stem, and the next prompt goes on from the tokens
    that it shares with the stem. Prompt i runs in sequence i, and the stem comes after them all.

    If nothing listens to the call, samples also share their new tokens for as long as those agree.
    The first such sample, their leader, holds the cache, and the others have none until they part.
    """

    def __init__(
        self, sequences: Sequences, call: Call, prompts: Sequence[list[int]], samples: int
    ) -> None:
        self._sequences, self._call = sequences, call
        self._stem, self._kept = len(prompts), dict[int, Floats]()
        self._leader_of: dict[int, int] = {}
        lineup = call.lineup
        # A user's code is shown every sequence whole, and may treat each in its own way.
        samples = samples if lineup.is_row_wise_at(lineup.sites) else 1
        #: For each sequence, the first of those that have the same cache after their prompts.
        self._first = [number - number % samples for number in range(len(prompts))]
        for number in range(1, len(prompts)) if call.idle else ():
            own, before = prompts[number], prompts[number - 1]
            if own is before or (own == before and shared_length(own, before) == len(own)):
                self._first[number] = self._first[number - 1]

    def read(self, spans: list[Span]) -> tuple[list[Floats], list[int]]:
        """Fill the sequences of these whole prompts. Returns their logits, and the tokens read."""
        sequences, call = self._sequences, self._call
        sources = dict.fromkeys(self._kept, self._stem)
        logits, counts = dict(self._kept), dict[int, int]()
        new = [
            x
            for x in spans
            if sources.setdefault(self._first[x.sequence], x.sequence) == x.sequence
        ]
        # One at a time, each new prompt goes on from the one before, but needs a pass of its own.
        is_chained = bool(new) and self._n_shared(new[0], self._stem) > PASS_COST * (len(new) - 1)
        source = self._stem
        for group in [[span] for span in new] if is_chained else filter(None, [new]):
            if is_chained and (start := self._n_shared(span := group[0], source)):
                sequences.fork(source, span.sequence)
                sequences.truncate(span.sequence, start)
                tokens, chosen = span.tokens[start:], span.chosen[start:]
                group = [replace(span, start=start, tokens=tokens, chosen=chosen)]
            for span, own in zip(group, sequences.append(group, call, "prefill"), strict=True):
                logits[self._first[span.sequence]], counts[span.sequence] = own, len(span.tokens)
                source = span.sequence
        forks = [span for span in spans if span.sequence not in counts]
        for span in forks:
            source = sources[first := self._first[span.sequence]]
            if call.idle and source != self._stem:
                self._leader_of[span.sequence] = source
            else:
                self._fork(source, span.sequence)
                sources[first] = span.sequence
        if forks and (sites := call.lineup.sites.intersection(call.plan.at)):
            count_edits(call.lineup, call.plan, whole_rows(forks), sites)
        last = spans[-1].sequence
        if new and last + 1 < self._stem and (call.idle or self._first[last + 1] <= last):
            sequences.truncate(self._stem, 0)
            self._fork(sources[self._first[last]], self._stem)
            self._kept = {self._first[last]: logits[self._first[last]]}
        found = [logits[self._first[span.sequence]] for span in spans]
        return found, [counts.get(span.sequence, 0) for span in spans]

    def leaders(self, newest: dict[int, int]) -> list[int]:
        """For each running sequence, given with its newest token, the one that will read that."""
        found: dict[tuple[int, int], int] = {}
        for number, token in newest.items():
            old = self._leader_of.pop(number, number)
            if (leader := found.setdefault((old, token), number)) != number:
                self._leader_of[number] = leader
            elif old != number:
                self._sequences.fork(old, number)
        return [self._leader_of.get(number, number) for number in newest]

    def end(self, number: int) -> None:
        """Free a sequence's cache, or hand it on to the samples that it led."""
        self._leader_of.pop(number, None)
        if led := sorted(own for own, leader in self._leader_of.items() if leader == number):
            self._sequences.fork(number, heir := led.pop(0))
            del self._leader_of[heir]
            self._leader_of |= dict.fromkeys(led, heir)
        self._sequences.truncate(number, 0)

    def _fork(self, source: int, target: int) -> None:
        self._sequences.fork(source, target)
        self._call.captures.fork(source, target)

    def _n_shared(self, span: Span, source: int) -> int:
        """How many of the span's first tokens can come from another sequence."""
        held = self._sequences.tokens.get(source, []) if self._call.idle else []
        n_shared = shared_length(held, span.tokens[:-1])
        # A recurrent state cannot be cut back.
        return 0 if self._call.plan.recurrences and n_shared < len(held) else n_shared
