"""What a source gives for one row of a batch. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Row(NamedTuple):
    """One sequence. The arrays are equally long: seq_len + 1, or shorter where the rest is padding."""

    tokens: np.ndarray
    documents: np.ndarray | None = None  # each token's document; None leaves that to BOS and EOS
    trained: np.ndarray | None = None  # whether each token counts as a label; None for all
    files: Sequence[Path] = ()  # the user's files that it came from, where the source has any
