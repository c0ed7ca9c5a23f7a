"""Drawing tokens: from the model in this process, or from a sampler of its own."""
