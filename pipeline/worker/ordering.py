"""Puts rows that share a prefix side by side."""

from engine import Request

STRIDE = 16  # tokens; sharing less than this is not worth leaving the input's order


def by_prefix(requests: list[Request]) -> list[Request]:
    """Walks the tree of prefixes, oldest branch first.

    Sorting by tokens would share as much, but would keep every unit open until the very end.
    """
    nodes: dict[tuple[object, ...], int] = {}  # numbered as they are first met

    def path(request: Request) -> list[int]:
        images = tuple(image.digest for _, image in request.images)
        prompt, numbers = request.prompt, [nodes.setdefault(images, len(nodes))]
        for start in range(0, len(prompt), STRIDE):
            branch = (numbers[-1], *prompt[start : start + STRIDE])
            numbers.append(nodes.setdefault(branch, len(nodes)))
        return numbers

    return sorted(requests, key=path)
