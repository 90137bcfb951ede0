"""A client's calls to a tracker, whether it is named or embedded."""

import os
from collections.abc import Callable, Iterator
from typing import Any, Self

from google.protobuf.message import Message

from tunefarm.client.embedded import Attachment
from tunefarm.core.errors import TunefarmError, UnreachableError
from tunefarm.wire.channel import CALL_TIMEOUT_S, FAILOVER_S, Channel
from tunefarm.wire.tokens import checked_token, given_token, stored_token


class Session:
    def __init__(self, address: str | None, token: str | None) -> None:
        address = address or os.environ.get("TUNEFARM_TRACKER")
        token = given_token() if token is None else checked_token(token, "the token argument")
        self._attachment = None if address else Attachment()
        self._closed = False
        if self._attachment:
            try:
                found = self._attachment.address()
                self._channel = Channel(
                    found, token if token and self._attachment.standalone else self._attachment.token
                )
            except BaseException:
                self._attachment.close()
                raise
        else:
            self._channel = Channel(address or "", token or stored_token())

    def call(
        self,
        service: Callable[[Any], object],
        method: str,
        request: Message,
        wait_s: float = 0,
        failover_s: float = FAILOVER_S,
    ) -> Any:
        """`wait_s` is how long the tracker may rightly take, and `failover_s` how long a standby is waited for."""
        if self._closed:
            raise TunefarmError("this connection is closed; call tunefarm.connect() again")
        timeout_s = CALL_TIMEOUT_S + wait_s
        if self._attachment is None:
            patience_s = failover_s if self._channel.has_standby else 0
            return self._channel.call(service, method, request, timeout_s=timeout_s, patience_s=patience_s)
        for _ in range(2):
            try:
                return self._channel.call(service, method, request, timeout_s=timeout_s, patience_s=0.2)
            except UnreachableError:
                old, self._channel = self._channel, Channel(self._attachment.address(), self._channel.token)
                old.close()
        return self._channel.call(service, method, request, timeout_s=timeout_s)

    def pages(self, service: Callable[[Any], object], method: str, request: Any) -> Iterator[Any]:
        while True:
            response = self.call(service, method, request)
            yield from response.items
            if not response.next_page_token:
                return
            request.page.token = response.next_page_token

    def close(self) -> None:
        self._closed = True
        self._channel.close()
        if self._attachment:
            self._attachment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
