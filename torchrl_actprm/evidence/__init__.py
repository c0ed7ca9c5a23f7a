"""Thoughts that quote the evidence for an action, inferred without a language model."""

from torchrl_actprm.evidence.model import Chain, EvidenceModel, Gain
from torchrl_actprm.evidence.quotes import Quote, as_thought, quotes_in, units

__all__ = ["Chain", "EvidenceModel", "Gain", "Quote", "as_thought", "quotes_in", "units"]
