"""Log formats. Each is rewritten as OpenAI-style messages, which one strict parser then reads."""
