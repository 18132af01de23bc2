"""A page as it lies in an engine's host memory."""

from collections.abc import Iterator, Sequence

import numpy as np

from kvconn.copy.host import array_at

Page = Sequence[np.ndarray]  # its bytes in order, as arrays [row, byte]


def page_at(addresses: Sequence[int], sizes: Sequence[int]) -> Page:
    """Evenly spaced runs, such as one for each layer, become one array and so one copy."""
    if len(addresses) > 2 and len(set(sizes)) == 1:
        first, step = addresses[0], addresses[1] - addresses[0]
        if step > 0 and list(addresses) == list(range(first, first + step * len(sizes), step)):
            return [array_at(first, (len(sizes), sizes[0]), (step, 1))]
    runs = zip(addresses, sizes, strict=True)
    return [array_at(at, (1, size), (size, 1)) for at, size in runs if size]


def gather(page: Page, start: int, out: np.ndarray) -> None:
    for inside, outside in _pairs(page, start, out):
        outside[:] = inside


def scatter(page: Page, start: int, data: np.ndarray) -> None:
    for inside, outside in _pairs(page, start, data):
        inside[:] = outside


def in_one_run(page: Page, start: int, size: int) -> np.ndarray | None:
    """These bytes of the page, if they lie together."""
    for rows in page:
        if start < rows.size:
            row, column = divmod(start, rows.shape[1])
            run = rows[row, column : column + size]
            return run if len(run) == size else None
        start -= rows.size
    return None


def _pairs(page: Page, start: int, flat: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Views of the page from byte `start` on, each with its share of `flat`."""
    for rows in page:
        width = rows.shape[1]
        while len(flat) and start < rows.size:
            row, column = divmod(start, width)
            if column or len(flat) < width:
                inside = rows[row : row + 1, column : column + len(flat)]
            else:
                inside = rows[row : row + len(flat) // width]
            yield inside, flat[: inside.size].reshape(inside.shape)
            flat, start = flat[inside.size :], start + inside.size
        start -= rows.size
