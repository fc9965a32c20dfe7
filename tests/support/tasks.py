"""Small lm-evaluation-harness tasks over local JSON files, which need no network."""

import json
import random

from tests.support import tokenizers

WORDS = tokenizers.TEXT[:5000].split()
MULTIPLE_CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}


def write_task(folder, name, rows, **options):
    """JSON is YAML. The first rows are also the few-shot examples."""
    path = folder / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {"task": name, "dataset_path": "json", "test_split": "train", "fewshot_split": "train"}
    task |= {"dataset_kwargs": {"data_files": str(path), "cache_dir": str(folder / "cache")}, "doc_to_text": "{{text}}"}
    (folder / f"{name}.yaml").write_text(json.dumps(task | options))


def write_tasks(folder, n_rows=9):
    """Writes a task of each kind, and returns the config values that score them. They need 24 tokens of length."""
    generator = random.Random(0)

    def phrase(most_words, most_letters=None):
        start = generator.randrange(len(WORDS) - most_words)
        return " ".join(WORDS[start : start + generator.randint(1, most_words)])[:most_letters].strip()

    def questions(make_choices):
        return [{"text": phrase(9), "choices": make_choices(), "label": index % 2} for index in range(n_rows)]

    folder.mkdir(exist_ok=True)
    endings = questions(lambda: [phrase(3, 14) for _ in range(generator.randint(2, 4))])
    write_task(folder, "endings", endings, **MULTIPLE_CHOICE)
    # One token each, and likely enough that some are the greedy choice of a barely trained model.
    letters = questions(lambda: list(" eta"))
    write_task(folder, "letters", letters, **MULTIPLE_CHOICE, doc_to_text="{{text}}?", target_delimiter="")
    awkward = ["", "a space ", "a break\n", "<|endoftext|>starts so", "<|begin_of_text|>or so", "Ünï 日本"]
    texts = [*awkward, *(phrase(9) for _ in range(n_rows))]
    rows = [{"text": text, "last": phrase(1, 1 + index % 3)} for index, text in enumerate(texts)]
    write_task(folder, "cloze", rows, output_type="loglikelihood", doc_to_target="{{last}}")
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}", "num_fewshot": 0}
    write_task(folder, "pages", [{"text": phrase(30)} for _ in range(4)], **rolling)
    group = {"group": "quiz", "task": ["endings", "letters"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "quiz.yaml").write_text(json.dumps(group))
    return {"validation.tasks": ["quiz", "cloze", "pages"], "validation.tasks_path": folder}
