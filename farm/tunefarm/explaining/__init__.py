"""Works out why a kernel is as fast as it is, from plain inputs."""
