"""Makes all ranks fail together, with the reason, where one would fail alone and leave the others waiting."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn.functional import pad

from attn.distributed._link import Link

_Result = TypeVar("_Result")
_ERROR = "error"
_LONGEST_VALUE = 200  # characters in a message


class Claims(NamedTuple):
    same: dict[str, Any]  # by name, what must print alike on every rank
    own: tuple[int, int] = (0, 0)  # numbers to tell the other ranks
    complaint: str | None = None  # every rank raises it, unless there is a plainer fault


def agree(
    link: Link, device: torch.device, prepare: Callable[[], tuple[_Result, Claims]]
) -> tuple[_Result, list[list[int]]]:
    """Runs `prepare` on every rank. Returns its result, and each of the `own` numbers as a list over the ranks."""
    failure = None
    try:
        result, claims = prepare()
    except (ValueError, TypeError, NotImplementedError) as error:
        failure, claims = error, Claims({_ERROR: error})

    text = json.dumps({name: str(value) for name, value in claims.same.items()}).encode()
    complaint = (claims.complaint or "").encode()
    digest = int.from_bytes(hashlib.sha256(text).digest()[:7], "little")
    digests, sizes, complaints, *own = gather_numbers(link, device, [digest, len(text), len(complaint), *claims.own])
    descriptions = _gather_texts(link, device, text, sizes) if len(set(digests)) > 1 else None
    if failure is not None:
        raise failure
    if descriptions is not None:
        raise ValueError(_differences([json.loads(description) for description in descriptions]))
    if any(complaints):
        rank, said = next(each for each in enumerate(_gather_texts(link, device, complaint, complaints)) if each[1])
        raise ValueError(f"on rank {rank}, {said.decode()}")
    return result, own


def gather_numbers(link: Link, device: torch.device, numbers: Sequence[int]) -> list[list[int]]:
    return torch.stack(link.all_gather(torch.tensor(numbers, device=device)), 1).tolist()


def _gather_texts(link: Link, device: torch.device, text: bytes, sizes: list[int]) -> list[bytes]:
    padded = pad(torch.tensor(list(text), dtype=torch.uint8, device=device), (0, max(sizes) - len(text)))
    return [bytes(codes[:size].tolist()) for codes, size in zip(link.all_gather(padded), sizes, strict=True)]


def _differences(descriptions: list[dict[str, str]]) -> str:
    for rank, description in enumerate(descriptions):
        if _ERROR in description:
            return f"rank {rank} refused its arguments: {description[_ERROR]}"
    found = []
    for name in dict.fromkeys(name for description in descriptions for name in description):
        holders = defaultdict(list)
        for rank, description in enumerate(descriptions):
            holders[description.get(name, "absent")].append(rank)
        if len(holders) > 1:
            first = _first_difference(list(holders))
            values = (f"{_excerpt(value, first)} on {_named(ranks)}" for value, ranks in holders.items())
            found.append(f"{name} is {' but '.join(values)}")
    return f"the ranks disagree: {'; '.join(found)}"


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _first_difference(values: list[str]) -> int:
    columns = enumerate(zip(*values, strict=False))
    return next((index for index, letters in columns if len(set(letters)) > 1), min(map(len, values)))


def _excerpt(value: str, around: int) -> str:
    start = max(0, around - _LONGEST_VALUE // 2)
    end = start + _LONGEST_VALUE
    return f"{'...' * (start > 0)}{value[start:end]}{'...' * (end < len(value))}"
