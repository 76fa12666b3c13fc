"""Tasks that serve one request."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


@asynccontextmanager
async def request_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Raises the first failure as it is. Inside an `ExceptionGroup`, any error would be taken for a bug."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
