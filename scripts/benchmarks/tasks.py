"""The time to score tasks, against lm_eval's own Hugging Face model on the export, at its best batch size.

Both times run from reading the task files to the metrics, and leave out loading the model. The tasks are random text
with the lengths of HellaSwag (four endings) and of five-shot MMLU (four one-token choices).
"""

import argparse
import io
import math
import random
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks import workloads
from benchmarks.harness import ROOT, job_settings, judge, spread

SHOTS = {"endings": 0, "letters": 5}


def write_inputs(folder: Path, examples: int) -> None:
    from tests.support import tokenizers
    from tests.support.tasks import MULTIPLE_CHOICE, write_task

    tokenizers.byte_level(8000).save(str(folder / "tokenizer.json"))
    words, generator = [word for word in tokenizers.TEXT.split() if word.isalpha()], random.Random(0)

    def phrase(fewest: int, most: int) -> str:
        return " ".join(generator.choices(words, k=generator.randint(fewest, most)))

    rows = {
        "endings": [(phrase(15, 60), [phrase(8, 40) for _ in range(4)]) for _ in range(examples)],
        "letters": [(phrase(40, 100), list("abcd")) for _ in range(examples // 2)],
    }
    for name, questions in rows.items():
        documents = [{"text": text, "choices": choices, "label": 0} for text, choices in questions]
        write_task(folder, name, documents, **MULTIPLE_CHOICE, num_fewshot=SHOTS[name])


def timed(score: Callable[[], float]) -> tuple[float, float]:
    started = time.perf_counter()
    with redirect_stderr(io.StringIO()):  # progress bars
        accuracy = score()
    return time.perf_counter() - started, accuracy


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=16, help="of the first task; the second has half as many")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    sys.path.append(str(ROOT))
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from torchtitan import build_trainer, load_config
    from torchtitan.cli import export
    from torchtitan.tasks.scorer import TaskScorer

    values = workloads.CPU | {
        "training.steps": 1,
        "checkpoint.enable": True,
        "training.mixed_precision_param": "float32",
    }
    with job_settings(values) as settings:
        folder = Path(settings["job.dump_folder"])
        write_inputs(folder, options.examples)
        settings["model.tokenizer_path"] = folder / "tokenizer.json"
        config = load_config([f"--{name}={value}" for name, value in settings.items()])
        with build_trainer(config) as trainer:
            trainer.run()
            export.main([str(folder / "checkpoint/step-1"), str(folder / "export"), "--dtype", "float32"])
            peer = HFLM(str(folder / "export"), max_length=config.training.seq_len, device=str(trainer.world.device))

            def ours(task: str) -> float:
                with_task = config.with_values({"validation.tasks": [task], "validation.tasks_path": str(folder)})
                scorer = TaskScorer(with_task, trainer.saver.tokenizer, trainer.executor.parts[0].shape, trainer.world)
                return scorer.run(trainer.executor)[f"tasks/{task}/acc_norm"]

            def theirs(task: str, batch_size: int) -> float:
                peer.batch_size_per_gpu = batch_size
                manager = TaskManager(include_path=folder, include_defaults=False)
                with patch("lm_eval.evaluator.add_env_info"):  # it takes seconds, and is no part of scoring
                    output = simple_evaluate(
                        peer, tasks=[task], task_manager=manager, bootstrap_iters=0, log_samples=False
                    )
                return output["results"][task]["acc_norm,none"]

            verdicts = [compare(task, partial(ours, task), partial(theirs, task), options) for task in SHOTS]
    return 0 if all(verdicts) else 1


def compare(task: str, ours: Callable[[], float], theirs: Callable[[int], float], options: argparse.Namespace) -> bool:
    _, accuracy = timed(ours)  # also fills the cache of datasets, which both read
    seconds = {size: timed(partial(theirs, size))[0] for size in options.batch_sizes}
    best = min(seconds, key=seconds.__getitem__)
    print(f"{task}: lm_eval takes", ", ".join(f"{value:.2f} s at batch size {size}" for size, value in seconds.items()))
    own_seconds, ratios = [], []
    for _ in range(options.repeats):
        (own, _), (peer, peer_accuracy) = timed(ours), timed(partial(theirs, best))
        if not math.isclose(accuracy, peer_accuracy):
            sys.exit(f"error: {task} scores {accuracy} here, and {peer_accuracy} in lm_eval.")
        own_seconds.append(own)
        ratios.append(peer / own)
    print(f"{task}: ours takes {spread(own_seconds)} s")
    return judge(f"{task}: speed against lm_eval at batch size {best}", ratios, at_least=1)
