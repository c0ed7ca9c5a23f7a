"""Notes on whole episodes that were read as they stand, but may not be what the user wants."""

import json

from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.formats.columns import episode_names, id_text
from torchrl_actprm.data.formats.findings import Findings
from torchrl_actprm.data.formats.parts import PLACEHOLDER

_REMEMBERED = 1024
_NO_SCHEMAS = (
    "episodes have calls but no tool schemas, so the agent would be trained on a prompt that it "
    "never sees in service; pass --tools FILE"
)
_REPEATS = (
    "episodes begin with the whole of another one, whose actions are then trained twice; if each "
    "record is one request, pass --format requests"
)


class Audit:
    """Looks at the episodes of one pass, and remembers only the latest."""

    def __init__(self) -> None:
        self._recent: dict[int, None] = {}

    def _remember(self, key: int) -> None:
        self._recent[key] = None
        if len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]

    def check(self, episode: Episode, found: Findings) -> None:
        if not episode.tools and any(message.tool_calls for message in episode.messages):
            found.notes[_NO_SCHEMAS] += 1
        if episode.messages and not episode.action_indices:
            found.notes["episodes have no turn of the agent's; see --agents"] += 1
        if media := sum(len(PLACEHOLDER.findall(m.content or "")) for m in episode.messages):
            found.notes["images and other attachments were replaced by a placeholder"] += media
        if found.format == "canonical" or episode.task_id is not None:
            return
        hashes, so_far = [], 0
        for message in episode.messages:
            so_far = hash((so_far, message.content, message.tool_calls, message.trained))
            hashes += [so_far] if message.role == "assistant" and message.trained else []
        found.notes[_REPEATS] += any(each in self._recent for each in hashes[:-1])
        for whole in hashes[-1:]:
            self._remember(whole)
        fields = json.loads(episode.extra)
        for key in (key for key in episode_names(fields) if id_text(fields[key])):
            if (seen := hash((key, id_text(fields[key])))) in self._recent:
                found.notes[f"episodes have the {key!r} of an earlier one, and stay apart"] += 1
            self._remember(seen)
