"""The version of the rules by which a source's files become tokens. Imports no torch.

A fix to a reader can change the tokens of a source, which would end every run that trains on it. So a run records the
version with which it first read each source, and keeps it at every resume. Each property below is one switch in the one
reader. To change what a source yields, raise `LATEST_RULES` and add a switch.
"""

from dataclasses import dataclass

from torchtitan.errors import UserError


@dataclass(frozen=True, order=True)
class ReadingRules:
    version: int

    @staticmethod
    def stored(version: int) -> "ReadingRules":
        """The rules that a checkpoint names."""
        if version > LATEST_RULES.version:
            raise UserError(
                f"The checkpoint's data was read with version {version} of the reading rules, and this release has "
                f"only versions up to {LATEST_RULES.version}. Use the release that wrote it, or a later one."
            )
        return ReadingRules(version)

    @property
    def recognizes_producers(self) -> bool:
        """Whether a folder that a tokenizing tool wrote yields only its training tokens, each once."""
        return self.version >= 2

    @property
    def normalizes_rows(self) -> bool:
        """Whether rows may have other tools' shapes and options, and mean the same in every file format."""
        return self.version >= 2

    @property
    def adapts_to_templates(self) -> bool:
        """Whether tool calls take the form that the chat template needs, and an answer follows a prompt of any form."""
        return self.version >= 2

    @property
    def checks_rendered_text(self) -> bool:
        """Whether what a chat template leaves out is counted, and a conversation that loses a tool call is refused."""
        return self.version >= 2


FIRST_RULES = ReadingRules(1)  # of a checkpoint that records no version
LATEST_RULES = ReadingRules(2)
