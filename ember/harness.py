"""A back end for EleutherAI's lm-evaluation-harness. It needs the `lm-eval` extra.

Importing this gives the harness a model named "ember". `python -m ember.harness` is the harness's
own command line, with that name known.
"""

import hashlib
import json
import random
import sys
from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any, Self, TypeVar

import numpy as np
from tqdm import tqdm

from ember.api.access import parts_of, reader_of, require_model
from ember.api.load import load
from ember.api.model import Model
from ember.api.results import Completion
from ember.convert.sources import hub_name
from ember.errors import EmberError, check_ids, one_of, optional_flag, warn
from ember.experiments import AnyExperiment, Job
from ember.formats.json_files import Json, entry_for
from ember.formats.mapped_file import hex_sha256
from ember.formats.vocabulary import TokenType
from ember.readings import READING_VERSION
from ember.text.contents import role_of, with_system_as_user
from ember.text.generation_options import read_options
from ember.text.stops import StopStrings
from ember.text.thoughts import Reply, style_of
from ember.text.tokenizer import describe_tokenizer, vocabulary_of
from ember.version import __version__

try:
    import lm_eval.models  # The harness registers its own models only if it finds none.
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import MODEL_REGISTRY, register_model
    from lm_eval.utils import (
        get_rolling_token_windows,
        make_disjoint_window,
        simple_parse_args_string,
    )
except ModuleNotFoundError as error:
    raise EmberError('ember.harness needs an extra: pip install ".[lm-eval]" in a clone') from error

__all__ = ["HarnessModel"]

T = TypeVar("T")

