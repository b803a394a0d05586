"""Makes gloo as late as a GPU stream may be: asynchronous weights land only when someone waits for them."""

from collections import deque
from contextlib import ExitStack, contextmanager

import paddle
from paddle.base.core import ProcessGroupGloo

from paddlenlp_asp.runtime.patching import replaced
from paddlenlp_asp.runtime.tensors import overwrite

in_flight = deque()


class Late:
    def __init__(self, target, arrived):
        self.target, self.arrived = target, arrived
        in_flight.append(self)

    def wait(self):
        # A stream keeps its order.
        while self in in_flight:
            first = in_flight.popleft()
            overwrite(first.target, first.arrived)


@contextmanager
def late_gathers():
    real_gather, real_broadcast = ProcessGroupGloo.all_gather, ProcessGroupGloo.broadcast

    def all_gather(group, *args):
        if len(args) != 2:
            return real_gather(group, *args)
        arrived = paddle.empty(args[1].shape, args[1].dtype)
        real_gather(group, args[0], arrived)
        return Late(args[1], arrived)

    def broadcast(group, tensor, source, sync_op=True):
        if sync_op:
            return real_broadcast(group, tensor, source, True)
        arrived = tensor.detach().clone()
        real_broadcast(group, arrived, source, True)
        return Late(tensor, arrived)

    in_flight.clear()
    with ExitStack() as stack:
        stack.enter_context(replaced(ProcessGroupGloo, "all_gather", all_gather))
        stack.enter_context(replaced(ProcessGroupGloo, "broadcast", broadcast))
        yield
