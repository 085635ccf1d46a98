"""`memfit.install`: memfit's pool as PyTorch's CPU allocator."""

from __future__ import annotations

import operator

from ._probe import pool

# The pool takes memory a page of this size at a time.
_SMALLEST_LIMIT = 2 << 20


def install(host_limit: int | str | None = None) -> None:
    """Makes memfit's pool the allocator of this process's CPU tensors, from now on.

    `host_limit` is in bytes, or a size such as "4GiB". An allocation that would take the pool past
    it raises `torch.OutOfMemoryError`, or in older releases of PyTorch its base, `RuntimeError`.
    Tensors made earlier keep working, and are not counted.
    Call it again to change the limit, or with `None` to lift it.

    Raises `ValueError` if the pool's tensors already need more, and `RuntimeError` if this
    build of PyTorch cannot be attached to.
    """
    limit_bytes = _to_bytes(host_limit)
    pool.install()
    pool.set_limit(limit_bytes)


def _to_bytes(host_limit: int | str | None) -> int | None:
    if host_limit is None:
        return None
    if isinstance(host_limit, str):
        from ._core import parse_size

        limit_bytes = parse_size(host_limit)
    elif isinstance(host_limit, bool) or not hasattr(host_limit, "__index__"):
        raise TypeError(f'host_limit is a whole number of bytes or a size such as "4GiB", not {host_limit!r}')
    else:
        limit_bytes = operator.index(host_limit)
    if limit_bytes < _SMALLEST_LIMIT:
        raise ValueError(f"host_limit must be at least 2 MiB, and {host_limit!r} is {limit_bytes} bytes")
    return limit_bytes
