"""A user's own agent program as a world, behind an OpenAI-compatible endpoint."""
