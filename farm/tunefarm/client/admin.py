"""Calls that manage a farm: its tokens, its devices, its cache and its store."""

from typing import NamedTuple

from tunefarm.client.session import Session
from tunefarm.core.errors import TunefarmError
from tunefarm.core.keys import digest_bytes
from tunefarm.core.reports import DeviceInfo, ScheduleInfo, TokenInfo
from tunefarm.core.workload import Workload
from tunefarm.wire import messages
from tunefarm.wire.tokens import new_token
from tunefarm_api.v1 import admin_pb2, cache_pb2, fleet_pb2
from tunefarm_api.v1.admin_pb2_grpc import AdminStub
from tunefarm_api.v1.cache_pb2_grpc import CacheStub
from tunefarm_api.v1.fleet_pb2_grpc import FleetStub

_PRUNE_S = 300.0


class Pruned(NamedTuple):
    artifacts: int = 0
    size_bytes: int = 0
    trials: int = 0
    jobs: int = 0
    devices: int = 0


class Admin(Session):
    def create_token(self, role: str, name: str = "") -> tuple[TokenInfo, str, str]:
        """Returns the new token, its secret, which is shown only now, and the tracker's address for other hosts."""
        secret = new_token()
        request = admin_pb2.CreateTokenRequest(
            sha256=digest_bytes(secret.encode()),
            role=messages.plain("the role", role),
            name=messages.plain("the name", name),
        )
        response = self.call(AdminStub, "CreateToken", request)
        return messages.read_token(response.token), secret, response.address

    def tokens(self) -> list[TokenInfo]:
        return list(map(messages.read_token, self.pages(AdminStub, "ListTokens", admin_pb2.ListTokensRequest())))

    def revoke_token(self, name: str) -> TokenInfo:
        request = admin_pb2.RevokeTokenRequest(id=messages.plain("the token's id", name))
        return messages.read_token(self.call(AdminStub, "RevokeToken", request))

    def manage_device(self, device: str, action: str) -> DeviceInfo:
        request = fleet_pb2.ManageDeviceRequest(id=device.encode(errors="replace").decode(), action=action)
        return messages.read_device(self.call(FleetStub, "ManageDevice", request))

    def remove_entry(self, workload: Workload, target: str | None = None) -> ScheduleInfo:
        request = cache_pb2.RemoveEntryRequest(
            workload_json=messages.write_workload(workload), target=messages.plain("the target", target)
        )
        return messages.read_schedule(self.call(CacheStub, "RemoveEntry", request))

    def open_dashboard(self, port: int) -> tuple[str, bool]:
        """Returns a link that signs in, and whether the farm is embedded."""
        response = self.call(AdminStub, "OpenDashboard", admin_pb2.OpenDashboardRequest(port=port))
        return response.url, response.embedded

    def prune(self, dry_run: bool = False, older_than_s: float | None = None) -> Pruned:
        """Deletes unused artifacts and, given an age, the older trials, jobs and offline devices that nothing needs."""
        request, total = admin_pb2.PruneRequest(dry_run=dry_run, older_than_s=older_than_s), Pruned()
        while True:
            response = self.call(AdminStub, "Prune", request, _PRUNE_S)
            if older_than_s is not None and not response.HasField("trials"):
                raise TunefarmError("this tracker prunes only unused artifacts; upgrade it to prune by age")
            total = Pruned(*(count + getattr(response, name) for name, count in total._asdict().items()))
            if not response.next_page_token:
                return total
            request.page_token = response.next_page_token
