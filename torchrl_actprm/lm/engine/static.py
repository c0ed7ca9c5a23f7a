"""Decoding steps whose shapes and addresses do not change, so that a CUDA graph can replay them.

Every lane has the same number of rows in every step. A row that has no token computes a dummy, and
writes it to a slot that nothing reads.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from torchrl_actprm.lm.engine.attention import Recurrence
from torchrl_actprm.lm.engine.decoder import Decoder
from torchrl_actprm.lm.engine.kernel import Kernel, Mask
from torchrl_actprm.lm.engine.kv_buffers import KVBuffers, TokenRequest, attend_by_lane, lined_up

Step = Callable[[], object]


def capture(step: Step, device: torch.device) -> Step:
    """A CUDA graph of a step that has run once already, and that may safely run again."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):  # Libraries set up their workspace for each stream.
        step()
    torch.cuda.current_stream(device).wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    return graph.replay


class StaticDecode:
    """The steps of ``lanes`` times ``width`` rows that see the first ``reach`` slots of a lane.

    The last of those slots must be unused. The buffers must not grow while this is in use.
    """

    def __init__(
        self, decoder: Decoder, store: KVBuffers, shape: tuple[int, int, int], *, graph: bool
    ) -> None:
        self._decoder, self._store, self._graph = decoder, store, graph
        self._lanes, self._width, self.reach = shape
        rows = self._lanes * self._width
        self._inputs = torch.zeros(3, rows, dtype=torch.int64, device=store.device)
        lanes = torch.arange(rows, device=store.device) // self._width
        self._targets = lanes, slice(None), self._inputs[2]
        self._visible: dict[int, Tensor] = {}
        self._replay: Step | None = None

    def _visible_in(self, window: int) -> Tensor:
        visible = np.zeros((self._lanes * self._width, self.reach), dtype=bool)
        visible[:, 0] = True  # A dummy must see something, or its softmax is NaN.
        for row, request in self._rows.items():
            request.mark_visible(visible[row], window)
        return torch.from_numpy(visible).view(self._lanes, self._width, self.reach)

    def run(self, requests: Sequence[TokenRequest]) -> None:
        """Compute one token for each request, and store its states."""
        inputs = np.zeros(self._inputs.shape, dtype=np.int64)
        inputs[2], used = self.reach - 1, [0] * self._lanes
        self._rows: dict[int, TokenRequest] = {}
        for request in requests:
            self._rows[row := request.lane * self._width + used[request.lane]] = request
            used[request.lane] += 1
            inputs[:, row] = request.token, request.position, request.places[0][1]
        self._inputs.copy_(torch.from_numpy(inputs))
        for window, visible in self._visible.items():
            visible.copy_(self._visible_in(window))
        if self._replay is not None:
            self._replay()
            return
        self._step()
        if self._graph:
            self._replay = capture(self._step, self._store.device)

    def _step(self) -> None:
        self._masks: dict[tuple[int, int], Mask] = {}
        hidden = self._decoder(self, self._inputs[0], self._inputs[1])
        self._store.write("hidden", self._targets, hidden[:, None])

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
        store = partial(self._store.write, index=self._targets)
        keys = store((layer, "keys"), values=k)[: self._lanes, :, : self.reach]
        values = store((layer, "values"), values=v)[: self._lanes, :, : self.reach]
        window, groups = kernel.window, q.shape[1] // k.shape[1]
        if window not in self._visible:
            self._visible[window] = self._visible_in(window).to(q.device)
        if (window, groups) not in self._masks:
            self._masks[window, groups] = lined_up(Mask.of(self._visible[window], q), groups)
        return attend_by_lane(q, keys, values, self._masks[window, groups], kernel)

    def scan(
        self, name: Hashable, step: Recurrence, inputs: Sequence[Tensor], first: Tensor
    ) -> Tensor:
        raise TypeError("recurrent states move between rows, so their steps are not static")
