"""Gives each gloo group its own store. Groups that share one read each other's rendezvous keys and hang."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from paddle.base import core

from ..runtime.patching import wrap

_RENDEZVOUS_SECONDS = 900
# Far above the ids that Paddle counts up for its own groups.
_FIRST_PAIR_ID = 1 << 24


def install() -> None:
    wrap(core.ProcessGroupGloo, "create", _create)
    core.ProcessGroupGloo.create = staticmethod(core.ProcessGroupGloo.create)
    wrap(core.ProcessGroupGloo, "barrier", _patient_barrier)


def pair_with(group: Any, peer: int) -> Any:
    """Return a group of this rank and `peer` alone. The first call waits for the peer to make it too."""
    state = _state[group]
    if peer not in state.pairs:
        low, high = sorted((group.rank(), peer))
        pair_id = _FIRST_PAIR_ID + (state.id * group.size() + low) * group.size() + high
        state.pairs[peer] = core.ProcessGroupGloo.create(state.store, int(low == peer), 2, pair_id)
    return state.pairs[peer]


@dataclass
class _State:
    store: Any
    id: int
    barriers: int = 0
    pairs: dict[int, Any] = field(default_factory=dict)


# Paddle's group objects take no attributes.
_state: dict[Any, _State] = {}


def _create(create: Callable[..., Any], store: Any, rank: int, size: int, group_id: int = 0) -> Any:
    own = _store_for(store, rank, group_id) if group_id else store
    group = create(own, rank, size, group_id)
    _state[group] = _State(own, group_id)
    return group


def _patient_barrier(barrier: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    """Wait in the store first. Gloo gives up after 30 seconds, while the first rank may be tokenizing."""
    if state := _state.get(group):
        state.barriers += 1
        key = f"barrier-{state.barriers}"
        if state.store.add(key, 1) == group.size():
            state.store.set(f"{key}-full", "1")
        state.store.wait(f"{key}-full")
    return barrier(group, *args, **kwargs)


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
