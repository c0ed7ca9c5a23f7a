"""Log formats, a module each. A format says how records make episodes; see ``registry``."""
