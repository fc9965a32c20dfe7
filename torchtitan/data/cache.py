"""The token cache: text is tokenized once, into files that are then memory-mapped.

An entry is KEY.tokens, the raw little-endian tokens, and KEY.tokens.json, which is written last and so marks
the entry as whole. KEY is a hash of the format's version, the tokenizer and the source.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from torchtitan.data.documents import Document, DocumentReader
from torchtitan.data.encoding import encode_documents, token_dtype
from torchtitan.data.segments import Segment
from torchtitan.data.tokenizers.base import Tokenizer
from torchtitan.errors import UserError
from torchtitan.files import flush_to_disk, user_path, write_atomically

FORMAT_VERSION = 1


def cache_folder(configured: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchtitan")
    return user_path(configured or default)


class CacheEntry:
    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        reader: DocumentReader,
        source: Any,
        read: Callable[[DocumentReader], Iterable[Document]],
        max_tokens: int | None = None,
    ) -> None:
        """`source` is JSON that changes whenever what `read` yields could."""
        self.tokenizer, self.reader, self.read, self.max_tokens = tokenizer, reader, read, max_tokens
        inputs = [FORMAT_VERSION, tokenizer.fingerprint, reader.text_field, reader.skip_bad, source, max_tokens]
        self.path = folder / f"{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]}.tokens"

    def find(self) -> Segment | None:
        try:
            record = json.loads(self.path.with_suffix(".tokens.json").read_bytes())
            segment = Segment(self.path, **record["segment"])
            return segment if self.path.stat().st_size == segment.size_in_bytes else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def build(self, *, wait: bool) -> Segment | None:
        """Only one process builds an entry. Others wait on its lock, which trips no collective's timeout."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), timeout=-1 if wait else 0):
                return self.find() or self._write()
        except Timeout:
            return None
        except OSError as error:
            raise UserError(
                f"Cannot write the token cache in {self.path.parent}: {error.strerror}. "
                "Choose another place with training.data_cache_path."
            ) from None

    def _write(self) -> Segment | None:
        draft, digest = self.path.with_suffix(".draft"), hashlib.sha256()
        length = documents = 0
        skipped_before = self.reader.skipped
        try:
            with draft.open("wb") as file:
                for tokens in encode_documents(self.read(self.reader), self.tokenizer):
                    file.write(tokens.data)
                    digest.update(tokens.data)
                    length += len(tokens)
                    documents += int((tokens == self.tokenizer.eos_id).sum())
                    if self.max_tokens is not None and length >= self.max_tokens:
                        break
            flush_to_disk(draft)
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        markers = documents * (1 if self.tokenizer.bos_id in (None, self.tokenizer.eos_id) else 2)
        segment = {
            "dtype": token_dtype(self.tokenizer).str,
            "length": length,
            "digest": digest.hexdigest()[:32],
            "has_text": length > markers,
            "skipped": self.reader.skipped - skipped_before,
        }
        record = {"format_version": FORMAT_VERSION, "segment": segment}
        write_atomically(self.path.with_suffix(".tokens.json"), json.dumps(record).encode())
        return self.find()
