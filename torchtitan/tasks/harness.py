"""The interface to lm-evaluation-harness: turns tasks into token sequences, and their log-likelihoods into metrics.

A task's requests do not depend on the model. So the harness evaluates once at start-up against an `LM` that only
records them, and at each scoring against one that replays the model's answers in the same order.
"""

import io
import json
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from lm_eval.api.model import LM, TemplateLM
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from torchtitan.checkpoint.assets import tokenizer_settings_folder
from torchtitan.config.schema import ValidationConfig
from torchtitan.errors import JobError, UserError, did_you_mean, refuse
from torchtitan.tasks.batches import Request
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.tokenizers.settings import CONFIG_FILE, TOKENIZER_FILE, json_if_present, token_text
from torchtitan.utils.files import user_path
from torchtitan.utils.log import logger

Answer = tuple[float, bool]  # a request's log-likelihood, and whether greedy decoding gives its targets

_TRUNCATED_SHARE_TO_WARN = 0.05
_PLACEHOLDER_ANSWER = (-1.0, False)


class Harness:
    """The tasks that the config names. `requests` holds everything that they ask of a model."""

    def __init__(self, options: ValidationConfig, tokenizer: Tokenizer, max_length: int) -> None:
        self.limit = options.task_limit
        recorder = _Recorder(tokenizer, max_length)
        self.requests = recorder.requests
        self._window_counts = recorder.window_counts
        with _isolated():
            self._loaded = _load(options)
            for name, loaded in self._loaded.items():
                _set_fewshot(loaded["tasks"], options.task_fewshot)
                first_request, recorder.n_truncated = len(self.requests), 0
                # With placeholder answers this also computes the metrics, so a fault in those shows before training.
                self._evaluate(name, recorder)
                _log_requests(name, len(self.requests) - first_request, recorder.n_truncated, max_length)
                for task in loaded["tasks"].values():
                    _prepare_for_replay(task)

    def metrics(self, answers: Iterable[Answer]) -> dict[str, float]:
        """Returns the metrics by their logged names, given an answer for each of `requests`."""
        replay = _Replay(iter(answers), iter(self._window_counts))
        with _isolated():
            return {key: value for name in self._loaded for key, value in self._evaluate(name, replay).items()}

    def _evaluate(self, name: str, model: LM) -> dict[str, float]:
        with _blaming(f"validation.tasks: {name} cannot be scored"):
            results = evaluate(model, self._loaded[name], limit=self.limit, bootstrap_iters=0, log_samples=False)
            # A metric's key is "METRIC,FILTER". The other keys, such as "alias", describe the task.
            return {
                f"tasks/{task}/{key.removesuffix(',none')}": float(value)
                for task, values in results["results"].items()
                for key, value in values.items()
                if "," in key and "_stderr," not in key
            }


@contextmanager
def _isolated() -> Iterator[None]:
    """Hides the harness's warnings and progress bars. Seeds the global RNGs as `lm_eval` does, and restores them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), redirect_stderr(io.StringIO()):
            random.seed(DEFAULT_RANDOM_SEED)
            np.random.seed(DEFAULT_OTHER_SEED)
            torch.default_generator.manual_seed(DEFAULT_OTHER_SEED)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Task files hold templates and code, so they can raise anything."""
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        detail = str(error) or "Is a key missing from its YAML file, or is its data empty?"
        raise UserError(f"{what}: {type(error).__name__}: {detail}{cause}") from None


# Loading tasks


def _load(options: ValidationConfig) -> dict[str, Any]:
    """For each name in validation.tasks, the tasks and groups that it stands for."""
    manager = _task_manager(options)
    refuse(_name_problems(options.tasks, manager.task_index))
    loaded = {}
    named_by: dict[str, str] = {}
    for name in options.tasks:
        with _blaming(f"validation.tasks: {name} cannot be loaded"):
            loaded[name] = manager.load([name])
        for task in loaded[name]["tasks"]:
            if named_by.setdefault(task, name) != name:
                raise UserError(f"validation.tasks: both {named_by[task]} and {name} hold the task {task}. Drop one.")
    return loaded


def _task_manager(options: ValidationConfig) -> TaskManager:
    if not options.tasks_path:
        return TaskManager()
    folder = user_path(options.tasks_path)
    _check_task_files(folder)
    # Indexing the harness's own task files takes many seconds, so it is skipped if nothing refers to them.
    manager = TaskManager(include_path=folder, include_defaults=False)
    groups = [manager.task_index[group].cfg for group in manager.all_groups]
    members = [member for group in groups for member in group.get("task") or ()]
    if all(name in manager.all_tasks for name in (*options.tasks, *members)):
        return manager
    return TaskManager(include_path=folder)


def _check_task_files(folder: Path) -> None:
    """The harness silently skips a file that it cannot read, and would then score its own task of that name."""
    paths = sorted(folder.glob("**/*.yaml"))
    if not paths:
        raise UserError(f"validation.tasks_path: {folder} is not a folder with .yaml files.")
    for path in paths:
        with _blaming(f"validation.tasks_path: {path} cannot be read"):
            load_yaml(path, resolve_func=False)


def _name_problems(names: Sequence[str], index: dict[str, Any]) -> Iterator[str]:
    """What the task files show before any data is downloaded."""
    for name in names:
        if name not in index:
            yield (
                f"validation.tasks: there is no task {name!r}.{did_you_mean(name, index)} `lm_eval ls tasks` lists "
                "the harness's tasks, and validation.tasks_path adds your own."
            )
        elif (index[name].cfg or {}).get("output_type") == "generate_until":
            yield _generative_message(name)


