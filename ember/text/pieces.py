"""Encodes text between given tokens, for an encoder that cuts a text by its surroundings.

Such an encoder may put a space before the first text only, or let a token swallow the space
beside it. Encoding each text alone would then give other ids than encoding the whole.
"""

import os
from collections.abc import Sequence

import tokenizers

# No text holds this, so the tokens that are spelled with it change no other encoding.
_MARK = os.urandom(16).hex()


def encode_pieces(encoder: tokenizers.Tokenizer, pieces: Sequence[str | int]) -> list[int]:
    """Encode texts and the ids between them as one text. No text gives a control token.

    Each given id comes back as the same object, so that a `RowToken` keeps its embedding row.
    """
    control = {i: t for i, t in encoder.get_added_tokens_decoder().items() if t.special}
    texts = [piece for piece in pieces if isinstance(piece, str)]
    ids = [piece for piece in pieces if not isinstance(piece, str)]
    spells_one = any(token.content in text for token in control.values() for text in texts)
    if not spells_one and all(type(i) is int and i in control for i in ids):
        encoder.encode_special_tokens = False
        whole = "".join(p if isinstance(p, str) else control[p].content for p in pieces)
        return list(encoder.encode(whole, add_special_tokens=False).ids)

    spellings = {i: _stand_in(encoder, control.get(i)) for i in ids}
    stand_ins = set(map(encoder.token_to_id, spellings.values()))
    encoder.encode_special_tokens = True
    whole = "".join(p if isinstance(p, str) else spellings[p] for p in pieces)
    given = iter(ids)
    encoded = encoder.encode(whole, add_special_tokens=False).ids
    return [next(given) if i in stand_ins else i for i in encoded]


def _stand_in(encoder: tokenizers.Tokenizer, token: tokenizers.AddedToken | None) -> str:
    """The spelling of an ordinary added token that swallows the spaces that `token` does."""
    left, right = (token.lstrip, token.rstrip) if token else (False, False)
    spelling = f"<{_MARK}{left:d}{right:d}>"
    if encoder.token_to_id(spelling) is None:
        added = tokenizers.AddedToken(spelling, lstrip=left, rstrip=right, normalized=False)
        encoder.add_tokens([added])
    return spelling
