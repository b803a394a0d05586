"""Gives each gloo group its own store. Groups that share one read each other's rendezvous keys and hang."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

from paddle.base.core import ProcessGroupGloo as Gloo
from paddle.base.core import TCPStore

from ..runtime.patching import run_before, wrap

_RENDEZVOUS_SECONDS = 900
# Far above the ids that Paddle counts up for its own groups.
_FIRST_PAIR_ID = 1 << 24


@dataclass
class _GroupState:
    store: TCPStore
    id: int
    barriers: int = 0
    pairs: dict[int, Gloo] = field(default_factory=dict)


# Paddle's group objects take no attributes.
_states: dict[Gloo, _GroupState] = {}


def install() -> None:
    """Give each group that is created from now on a store, and a barrier that waits long enough."""
    wrap(Gloo, "create", _create)
    run_before(Gloo, "barrier", _wait_in_store)


def pair_with(group: Gloo, peer: int) -> Gloo:
    """Return a group of this rank and `peer` alone. The first call waits for the peer to make it too."""
    state = _states[group]
    if peer not in state.pairs:
        low, high = sorted((group.rank(), peer))
        pair_id = _FIRST_PAIR_ID + (state.id * group.size() + low) * group.size() + high
        state.pairs[peer] = Gloo.create(state.store, int(low == peer), 2, pair_id)
    return state.pairs[peer]


def _create(create: Callable[..., Gloo], store: TCPStore, rank: int, size: int, group_id: int = 0) -> Gloo:
    if group_id:
        store = _store_for(store, rank, group_id)
    group = create(store, rank, size, group_id)
    _states[group] = _GroupState(store, group_id)
    return group


def _wait_in_store(group: Gloo, *_: object, **__: object) -> None:
    """Wait for all ranks. Gloo's barrier gives up after 30 seconds, while rank 0 may still be tokenizing."""
    state = _states.get(group)
    if state:
        state.barriers += 1
        key = f"barrier-{state.barriers}"
        if state.store.add(key, 1) == group.size():
            state.store.set(f"{key}-full", "1")
        state.store.wait(f"{key}-full")


def _store_for(parent: TCPStore, rank: int, group_id: int) -> TCPStore:
    """Return a new store. The group's first rank serves it, and tells the others where through `parent`."""
    key = f"store-of-group-{group_id}"
    if rank:
        parent.wait(key)
        host, port = parent.get(key).decode().split(":")
        return TCPStore(host, int(port), False, 0, _RENDEZVOUS_SECONDS)
    host = os.environ["PADDLE_CURRENT_ENDPOINT"].split(":")[0]
    with socket.socket() as probe:
        probe.bind((host, 0))
        port = probe.getsockname()[1]
    store = TCPStore(host, port, True, 0, _RENDEZVOUS_SECONDS)
    parent.set(key, f"{host}:{port}")
    return store
