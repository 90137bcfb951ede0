"""Tokens, the tracker's status and web pages, and the store's upkeep."""

from importlib import metadata

from tunefarm.core.errors import TunefarmError
from tunefarm_api.v1 import admin_pb2
from tunefarm_tracker.access.roles import Access, caller
from tunefarm_tracker.context import TrackerContext
from tunefarm_tracker.pruning import Pruner
from tunefarm_tracker.services import paging
from tunefarm_tracker.web.site import Site


class AdminService:
    def __init__(self, context: TrackerContext, access: Access, address: str, site: Site) -> None:
        self._context, self._access, self._address, self._site = context, access, address, site

    async def GetStatus(self, _: admin_pb2.GetStatusRequest) -> admin_pb2.Status:
        token, release = caller.get(), metadata.version("tunefarm")
        targets = [] if token.role == "agent" else [target.name for target in self._context.fleet.real_targets]
        return admin_pb2.Status(
            release=release,
            name=token.name,
            role=token.role,
            trouble=self._context.database.trouble,
            targets=targets,
            devices_online=len(self._context.fleet.scheduler.sessions),
        )

    async def OpenDashboard(self, request: admin_pb2.OpenDashboardRequest) -> admin_pb2.OpenDashboardResponse:
        if not (self._site.url or self._address):
            await self._site.serve(f"127.0.0.1:{request.port}", "--port")
        if not self._site.url:
            raise TunefarmError("this tracker serves no web pages; start it with --http HOST:PORT")
        return admin_pb2.OpenDashboardResponse(url=self._site.link_for(caller.get()), embedded=not self._address)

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
            fleet, revoked = self._context.fleet, self._access.revoked()
            fleet.expel(member for member in fleet.scheduler.sessions.values() if member.token in revoked)

    async def Prune(self, request: admin_pb2.PruneRequest) -> admin_pb2.PruneResponse:
        older_than_s = request.older_than_s if request.HasField("older_than_s") else None
        pruner = Pruner(self._context.database, self._context.fleet.scheduler.members, older_than_s, request.dry_run)
        token = await pruner.run(request.page_token)
        return admin_pb2.PruneResponse(next_page_token=token, **pruner.counts)
