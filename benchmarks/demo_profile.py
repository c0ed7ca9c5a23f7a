"""Run ``actprm demo babyai``, and say how much of all its time lies outside the model.

Inside are the transformer's passes, forward and backward, and turning logits into log-probs.
Further arguments go to the demo.
"""

import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

seconds: Counter[str] = Counter()
running: list[str] = []


def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        running.append(name)
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            running.pop()
            seconds[name] += 0 if running else time.perf_counter() - start

    return wrapper


def main() -> None:
    start = time.perf_counter()
    from torchrl_actprm import cli
    from torchrl_actprm.lm import model
    from torchrl_actprm.lm.engine import llama, projection, segments
    from torchrl_actprm.lm.sampling import local

    for name, owner, attribute in [
        ("training, forward", segments.Segment, "forward"),
        ("sampling and scoring", llama.LlamaDecoder, "__call__"),
        ("training, backward", segments.Segment, "backward"),
        ("logits", projection.Projection, "__call__"),
        ("logits", model, "score_spans"),
        ("logits", local, "log_distribution"),
    ]:
        setattr(owner, attribute, timed(name, getattr(owner, attribute)))
    try:
        cli.main(["demo", "babyai", *sys.argv[1:]])
    finally:
        total = time.perf_counter() - start
        for name, spent in [*seconds.items(), ("outside the model", total - seconds.total())]:
            print(f"{name:22}{spent:7.0f} s{spent / total:6.1%}")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(f"{'in all':22}{total:7.0f} s, and {peak:.1f} GB")


if __name__ == "__main__":
    main()
