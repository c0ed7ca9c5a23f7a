"""tau2-bench as a world."""

from torchrl_actprm.worlds.tau2.world import Tau2World as Tau2World
