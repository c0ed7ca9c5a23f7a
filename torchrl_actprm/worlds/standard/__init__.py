"""Other libraries' envs by name: gymnasium, TextArena, Reasoning Gym and OpenEnv."""