_BATCH = 256  # Requests that are scored together. They are what a kill can lose.
_CACHE_KEY = "ember"  # The harness's own keys are hashes.
_DEFAULT_TORCH_SEED = 1234  # This is the harness's own default.
_TYPES = {"auto": "auto", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
# Arguments of the transformers back end that cannot change a result here.
_NO_EFFECT = ("batch_size", "max_batch_size", "trust_remote_code")


def _draw_seed() -> int:
    """Draw a seed from the generators that the harness seeds, so that each of its seeds counts."""
    torch = sys.modules.get("torch")
    of_torch = torch.initial_seed() if torch else _DEFAULT_TORCH_SEED
    drawn = f"{random.getrandbits(32)} {np.random.randint(2**31)} {of_torch}"
    return int.from_bytes(hashlib.sha256(drawn.encode()).digest()[:4])


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """An ember model for lm-evaluation-harness. Pass one as `model=` to `simple_evaluate`.

    The arguments after `experiment` mean what they do in the harness's transformers back end. The
    methods are the harness's own interface.

    Args:
        model: The model to evaluate.
        experiment: Every request runs under it.
        max_length: The most tokens in a request. By default, the model's context length.
        add_bos_token: Whether texts start with BOS. None does as the model does.
        prefix_token_id: The token that stands before a text with no context. By default BOS, or
            else the end-of-text token.
        think_end_token: A text or a token id. An answer is what follows its last occurrence. It is
            needed only if ember does not know how the model marks a thought.
        enable_thinking: Handed to the chat template.
        chat_template_args: More variables for the chat template.
    """

    def __init__(
        self,
        model: Model,
        experiment: AnyExperiment = None,
        max_length: int | None = None,
        *,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        require_model(model)
        self._model, self._experiment = model, experiment
        self._job = Job(model, experiment)
        self.max_length = model.context(max_length).n_ctx
        self._add_bos, self._prefix = optional_flag("add_bos_token", add_bos_token), prefix_token_id
        if prefix_token_id is not None:
            [self._prefix] = check_ids([prefix_token_id], model.info.vocab_size)
        self._reader = reader_of(model).with_bos(self._add_bos)
        self._without_bos = reader_of(model).with_bos(False)
        self._style, self._think_end = style_of(model.tokenizer), think_end_token
        if think_end_token is not None and str(think_end_token).isdigit():
            [self._think_end] = check_ids([int(think_end_token)], model.info.vocab_size)
        self._variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._variables["enable_thinking"] = enable_thinking
        if self._variables.get("enable_thinking") and think_end_token is None and not self._style:
            raise EmberError("enable_thinking needs think_end_token, or thoughts count as answers")

    def __repr__(self) -> str:
        return f"<HarnessModel of {self._model!r}, max_length={self.max_length}>"

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: object = None) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string))

    @classmethod
    def create_from_arg_obj(cls, arg_dict: Json, additional_config: object = None) -> Self:
        """Load the model of `model_args`. The harness's batch size and device mean nothing here."""
        given = {name: value for name, value in arg_dict.items() if name not in _NO_EFFECT}
        if (source := given.pop("pretrained", None)) is None:
            raise EmberError("model_args must name the model, as in pretrained=model.gguf")
        if (revision := given.pop("revision", None)) is not None:
            if (name := hub_name(source)) is None or name.revision:
                raise EmberError(f"{source} takes no revision: it is a path, or names its own")
            source = str(name._replace(revision=str(revision)))
        if (dtype := given.pop("dtype", None)) is not None:
            one_of("dtype", dtype, tuple(_TYPES))
            if given.setdefault("type", _TYPES[dtype]) != _TYPES[dtype]:
                raise EmberError("type and dtype disagree: give one of them")
        of_load, own = (list(signature(each).parameters)[1:] for each in (load, cls))
        for key in given:
            one_of("each of model_args", key, ("pretrained", "revision", "dtype", *of_load, *own))
        options = {key: given.pop(key) for key in of_load if key in given}
        return cls(source if isinstance(source, Model) else load(source, **options), **given)

    @property
    def eot_token_id(self) -> int:
        if (eos := vocabulary_of(self._model.tokenizer).eos) is None:
            raise EmberError("the harness needs an end-of-text token, and this model declares none")
        return eos

    @property
    def prefix_token_id(self) -> int:
        prefix = self._model.tokenizer.bos_id if self._prefix is None else self._prefix
        return self.eot_token_id if prefix is None else prefix

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of templated requests, so it covers all that shapes them."""
        deciding = [self._model.sha256, self._variables, READING_VERSION]
        shaping = json.dumps(deciding, sort_keys=True, default=repr)
        return f"ember-{hex_sha256(shaping.encode())[:16]}"

    def get_model_info(self) -> Json:
        """The harness adds this to the `config` of its results."""
        return {
            "ember_version": __version__,
            "ember_model": parts_of(self._model).identity.location,
            "ember_arithmetic": list(self._model.arithmetic),
            "ember_experiment": self._job.describe(),
            **entry_for("ember_adapters", self._model.adapters),
            **entry_for("ember_saes", self._model.saes),
        }

    def set_cache_hook(self, cache_hook: Any) -> None:
        """Refuse another model's cache: the harness finds answers by the request alone."""
        super().set_cache_hook(cache_hook)
        if (stored := cache_hook.dbdict) is None:
            return
        info, tokenizer = self.get_model_info(), describe_tokenizer(self._model.tokenizer)
        deciding = [self._model.sha256, tokenizer["sha256"], info["ember_arithmetic"]]
        deciding += [info["ember_experiment"], self.max_length]
        deciding += [self._add_bos, self._prefix, self._think_end, READING_VERSION]
        deciding += [tokenizer["rules_version"], tokenizer.get("bos")]
        deciding += [adapter.fingerprint for adapter in self._model.adapters]
        deciding += [sae.sha256 for sae in self._model.saes]
        own = hex_sha256(json.dumps(deciding).encode())
        n_answers = len(stored) - (_CACHE_KEY in stored)
        if n_answers and stored.get(_CACHE_KEY) != own:
            raise EmberError(
                "the harness's cache holds the answers of another model, experiment, setting or "
                "version of ember: give use_cache another path"
            )
        if n_answers and self._job.has_user_code:
            raise EmberError(
                "the harness's cache may hold the answers of another experiment, since ember "
                "cannot tell whether your code has changed: give use_cache another path"
            )
        stored[_CACHE_KEY] = own

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template not in ("", "default"):
            raise EmberError(f"only the default chat template can be used, not {chat_template!r}")
        return self._reader.template.source if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        template, leave_open = self._reader.template, not add_generation_prompt
        variables = self._variables | {"add_generation_prompt": add_generation_prompt}
        self._reader.refuse_other_chat(chat_history)
        try:
            return template.text(chat_history, variables, leave_open)
        except EmberError:
            if len({role_of(message) == "system" for message in chat_history}) < 2:
                raise
            return template.text(with_system_as_user(chat_history), variables, leave_open)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        reader = self._without_bos if add_special_tokens is False else self._reader
        return reader.one(string, any_length=True).ids

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The harness gives exact texts, and counts a context's last spaces as the answer's."""
        if self._style:  # A choice is an answer, and must not be read as the start of a thought.
            reply = Reply(self._model.tokenizer, self.tok_encode(context))
            context += reply.way_to_answer(self._reader.unthinking)
        kept = context.rstrip()
        answer = context[len(kept) :] + continuation
        read = self._reader.one(kept, answer, exact=True, any_length=True)
        prompt = read.ids[: read.prompt_length]
        return prompt or [self.prefix_token_id], read.ids[read.prompt_length :]

    def _answers(
        self, kind: str, answer: Callable[..., T], requests: list[Any], options: Json
    ) -> list[T]:
        """Answer requests in turn, and cache each answer at once under the request's arguments."""
        answers = []
        for request in tqdm(requests, kind, disable=options.get("disable_tqdm", False)):
            answers.append(answer(*request.args))
            self.cache_hook.add_partial(kind, request.args, answers[-1])
        return answers

    def _fitted(self, context: list[int], room: int) -> list[int]:
        """The last `room` tokens. As in any window, a BOS takes the place of the first."""
        if room < 1:
            raise EmberError(
                f"a request leaves no room for its context in {self.max_length} tokens"
            )
        if len(context) <= room:
            return context
        warn(f"a context was cut to fit {self.max_length} tokens")  # The harness expects that.
        has_bos = room > 1 and context[0] == self._model.tokenizer.bos_id
        return [context[0], *context[1 - room :]] if has_bos else context[-room:]

    def _total(self, context: list[int], continuation: list[int]) -> float:
        context = self._fitted(context, self.max_length + 1 - len(continuation))
        return self._model.score(context, self._experiment, continuation=continuation).total

    def _loglikelihood_tokens(
        self, requests: list[Any], **options: Any
    ) -> list[tuple[float, bool]]:
        """Requests are sorted by their tokens, so that shared starts are computed once."""
        order = sorted(range(len(requests)), key=lambda i: requests[i][1] + requests[i][2])
        answers: dict[int, tuple[float, bool]] = {}
        hidden = options.get("disable_tqdm", False)
        with tqdm(desc="loglikelihood", total=len(order), disable=hidden) as bar:
            for first in range(0, len(order), _BATCH):
                batch = order[first : first + _BATCH]
                keys, contexts, continuations = zip(*(requests[i] for i in batch), strict=True)
                rooms = (self.max_length + 1 - len(each) for each in continuations)
                scores = self._model.score_batch(
                    map(self._fitted, contexts, rooms),
                    self._experiment,
                    continuations=continuations,
                )
                for index, key, score in zip(batch, keys, scores, strict=True):
                    answers[index] = score.total, bool((score.ranks == 1).all())
                    if key is not None:
                        self.cache_hook.add_partial("loglikelihood", key, answers[index])
                bar.update(len(batch))
        return [answers[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], **options: Any) -> list[float]:
        def total(text: str) -> float:
            # The prefix token is the BOS, so the text gets a second only if that is asked for.
            ids = self.tok_encode(text, add_special_tokens=bool(self._add_bos))
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            return sum(self._total(*make_disjoint_window(window)) for window in windows)

        return self._answers("loglikelihood_rolling", total, requests, options)

    def generate_until(self, requests: list[Any], **options: Any) -> list[str]:
        for request in requests:  # Bad options are refused before any work.
            read_options(request.args[1], lambda: 0)
        return self._answers("generate_until", self._generate, requests, options)

    def _generate(self, text: str, given: Json) -> str:
        max_tokens, max_length, stops, sampler = read_options(given, _draw_seed)
        ids = self._fitted(self.tok_encode(text), self.max_length - max_tokens)
        if max_length is not None and (max_tokens := max_length - len(ids)) < 1:
            raise EmberError(f"a max_length of {max_length} leaves no room after {len(ids)} tokens")
        # A thought that only `think_end_token` marks cannot be told from an answer until it ends.
        acting = stops if self._think_end is None else []
        done = self._model.complete(ids, max_tokens, sampler, acting, experiment=self._experiment)
        answer, types = self._answer_in(done), vocabulary_of(self._model.tokenizer).types
        for token in set(done.tokens):
            if token < len(types) and types[token] in (TokenType.CONTROL, TokenType.UNKNOWN):
                answer = answer.replace(self._model.detokenize([token]), "")
        answer = answer if self._think_end is None else answer.lstrip()
        return StopStrings(stops).feed(answer, final=True)

    def _answer_in(self, done: Completion) -> str:
        end, tokens = self._think_end, done.tokens
        spelled = self._model.detokenize([end]) if isinstance(end, int) else end
        is_own_mark = (
            self._style and done.thought is not None and str(spelled) in self._style.ending
        )
        if not is_own_mark:
            if end in tokens:
                return self._model.detokenize(tokens[len(tokens) - tokens[::-1].index(end) :])
            if isinstance(end, str) and end and end in done.text:
                return done.text.rpartition(end)[2]
        return done.answer or ""


if "ember" not in MODEL_REGISTRY:
    register_model("ember")(HarnessModel)

if __name__ == "__main__":
    import lm_eval.__main__

    try:
        lm_eval.__main__.cli_evaluate()
    except EmberError as failure:
        sys.exit(f"ember: error: {failure}")
