"""The earlier rules for choosing forms, which models that were trained with them still need.

A model must be prompted as it was trained, so a saved model records the version of its rules, and
what a version finds must never change. Each version here differs from the next one.
"""

from torchrl_actprm.lm.chat.forms import CallForm, Probes, ThoughtForm


class _Version2(Probes):
    """Takes the template as it is, even if it loses a later system message or a backslash."""

    escapes_strings = False

    def has_later_system(self) -> bool:
        return True


class _Version1(_Version2):
    """Takes a template's own calls only if they are JSON, and knows fewer forms of thought."""

    sets_thinking = False
    thought_fields = ("reasoning_content",)

    def calls(self) -> CallForm:
        return self.json_calls() or CallForm()

    def unwritten_thoughts(self, calls: CallForm) -> ThoughtForm:
        return ThoughtForm()

    def marker(self, closing: str) -> str:
        return closing.strip()

    def end(self, written: str, following: str) -> str:
        return written


PROBES = {1: _Version1, 2: _Version2, 3: Probes}
FORMS_VERSION = max(PROBES)
