"""How the pages read the store."""

import asyncio
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from tunefarm_tracker.store.database import Database

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class PageReader:
    """All pages together hold one of the store's readers at most, so that no query waits behind a crowd of them."""

    def __init__(self, database: Database) -> None:
        self._database, self._turn = database, asyncio.Lock()

    async def __call__(
        self,
        function: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        async with self._turn:
            return await self._database.read(function, *args, **kwargs)
