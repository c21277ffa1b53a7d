"""One page of a list."""

from collections.abc import Mapping
from typing import Generic, Literal, TypeVar

from typing_extensions import TypedDict

Item = TypeVar("Item", bound=Mapping[str, object])


class Listing(TypedDict, Generic[Item]):
    object: Literal["list"]
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool


def listing_of(items: list[Item], limit: int) -> Listing[Item]:
    """Give one item beyond the limit, if there is one."""
    page = items[:limit]
    first, last = (str(page[index]["id"]) if page else None for index in (0, -1))
    return {
        "object": "list",
        "data": page,
        "first_id": first,
        "last_id": last,
        "has_more": len(items) > limit,
    }
