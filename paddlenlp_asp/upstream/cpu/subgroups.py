"""Gloo groups that share a store read each other's rendezvous keys and hang, so each gets its own."""

import os
import socket
from collections.abc import Callable
from typing import Any

from paddle.base import core

from ..patching import wrap

_RENDEZVOUS_SECONDS = 900
# Far above the ids that Paddle counts up for its own groups.
_FIRST_PAIR_ID = 1 << 24


def install() -> None:
    wrap(core.ProcessGroupGloo, "create", _create)
    core.ProcessGroupGloo.create = staticmethod(core.ProcessGroupGloo.create)


def pair_with(group: Any, peer: int) -> Any:
    """A group of this rank and `peer` alone. The first call waits for the peer to make it too."""
    state = _state[group]
    if peer not in state.pairs:
        low, high = sorted((group.rank(), peer))
        pair_id = _FIRST_PAIR_ID + (state.id * group.size() + low) * group.size() + high
        state.pairs[peer] = core.ProcessGroupGloo.create(state.store, int(low == peer), 2, pair_id)
    return state.pairs[peer]


class _State:
    def __init__(self, store: Any, group_id: int) -> None:
        self.store = store
        self.id = group_id
        self.pairs: dict[int, Any] = {}


# Paddle's group objects take no attributes.
_state: dict[Any, _State] = {}


def _create(create: Callable[..., Any], store: Any, rank: int, size: int, group_id: int = 0) -> Any:
    own = _store_for(store, rank, group_id) if group_id else store
    group = create(own, rank, size, group_id)
    _state[group] = _State(own, group_id)
    return group


def _store_for(parent: Any, rank: int, group_id: int) -> Any:
    key = f"store-of-group-{group_id}"
    if rank:
        parent.wait(key)
        host, port = parent.get(key).decode().split(":")
        return core.TCPStore(host, int(port), False, 0, _RENDEZVOUS_SECONDS)
    host = os.environ["PADDLE_CURRENT_ENDPOINT"].split(":")[0]
    with socket.socket() as probe:
        probe.bind((host, 0))
        free = probe.getsockname()[1]
    store = core.TCPStore(host, free, True, 0, _RENDEZVOUS_SECONDS)
    parent.set(key, f"{host}:{free}")
    return store
