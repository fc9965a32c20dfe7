"""A checkpoint's manifest.json: the run that wrote it, and the size and checksum of every file. Imports no torch.

`Manifest.read` upgrades older formats, so other code sees only the current one.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from torchtitan.checkpoint.rollbacks import Rollback
from torchtitan.checkpoint.storage import MANIFEST_FILE, CheckpointFiles, open_checkpoint
from torchtitan.config.schema import Config, DatasetConfig
from torchtitan.data.mix_history import HistoryJson
from torchtitan.data.reading_rules import FIRST_RULES, LATEST_RULES, ReadingRules
from torchtitan.errors import JobError, UserError
from torchtitan.models.shape import Shape
from torchtitan.tokenizers.base import Tokenizer
from torchtitan.utils.remote import Location

if TYPE_CHECKING:
    from torchtitan.data.loader import Loader

FORMAT_VERSION = 3

# What a checkpoint holds besides its manifest and its tensors.
CONFIG_FILE = "config.toml"
METRICS_FILE = "metrics.jsonl"
TOKENIZER_FOLDER = "tokenizer"
BASE_FOLDER = "base"  # the files, other than weights, of the Hugging Face model that the run started from

FileRecord = list[int]  # [size in bytes, CRC-32]


class CorruptCheckpoint(UserError):
    """A file of a checkpoint is missing, or differs from what was written."""


@dataclass(frozen=True)
class RunIdentity:
    """The properties of a run that a resume compares, to decide whether the saved state is still valid."""

    architecture: str
    shape: dict[str, Any]
    tokenizer: dict[str, str] | None  # its name and fingerprint
    data: dict[str, Any]  # see describe_run
    # These two may change at a resume, which is logged.
    layout: str
    global_batch_size: int

    @property
    def history(self) -> HistoryJson:
        """The phases of the data mix, as JSON."""
        return self.data["history"]

    def with_history(self, history: HistoryJson) -> "RunIdentity":
        return replace(self, data=self.data | {"history": history}, global_batch_size=history[-1]["global_batch_size"])

    @property
    def rollbacks(self) -> list[Rollback]:
        """The run's automatic rollbacks so far, oldest first."""
        return [Rollback(**record) for record in self.data.get("rollbacks", [])]

    def with_rollbacks(self, rollbacks: Iterable[Rollback]) -> "RunIdentity":
        return replace(self, data=self.data | {"rollbacks": [asdict(rollback) for rollback in rollbacks]})

    def with_validation_rules(self, rules: ReadingRules) -> "RunIdentity":
        """The history has the reading rules of the training sources, but not those of the validation data."""
        return replace(self, data=self.data | {"validation_rules": rules.version})


def describe_tokenizer(tokenizer: Tokenizer | None) -> dict[str, str] | None:
    return {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint} if tokenizer else None


def describe_run(
    config: Config, shape: Shape, tokenizer: Tokenizer | None, loader: "Loader", *, has_text: bool
) -> RunIdentity:
    """The history in the result is the loader's at this moment. The saver updates it for each checkpoint."""
    return RunIdentity(
        architecture=config.model.name,
        shape=asdict(shape),
        tokenizer=describe_tokenizer(tokenizer),
        data={
            "has_text": has_text,
            "has_conversations": loader.has_conversations,
            "training.seq_len": config.training.seq_len,
            "debug.seed": config.debug.seed,
            "history": loader.state.history.to_json(),
        },
        layout=loader.layout.describe(),
        global_batch_size=loader.layout.global_batch_size,
    )


