"""Warnings of files that are passed over, and of options for which the data offers nothing to act on."""

from collections.abc import Iterator

from torchtitan.config.schema import Config
from torchtitan.data.catalog import Dataset


def data_warnings(config: Config, datasets: list[Dataset]) -> Iterator[str]:
    for dataset in datasets:
        if dataset.files and (warning := dataset.files.warning()):
            yield f"{dataset.role}.dataset_path {dataset.name}: {warning}"
        has_rows = dataset.formats - {"text", "tokens"} if dataset.files else dataset.config.dataset != "builtin"
        if dataset.config.text_field != "text" and not has_rows:
            field = dataset.config.text_field
            yield f"{dataset.role}.text_field = {field!r} has no effect: {dataset.name} has no rows with fields."
        if dataset.config.token_dtype and "tokens" not in dataset.formats:
            yield f"{dataset.role}.token_dtype has no effect: {dataset.name} has no token files."
    if config.training.skip_bad_documents and all(dataset.formats == {"tokens"} for dataset in datasets):
        yield "training.skip_bad_documents has no effect on token files."
