"""gRPC's health check as it is sent, so that an agent needs no package for it."""

CHECK = "/grpc.health.v1.Health/Check"
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"
