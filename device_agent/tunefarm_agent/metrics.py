"""An agent's Prometheus metrics. They are read as they are asked for, and labelled by device and outcome alone."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.trial import Outcome
from tunefarm.wire.address import Address
from tunefarm_agent.agent import Agent
from tunefarm_agent.gpu.nvml import Nvml

log = logging.getLogger(__name__)


class AgentMetrics(Collector):
    def __init__(self, agents: Sequence[Agent]) -> None:
        self._agents = {agent.device.description.id: agent for agent in agents}
        self._gpus = {name: Nvml(bus) for name, agent in self._agents.items() if (bus := agent.device.bus_id.encode())}

    def collect(self) -> Iterable[Metric]:
        joined = _gauge("joined", "1 while the device is in the fleet")
        busy = CounterMetricFamily("tunefarm_agent_busy_seconds", "Time spent on leases", labels=["device"])
        trials = CounterMetricFamily("tunefarm_agent_trials", "Trials run", labels=["device", "outcome"])
        for name, agent in self._agents.items():
            joined.add_metric([name], agent.in_fleet)
            busy.add_metric([name], agent.busy_s)
            for outcome in Outcome:
                trials.add_metric([name, outcome], agent.outcomes[outcome])
        heat = _gauge("gpu_temperature_celsius", "The GPU's temperature")
        slowed = _gauge("gpu_throttled", "1 while heat, power or the hardware slows the GPU")
        clocks = GaugeMetricFamily("tunefarm_agent_gpu_clock_hertz", "The GPU's clocks", labels=["device", "clock"])
        for name, nvml in self._gpus.items():
            if celsius := nvml.temperature_celsius():
                heat.add_metric([name], celsius)
                slowed.add_metric([name], bool(nvml.slowdowns()))
            for clock, megahertz in nvml.clocks_mhz().items():
                clocks.add_metric([name, clock], 1e6 * megahertz)
        return joined, busy, trials, heat, slowed, clocks


@contextlib.contextmanager
def serving_metrics(listen: str, insecure: bool, agents: Sequence[Agent]) -> Iterator[None]:
    address, registry = Address.parse(listen), CollectorRegistry()
    if address.tls or not (address.is_loopback or insecure):
        raise InputError(
            f"an agent's metrics have no token and no TLS; pass --insecure to serve them on {address.place}"
        )
    registry.register(AgentMetrics(agents))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(address.port, address.socket_host, registry)
    except OSError as error:
        raise TunefarmError(
            f"cannot listen on {address.place} ({str(error.strerror).lower()}); change --http"
        ) from None
    log.info("serving metrics on http://%s:%d/metrics", address.host, server.server_port)
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def _gauge(name: str, meaning: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"tunefarm_agent_{name}", meaning, labels=["device"])
