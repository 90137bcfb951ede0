"""Hides versions of NVRTC from one test."""

import pytest

from tunefarm.core.host.libraries import nvidia_libraries
from tunefarm.kernels.cuda import nvrtc


@pytest.fixture
def only_nvrtc(monkeypatch):
    def only_nvrtc(*majors):
        monkeypatch.setattr(nvrtc, "nvidia_libraries", lambda name: nvidia_libraries(name, majors))
        nvrtc.find_nvrtc.cache_clear()

    yield only_nvrtc
    nvrtc.find_nvrtc.cache_clear()
