"""Logs the account of a source: its files, its rows, the share that is trained on, and whatever was dropped.

The counts come from the token cache's records, so a warm cache gives the same account. Imports no torch.
"""

from collections.abc import Sequence

from torchtitan.data.catalog import Dataset
from torchtitan.data.chat.packing import PackedExamples
from torchtitan.data.files.documents import Note
from torchtitan.data.sources import RowDataset
from torchtitan.data.streaming.stream import Stream
from torchtitan.data.tokens.cache import CacheRecord
from torchtitan.utils.log import logger


def log_account(
    dataset: Dataset,
    records: Sequence[CacheRecord],
    all_tokens: int,
    used: RowDataset,
    seq_len: int,
    held_out_tokens: int = 0,
) -> None:
    """`all_tokens` counts everything that was read, and `used` is the part that the run trains or validates on."""
    is_training = dataset.section == "training"
    if is_training:
        logger.info(f"Data: {dataset.name}, {used.describe(seq_len)}")
    else:
        logger.info(f"Validation: {dataset.name}, {len(used):,} tokens")
    if dataset.files:
        logger.info(f"  Files for {dataset.section}: {dataset.files.describe()}")
    elif dataset.kind == "conversations":
        logger.info("  It holds conversations, so it is read in full, and training.stream_* do not apply to it.")

    rows = _count_rows(records)
    totals = f"{all_tokens:,} tokens"
    has_rows = rows is not None and dataset.formats.isdisjoint({"text", "tokens"})
    if has_rows:
        totals = f"{rows:,} rows gave {totals}"
    if is_training:
        totals += f", of which {_count_targets(used, seq_len) / all_tokens:.1%} are trained on"
    if held_out_tokens:
        totals += f" and {held_out_tokens / all_tokens:.1%} are held out"
    if is_training or has_rows:
        logger.info(f"  {totals}")

    if skipped := sum(record.skipped for record in records):
        first = next((f" The first: {record.first_skipped}." for record in records if record.first_skipped), "")
        logger.warning(f"  Skipped {skipped:,} bad rows or lines, as training.skip_bad_documents allows.{first}")
    for phrase, note in _merge_notes(records).items():
        of_all = "" if rows is None else f" of {rows:,}"
        log = logger.warning if note.is_warning else logger.info
        log(f"  {note.count:,}{of_all} rows {phrase} (first: {note.first})")
    _log_dropped_examples(dataset.name, dataset.section, used)


def log_held_out_account(dataset: Dataset, held_out: RowDataset) -> None:
    logger.info(f"Validation: held out of {dataset.name}, {len(held_out):,} tokens")
    _log_dropped_examples(dataset.name, "validation", held_out)


def log_stream_account(dataset: Dataset, stream: Stream) -> None:
    """A stream has not been read yet, so nothing has been counted."""
    logger.info(f"Data: {dataset.name}, {stream.describe()}")


def _log_dropped_examples(name: str, section: str, used: RowDataset) -> None:
    if isinstance(used, PackedExamples) and used.dropped:
        total = used.num_examples_before_dropping
        logger.warning(f"  Dropped from the {total:,} {section} examples in {name}: {' and '.join(used.dropped)}.")


def _count_targets(used: RowDataset, seq_len: int) -> int:
    """The tokens that are labels in one epoch. The end of a text is not, if it is too short for a sequence."""
    if isinstance(used, PackedExamples):
        return used.target_tokens
    return used.count_rows(seq_len, drop_last=True) * seq_len


def _count_rows(records: Sequence[CacheRecord]) -> int | None:
    """None if the source has no rows, or if an earlier release wrote its entries."""
    counts = [record.rows for record in records if record.rows is not None]
    return sum(counts) if any(counts) and len(counts) == len(records) else None


def _merge_notes(records: Sequence[CacheRecord]) -> dict[str, Note]:
    merged: dict[str, Note] = {}
    for record in records:
        for phrase, note in record.notes.items():
            earlier = merged.get(phrase)
            merged[phrase] = earlier._replace(count=earlier.count + note.count) if earlier else note
    return merged
