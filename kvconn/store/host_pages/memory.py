"""A page as it lies in an engine's host memory, and copies to and from it.

A page need not be contiguous. In a pool that is laid out by layer, it has a run of bytes in each.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from kvconn.copy.host import array_at

# A page's bytes in order, as arrays [run, byte] that are views of the engine's memory.
Page = Sequence[np.ndarray]


def page_at(addresses: Sequence[int], sizes: Sequence[int]) -> Page:
    """Describe the page that consists of the runs of bytes at these addresses.

    Equal and evenly spaced runs, such as one for each layer, become one array and so one copy.
    """
    if len(addresses) > 2 and len(set(sizes)) == 1:
        first = addresses[0]
        step = addresses[1] - first
        if step > 0 and list(addresses) == list(range(first, first + step * len(sizes), step)):
            return [array_at(first, (len(sizes), sizes[0]), (step, 1))]
    runs = zip(addresses, sizes, strict=True)
    return [array_at(address, (1, size), (size, 1)) for address, size in runs if size]


def gather(page: Page, start: int, out: np.ndarray) -> None:
    """Fill `out` with the page's bytes from `start` on."""
    for in_page, in_flat in _matching_views(page, start, out):
        in_flat[:] = in_page


def scatter(page: Page, start: int, data: np.ndarray) -> None:
    """Write `data` over the page's bytes from `start` on."""
    for in_page, in_flat in _matching_views(page, start, data):
        in_page[:] = in_flat


def contiguous_view(page: Page, start: int, size: int) -> np.ndarray | None:
    """Return `size` bytes of the page from `start` on, or None if they are not all in one run."""
    for runs in page:
        if start < runs.size:
            run, offset = divmod(start, runs.shape[1])
            view = runs[run, offset : offset + size]
            return view if len(view) == size else None
        start -= runs.size
    return None


def _matching_views(
    page: Page, start: int, flat: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield views of the page from byte `start` on, each with its part of `flat`."""
    for runs in page:
        run_bytes = runs.shape[1]
        while len(flat) and start < runs.size:
            run, offset = divmod(start, run_bytes)
            if offset or len(flat) < run_bytes:
                in_page = runs[run : run + 1, offset : offset + len(flat)]  # Part of one run.
            else:
                in_page = runs[run : run + len(flat) // run_bytes]  # As many whole runs as fit.
            yield in_page, flat[: in_page.size].reshape(in_page.shape)
            flat = flat[in_page.size :]
            start += in_page.size
        start -= runs.size
