"""Runs a Ray cluster of three nodes on loopback until standard input closes. Only two have workers."""

import sys

from ray.cluster_utils import Cluster

SMALL = {"object_store_memory": 100 << 20, "num_gpus": 0}

cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **SMALL})
try:
    for _ in range(2):
        cluster.add_node(num_cpus=1, **SMALL)
    print(f"address {cluster.address}", flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()
