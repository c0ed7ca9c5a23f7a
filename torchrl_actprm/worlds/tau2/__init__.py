from torchrl_actprm.worlds.tau2.world import Tau2World

__all__ = ["Tau2World"]