@dataclass(frozen=True)
class Manifest:
    step: int
    weights_only: bool
    run: RunIdentity
    config: dict[str, Any]
    files: dict[str, FileRecord]  # by relative path
    format_version: int = FORMAT_VERSION  # as stored, before any upgrade

    def to_bytes(self) -> bytes:
        body = {"format_version": self.format_version, **asdict(self)}
        return json.dumps({**body, "crc32": _crc_of_json(body)}, indent=1).encode()

    def write(self, folder: Location) -> None:
        open_checkpoint(folder).write_manifest(self.to_bytes())

    @staticmethod
    def read(folder: Location) -> "Manifest":
        path = folder / MANIFEST_FILE
        with explaining_read_errors(path):
            content = open_checkpoint(folder).read(MANIFEST_FILE)
        try:
            body = json.loads(content)
            is_intact = body.pop("crc32") == _crc_of_json(body)
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError):
            is_intact = False
        if not is_intact:
            raise CorruptCheckpoint(f"{path} is corrupt.")
        version = body["format_version"]
        if version > FORMAT_VERSION:
            raise UserError(f"{folder} has format version {version}; this release reads up to {FORMAT_VERSION}.")
        run = RunIdentity(**body.pop("run"))
        if version < 2:
            run = _upgrade_format_1(run)
        if version < 3:
            run = _upgrade_format_2(run, body["config"]["training"])
        return Manifest(run=run, **body)

    @staticmethod
    def find(folder: Location) -> "Manifest | None":
        """Like `read`, but returns None if the manifest is missing or corrupt."""
        try:
            return Manifest.read(folder)
        except CorruptCheckpoint:
            return None

    @property
    def tokenizer_fingerprint(self) -> str | None:
        return (self.run.tokenizer or {}).get("fingerprint")

    @property
    def validation_rules(self) -> ReadingRules:
        """Formats 1 and 2 do not record them. Their runs read the validation data only if validation was on."""
        unrecorded = FIRST_RULES if self.config["validation"].get("enable") else LATEST_RULES
        return ReadingRules.stored(self.run.data.get("validation_rules", unrecorded.version))

    def verify(self, folder: Location, rank: int = 0, ranks: int = 1) -> None:
        """Check the size and checksum of every file, or of one rank's share of the files.

        Rank N's share includes the tensor file that rank N wrote. If the layout is unchanged it loads that file next,
        and finds it in the page cache.
        """
        tensor_files = [name for name in map(tensor_file_name, range(len(self.files))) if name in self.files]
        other_files = sorted(self.files.keys() - set(tensor_files))
        checkpoint = open_checkpoint(folder)
        for name in (tensor_files + other_files)[rank::ranks]:
            self._verify_file(checkpoint, name, check_content=True)

    def verify_without_tensors(self, folder: Location) -> None:
        """Check every file's size, but the checksums of only the tokenizer's and the base model's files."""
        checkpoint, small_folders = open_checkpoint(folder), (f"{BASE_FOLDER}/", f"{TOKENIZER_FOLDER}/")
        for name in self.files:
            self._verify_file(checkpoint, name, check_content=name.startswith(small_folders))

    def _verify_file(self, checkpoint: CheckpointFiles, name: str, *, check_content: bool) -> None:
        path = checkpoint.path / name
        expected_size, expected_crc = self.files[name]
        with explaining_read_errors(path):
            size, crc = size_and_crc(checkpoint, name) if check_content else (checkpoint.size(name), expected_crc)
        if size != expected_size:
            raise CorruptCheckpoint(f"{path} has {size:,} bytes, not {expected_size:,}.")
        if crc != expected_crc:
            raise CorruptCheckpoint(f"{path} does not match its checksum.")


def _upgrade_format_1(run: RunIdentity) -> RunIdentity:
    """Format 1 has no history of the data mix: only one mix, and the latest batch size. It becomes a single phase.

    That is wrong for early steps if the batch size ever changed. Only the checkpoint's tensors reveal this, so
    `restore.read_data_position` makes the correction.
    """
    data = run.data
    stream_settings = {name: value for name, value in data.items() if name.startswith("training.stream_")}
    columns = zip(data["names"], data["content"], data["training.sources' shares"], strict=True)
    sources = [
        {
            "number": number,
            "name": name,
            "identity": identity,
            "key": f"{data['debug.seed']}/{number}",
            "settings": stream_settings,
            "weight": weight,
            "taken": 0,
        }
        for number, (name, identity, weight) in enumerate(columns)
    ]
    phase = {
        "first_step": 1,
        "first_row": 0,
        "pattern_row": 0,
        "global_batch_size": run.global_batch_size,
        "seq_len": data["training.seq_len"],
        "sources": sources,
    }
    return replace(run, data=data | {"history": [phase], "has_conversations": False})


def _upgrade_format_2(run: RunIdentity, training: dict[str, Any]) -> RunIdentity:
    """Format 2 leaves the path or the split out of some sources' names, so two sources could share a name."""
    full_names = {}
    for entry, keys in zip(run.history[-1]["sources"], training.get("sources") or [training], strict=False):
        name = DatasetConfig.model_construct(**keys).source_name
        if name.startswith(f"{entry['name']} "):
            full_names[entry["name"], entry["identity"]] = name

    def renamed(entry: dict[str, Any]) -> dict[str, Any]:
        return entry | {"name": full_names.get((entry["name"], entry["identity"]), entry["name"])}

    return run.with_history([phase | {"sources": list(map(renamed, phase["sources"]))} for phase in run.history])


@contextmanager
def explaining_read_errors(path: Location) -> Iterator[None]:
    """A missing file means that the checkpoint is corrupt. Any other error may be temporary, so it stops the job."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise CorruptCheckpoint(f"{path} is missing.") from None
    except OSError as error:
        raise JobError(
            f"Cannot read {path}: {error.strerror}. The checkpoint may be intact, so it is not skipped. Try again, "
            "or move its step folder away to resume from an earlier one."
        ) from None


def tensor_file_name(rank: int) -> str:
    """DCP's name for the file that holds the shards which this rank wrote."""
    return f"__{rank}_0.distcp"


def write_with_checksum(checkpoint: CheckpointFiles, name: str, blocks: Iterable[bytes | memoryview]) -> FileRecord:
    """Write a file, computing its checksum on the way so that it need not be read back."""
    size = crc = 0

    def counted_blocks() -> Iterator[bytes | memoryview]:
        nonlocal size, crc
        for block in blocks:
            size += len(block)
            crc = zlib.crc32(block, crc)
            yield block

    checkpoint.write(name, counted_blocks())
    return [size, crc]


def size_and_crc(checkpoint: CheckpointFiles, name: str) -> FileRecord:
    size = crc = 0
    for block in checkpoint.blocks(name):
        size += len(block)
        crc = zlib.crc32(block, crc)
    return [size, crc]


def _crc_of_json(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
