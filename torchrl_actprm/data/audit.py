"""Notes on whole episodes that were read as they stand, but may not be what the user wants."""

import json
from collections import deque

from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.parsing.columns import episode_names, id_text
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.parts import PLACEHOLDER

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
        self._recent = deque[int](maxlen=_REMEMBERED)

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
            if message.role == "assistant" and message.trained:
                hashes.append(so_far)
        found.notes[_REPEATS] += not set(hashes[:-1]).isdisjoint(self._recent)
        self._recent += hashes[-1:]
        fields = json.loads(episode.extra)
        for key in (key for key in episode_names(fields) if id_text(fields[key])):
            if (seen := hash((key, id_text(fields[key])))) in self._recent:
                found.notes[f"episodes have the {key!r} of an earlier one, and stay apart"] += 1
            self._recent.append(seen)
