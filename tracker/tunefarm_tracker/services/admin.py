"""Tokens, and the store's upkeep."""

from tunefarm_api.v1 import admin_pb2
from tunefarm_tracker.access import Access
from tunefarm_tracker.parts import Parts
from tunefarm_tracker.services import paging
from tunefarm_tracker.store import artifacts


class AdminService:
    def __init__(self, parts: Parts, access: Access, address: str) -> None:
        self._parts, self._access, self._address = parts, access, address

    async def CreateToken(self, request: admin_pb2.CreateTokenRequest) -> admin_pb2.CreateTokenResponse:
        token = await self._access.create(request.sha256, request.role, request.name)
        return admin_pb2.CreateTokenResponse(token=admin_pb2.Token(**vars(token)), address=self._address)

    async def ListTokens(self, request: admin_pb2.ListTokensRequest) -> admin_pb2.ListTokensResponse:
        rows = [(one.id, one) for one in self._access.all() if one.id > request.page.token][: paging.size(request.page)]
        return admin_pb2.ListTokensResponse(
            **paging.listing(rows, request.page, lambda one: admin_pb2.Token(**vars(one)))
        )

    async def RevokeToken(self, request: admin_pb2.RevokeTokenRequest) -> admin_pb2.Token:
        try:
            return admin_pb2.Token(**vars(await self._access.revoke(request.id)))
        finally:
            fleet, revoked = self._parts.fleet, self._access.revoked()
            fleet.expel(member for member in fleet.scheduler.sessions.values() if member.token in revoked)

    async def Prune(self, request: admin_pb2.PruneRequest) -> admin_pb2.PruneResponse:
        count, size_bytes = await self._parts.database.write(artifacts.prune, request.dry_run)
        return admin_pb2.PruneResponse(artifacts=count, size_bytes=size_bytes)
