"""What the formats that have a step or a message a row share."""

from dataclasses import replace

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.formats.base import GroupedFormat
from torchrl_actprm.data.parsing.columns import COLUMNS, Columns, find, id_text, is_total
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.values import Ragged, Record

NAME_THE_EPISODES = "pass --episode-column with its name, or else --one-episode"


class RowFormat(GroupedFormat):
    lists_messages = False

    def with_named_fields(self, row: Record) -> Record:
        """The row with a column of its own for each nested field that the user named."""
        if not (named := self.file.options.named(row, *COLUMNS)):
            return row
        paths = {getattr(self.file.columns, role): value for role, value in named.items()}
        inner = {path: value for path, value in paths.items() if find(row, path, ()) is None}
        return row | inner if inner else row

    def is_total(self, row: Record, *texts: str | None) -> bool:
        self.note("rows of totals were left out", found := is_total(row, texts))
        return found

    def episode_of(self, row: Record, key: str | None) -> str:
        # Cells after a stray separator have moved, so only the first can say whose row it was.
        if isinstance(row, Ragged) and key != next(iter(row)):
            raise ActPRMError(row.cause)
        return "" if key is None else id_text(row[key])

    def forget_columns(self, found: Findings) -> None:
        """The named columns have been read, so they must not be looked for in the episode again."""
        columns = Columns(action_tag=self.file.columns.action_tag)
        found.options = replace(found.options, columns=columns)
