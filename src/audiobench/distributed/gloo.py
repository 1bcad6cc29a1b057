"""Connecting gloo, which on a cluster often picks a network interface that the other nodes cannot reach."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from socket import AF_INET, AF_INET6

import psutil

from audiobench.errors import InputError

GLOO_VARIABLE = "GLOO_SOCKET_IFNAME"
NCCL_VARIABLE = "NCCL_SOCKET_IFNAME"


@contextmanager
def connecting_gloo() -> Iterator[None]:
    """Start a gloo group inside it. Unless told otherwise, the group takes the interface that NCCL was told to."""
    own = os.environ.get(GLOO_VARIABLE)
    usable = _usable_interfaces()
    followed = None if own else nccl_interface(os.environ.get(NCCL_VARIABLE, ""), usable)
    if followed:
        os.environ[GLOO_VARIABLE] = followed
    try:
        yield
    except RuntimeError as error:
        tried = f"{followed}, as {NCCL_VARIABLE} has it" if followed else own or "the address of this host's name"
        raise InputError(
            f"The ranks cannot connect over gloo, which carries audiobench's own messages. It used {tried}.\n"
            f"Set {GLOO_VARIABLE} to an interface that reaches the other nodes. This host has: {', '.join(usable)}.\n"
            f"gloo said: {str(error).partition(chr(10))[0]}"
        ) from None
    finally:
        if followed:
            del os.environ[GLOO_VARIABLE]


def nccl_interface(pattern: str, interfaces: Sequence[str]) -> str | None:
    """Find the first that NCCL's `pattern` admits. It lists prefixes; after `=`, whole names; after `^`, exclusions."""
    names = [name for name in pattern.lstrip("^=").split(",") if name]
    matches = str.__eq__ if "=" in pattern[:2] else str.startswith
    listed = [interface for name in names for interface in interfaces if matches(interface, name)]
    admitted = [interface for interface in interfaces if interface not in listed] if pattern.startswith("^") else listed
    return next(iter(admitted), None)


def _usable_interfaces() -> list[str]:
    """List those that are up and have an address, with the ones that lead to no other host last."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    families = {AF_INET, AF_INET6}
    addresses = {name: own for name, own in psutil.net_if_addrs().items() if name in up}
    names = [name for name, own in addresses.items() if any(address.family in families for address in own)]
    return sorted(names, key=lambda name: name.startswith(("lo", "docker", "virbr", "veth")))
