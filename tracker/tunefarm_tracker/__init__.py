"""The tracker: jobs, leases, the store and the schedule cache, served over gRPC."""
