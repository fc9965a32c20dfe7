"""The record of an automatic rollback, which branch records and manifests store as JSON. Imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rollback:
    cause: str  # what was detected, as a clause for the log
    onset: int  # the first step that showed it
    first_skipped: int
    last_skipped: int  # the step at which it was detected
    loaded_step: int | None = None  # None until the checkpoint is chosen

    @property
    def skipped(self) -> range:
        return range(self.first_skipped, self.last_skipped + 1)

    def __str__(self) -> str:
        return (
            f"{self.cause}, so the run rolled back to step {self.loaded_step} and skips steps "
            f"{self.first_skipped}-{self.last_skipped}"
        )
