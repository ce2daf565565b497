"""Writes the classic BPF program that chooses a socket for each new connection, by its source."""

import ipaddress
import struct
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

# The operations and the special offsets of <linux/filter.h>.
_LOAD_WORD, _LOAD_BYTE, _LOAD_SCRATCH, _STORE_SCRATCH = 0x20, 0x30, 0x60, 0x02
_AND, _SHIFT_RIGHT, _JUMP, _JUMP_IF_EQUAL, _RETURN = 0x54, 0x74, 0x05, 0x15, 0x06
_IP_HEADER, _INTERFACE_INDEX = 2**32 - 0x100000, 2**32 - 0x1000 + 8

_LOOPBACK_INDEX = 1  # in every network namespace
_SOURCE_WORDS = {4: [12], 6: [8, 12, 16, 20]}  # where each version's header has the source address
_ALL_BITS = 2**32 - 1
_LONGEST_RUN = 240  # of comparisons, because a conditional jump skips at most 255 instructions


class Instruction(NamedTuple):
    operation: int
    operand: int
    skip_if_true: int = 0
    skip_if_false: int = 0

    def pack(self) -> bytes:
        return struct.pack(
            "HBBI", self.operation, self.skip_if_true, self.skip_if_false, self.operand
        )


def always(result: int) -> list[Instruction]:
    """Returns a program that gives `result` for every packet."""
    return [Instruction(_RETURN, result)]


def by_source(networks: Collection[Network], admitted: int, refused: int) -> list[Instruction]:
    """Returns a program that gives `admitted` for packets from this host or `networks`, else `refused`.

    What a host sends to any of its own addresses arrives by the loopback interface.
    """
    program = [
        Instruction(_LOAD_WORD, _INTERFACE_INDEX),
        Instruction(_JUMP_IF_EQUAL, _LOOPBACK_INDEX, skip_if_false=1),
        *always(admitted),
    ]
    for version, offsets in _SOURCE_WORDS.items():
        tests = []
        for word, offset in enumerate(offsets):
            tests += [
                Instruction(_LOAD_WORD, _IP_HEADER + offset),
                Instruction(_STORE_SCRATCH, word),
            ]
        tests += _comparisons([net for net in networks if net.version == version], admitted)
        program += [
            Instruction(_LOAD_BYTE, _IP_HEADER),
            Instruction(_SHIFT_RIGHT, 4),
            Instruction(_JUMP_IF_EQUAL, version, skip_if_true=1),
            Instruction(_JUMP, len(tests)),
            *tests,
        ]
    return [*program, *always(refused)]


def _comparisons(networks: list[Network], admitted: int) -> list[Instruction]:
    """Returns instructions that give `admitted` if the address in scratch memory is in `networks`.

    Otherwise the program goes on after them. The kernel limits a program's length, so networks that
    differ only in their last word share the other instructions, and take one comparison each.
    """
    alike: dict[tuple[tuple[int, ...], int], set[int]] = defaultdict(set)
    for network in networks:
        count = max(1, -(-network.prefixlen // 32))
        *leading, last = struct.unpack_from(f"!{count}I", network.network_address.packed)
        mask = _ALL_BITS << (32 * count - network.prefixlen) & _ALL_BITS
        alike[tuple(leading), mask].add(last)
    program = []
    for (first_words, mask), last_words in alike.items():
        ordered = sorted(last_words)
        for start in range(0, len(ordered), _LONGEST_RUN):
            program += _compare_run(
                first_words, mask, ordered[start : start + _LONGEST_RUN], admitted
            )
    return program


def _compare_run(
    first_words: tuple[int, ...], mask: int, last_words: list[int], admitted: int
) -> list[Instruction]:
    """Returns the instructions for networks that share `first_words` and the `mask` of their last word."""
    run = [Instruction(_LOAD_SCRATCH, len(first_words)), Instruction(_AND, mask)]
    for place, word in enumerate(last_words):
        run.append(Instruction(_JUMP_IF_EQUAL, word, skip_if_true=len(last_words) - place))
    run += [Instruction(_JUMP, 1), *always(admitted)]
    for place, word in enumerate(first_words):
        run = [
            Instruction(_LOAD_SCRATCH, place),
            Instruction(_JUMP_IF_EQUAL, word, skip_if_false=len(run)),
            *run,
        ]
    return run
