"""What all log formats share: rewriting what was logged as OpenAI-style messages.

A *dialect* is one vendor's way to write a message, and any format may hold any dialect. Three rules
hold for them all:

1. A step is one whole reply that an agent really gave (``replies``, ``folding``).
2. An outcome is what the log says, or unknown (``outcomes``).
3. What the model saw is kept, or its loss is named in a note (``parts``, ``layouts``).
"""
