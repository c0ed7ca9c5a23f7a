"""Log formats. Each is rewritten as OpenAI-style messages, which one strict parser then reads.

A *format* says how records make episodes, and ``registry`` lists them. A *dialect* is one vendor's
way to write a message. Any format may hold any dialect. Three rules hold for them all:

1. A step is one whole reply that an agent really gave (``replies``, ``folding``).
2. An outcome is what the log says, or unknown (``outcomes``).
3. What the model saw is kept, or its loss is named in a note (``parts``, ``episodes``).
"""