def _generative_message(task: str) -> str:
    return (
        f"validation.tasks: {task} generates text, and only tasks whose output_type is multiple_choice, loglikelihood "
        "or loglikelihood_rolling can be scored here. Export the model, and run lm_eval on that."
    )


def _set_fewshot(tasks: dict[str, Any], shots: int | None) -> None:
    """Follows `lm_eval --num_fewshot`, which does not override a task file's 0."""
    for name, task in tasks.items():
        own_shots = task.get_config("num_fewshot")
        if shots and own_shots == 0:
            logger.warning(f"validation.task_fewshot does not apply to {name}, whose file sets num_fewshot to 0.")
        keeps_own = shots is None or own_shots == 0
        task.set_config(key="num_fewshot", value=(own_shots or 0) if keeps_own else shots)
        task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)


def _log_requests(name: str, n_requests: int, n_truncated: int, max_length: int) -> None:
    truncated = f", of which {n_truncated:,} are truncated to {max_length:,} tokens" if n_truncated else ""
    summary = f"Task {name}: {n_requests:,} requests{truncated}"
    if n_truncated > _TRUNCATED_SHARE_TO_WARN * n_requests:
        logger.warning(f"{summary}. They lose the start of their context, so raise validation.seq_len.")
    else:
        logger.info(summary)


def _prepare_for_replay(task: Any) -> None:
    def forget_answers(**_: Any) -> None:
        for instance in task.instances:
            instance.resps.clear()

    # Building the requests again would be slow, and would draw other few-shot examples.
    task.build_all_requests = forget_answers
    aggregations = {name: partial(_infinite_on_overflow, function) for name, function in task.aggregation().items()}
    task.aggregation = lambda: aggregations


def _infinite_on_overflow(aggregate: Callable[[list[Any]], float], values: list[Any]) -> float:
    """The perplexity of an untrained or diverged model can overflow, which must not end the run."""
    try:
        return aggregate(values)
    except OverflowError:
        return math.inf


# The two models that the harness sees


class _Recorder(TemplateLM):
    """Tokenizes and truncates requests as the harness's `HFLM` does with an export of the model, and keeps them."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        super().__init__()
        self.max_length = max_length
        self.requests: list[Request] = []
        self.window_counts: list[int] = []  # the number of requests that each rolling log-likelihood takes
        self.n_truncated = 0

        # Unlike training, transformers matches special tokens in text, and adds BOS only if tokenizer.json says so.
        files = tokenizer.hugging_face_files()
        self._encoder = tokenizers.Tokenizer.from_buffer(files[TOKENIZER_FILE])
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self._encode = lru_cache(maxsize=2)(self._encoder.encode)  # the choices of a question repeat its context
        settings = json.loads(files[CONFIG_FILE])
        if folder := tokenizer_settings_folder(tokenizer):
            settings |= json_if_present(folder / CONFIG_FILE)  # as in Qwen, it may unset the BOS that training uses
        self._prefix = token_text(settings.get("bos_token")) or token_text(settings["eos_token"]) or ""
        self._prefix_id = self._encoder.get_vocab()[self._prefix]

    @property
    def eot_token_id(self) -> int:
        """The base class uses it only as the context of a text that has none."""
        return self._prefix_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix)
        return self._encode(string, add_special_tokens=add_special_tokens).ids

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[Answer]:
        # One at a time, because a long task's tokens would take gigabytes as Python lists.
        return [answer for request in requests for answer in TemplateLM.loglikelihood(self, [request], True)]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[Answer]:
        for (context_text, continuation_text), context, continuation in requests:
            where = f"the continuation {continuation_text[:60]!r} of {context_text[-60:]!r}"
            if not (context and continuation):
                raise ValueError(f"in {where}, one of the two has no tokens")
            if len(continuation) > self.max_length:
                raise ValueError(f"{where} has {len(continuation):,} tokens. Raise validation.seq_len.")
            self._record(context, continuation)
        return [_PLACEHOLDER_ANSWER] * len(requests)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        for request in requests:
            tokens = self.tok_encode(*request.args)
            windows = list(get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1))
            self.window_counts.append(len(windows))
            for window in windows:
                self._record(*make_disjoint_window(window))
        return [_PLACEHOLDER_ANSWER[0]] * len(requests)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        raise UserError(_generative_message(requests[0].task_name))

    def _record(self, context: list[int], continuation: list[int]) -> None:
        tokens = context + continuation
        kept = tokens[-(self.max_length + 1) :]  # the last token is only a target, and not an input
        self.n_truncated += len(kept) < len(tokens)
        self.requests.append(Request(np.array(kept, np.int32), len(continuation)))


class _Replay(LM):
    """Answers the requests that a `_Recorder` got, in the same order."""

    def __init__(self, answers: Iterator[Answer], window_counts: Iterator[int]) -> None:
        super().__init__()
        self.answers = answers
        self.window_counts = window_counts

    def loglikelihood(self, requests: list[Any]) -> list[Answer]:
        return [next(self.answers) for _ in requests]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return [sum(next(self.answers)[0] for _ in range(next(self.window_counts))) for _ in requests]

    def generate_until(self, requests: list[Any]) -> list[str]:
        raise UserError(_generative_message(requests[0].task_name))
