"""Who a token is, and what each role may do."""

import contextlib
import logging
import re
import time
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from tunefarm.core.errors import AccessDeniedError, InputError
from tunefarm.core.keys import digest_bytes
from tunefarm.core.reports import TokenInfo
from tunefarm.core.workload import Workload
from tunefarm.wire.channel import UnknownTokenError
from tunefarm.wire.tokens import new_token, read_token, write_private
from tunefarm_tracker.store.database import Database
from tunefarm_tracker.store.tables import tokens

log = logging.getLogger(__name__)

ROLES = ("reader", "submitter", "kernel-author", "agent", "admin")
OWNER = TokenInfo(id="owner", name="owner", role="admin", created_unix_s=0, revoked_unix_s=None)
"""The owner holds the state folder's token, and any that the tracker was started with."""

PAGES = "the web pages"
_SOURCE = "a user's own source"
_READERS, _SUBMITTERS = ("reader", "submitter", "kernel-author", "admin"), ("submitter", "kernel-author", "admin")
_ALLOWED = {
    "GetStatus": ROLES,
    **dict.fromkeys(
        ("GetJob", "ListJobs", "ListTrials", "Query", "Explain", "ListEntries", "ListRelatives", "ListDevices"),
        _READERS,
    ),
    **dict.fromkeys(
        ("ListModels", "ExportModel", "ExportSchedules", "ServerReflectionInfo", "OpenDashboard", "/metrics", PAGES),
        _READERS,
    ),
    **dict.fromkeys(("SubmitJob", "SubmitJobs", "CancelJob", "CancelJobs"), _SUBMITTERS),
    **dict.fromkeys(("PutChunk", _SOURCE), ("kernel-author", "admin")),
    **dict.fromkeys(("GetSelfTest", "Register", "Sync", "Heartbeat", "GetChunk"), ("agent", "admin")),
}
"""A call that is not listed here is for admins alone."""

caller: ContextVar[TokenInfo] = ContextVar("caller")


def require_author(workload: Workload) -> None:
    """Checks the caller's role. Call it before anything is compiled from a caller's source."""
    if workload.custom:
        _require(caller.get(), _SOURCE)


def may_author(workload: Workload) -> bool:
    return not workload.custom or caller.get().role in _ALLOWED[_SOURCE]


def _require(token: TokenInfo, call: str) -> None:
    if token.role not in (roles := _ALLOWED.get(call, ("admin",))):
        what = call if call in (PAGES, _SOURCE) else "that"
        raise AccessDeniedError(
            f"this token has the role {token.role}, and {what} needs {' or '.join(roles)}; "
            f"an admin makes one with `tunefarm token create --role {roles[0]}`"
        )


class Access:
    def __init__(self, database: Database, stored: dict[str, TokenInfo], own: Collection[str]) -> None:
        self._database, self._stored, self._own = database, stored, {digest_bytes(token.encode()) for token in own}

    def admit(self, authorization: str, call: str) -> TokenInfo:
        """Authenticates and authorises a call. Tokens are random and looked up by digest, so timing leaks nothing."""
        scheme, _, secret = authorization.partition(" ")
        digest = digest_bytes(secret.strip().encode(errors="replace")) if scheme.lower() == "bearer" else ""
        token = OWNER if digest in self._own else self._stored.get(digest)
        if token is None or token.revoked_unix_s:
            raise UnknownTokenError("the token is missing, wrong or revoked")
        _require(token, call)
        return token

    def may_take(self, other: str) -> bool:
        """Says whether the caller may take over a device from the token with that id."""
        return caller.get().role == "admin" or other in self.revoked()

    def revoked(self) -> set[str]:
        return {token.id for token in self._stored.values() if token.revoked_unix_s}

    def all(self) -> list[TokenInfo]:
        return sorted(self._stored.values(), key=lambda token: token.id)

    async def create(self, sha256: str, role: str, name: str) -> TokenInfo:
        if (role := role.lower().replace("_", "-")) not in ROLES:
            raise InputError(f"unknown role {role[:40]!r}; use {', '.join(ROLES[:-1])} or {ROLES[-1]}")
        if not (name.isprintable() and len(name) <= 100) or name == OWNER.name:
            raise InputError(f"a token's name is plain text of at most 100 characters, other than {OWNER.name}")
        if not re.fullmatch("[0-9a-f]{64}", sha256) or sha256 == digest_bytes(b""):
            raise InputError("a token needs the SHA-256 of its secret, in lower-case hexadecimal")
        if sha256 not in self._stored:
            number = digest_bytes(sha256.encode())[:12]
            token = TokenInfo(
                id=number, name=name or f"{role}-{number}", role=role, created_unix_s=time.time(), revoked_unix_s=None
            )
            await self._database.write(tokens.add, sha256, token)
            self._stored.setdefault(sha256, token)
            log.info("token %s made for %r, as %s", token.id, token.name, role)
        return self._stored[sha256]

    async def revoke(self, name: str) -> TokenInfo:
        """Revokes a token. It stops working at once, even if the store then fails and the call must be repeated."""
        found = [digest for digest, one in self._stored.items() if name == one.id]
        named = [digest for digest, one in self._stored.items() if name == one.name]
        found = found or [digest for digest in named if not self._stored[digest].revoked_unix_s] or named[-1:]
        if len(found) != 1:
            cause = f"{len(found)} tokens are named" if found else "there is no token"
            raise InputError(f"{cause} {name[:100]!r}; give an id from `tunefarm token list`")
        token = self._stored[found[0]] = replace(self._stored[found[0]], revoked_unix_s=time.time())
        when = await self._database.write(tokens.revoke, token.id)
        log.info("token %s of %r revoked", token.id, token.name)
        token = self._stored[found[0]] = replace(token, revoked_unix_s=when)
        return token

    async def hosts_token(self, file: Path) -> str:
        """Returns the agent token that the file holds, or a new one if this store does not accept that."""
        with contextlib.suppress(InputError, AccessDeniedError):
            if self.admit(f"Bearer {(secret := read_token(file))}", "Register").role == "agent":
                return secret
        await self.create(digest_bytes((secret := new_token()).encode()), "agent", "hosts")
        write_private(file, f"{secret}\n".encode())
        return secret
