"""Runs a kernel for any instruction set on this host: natively, under qemu-user, or lowered to plain C."""

import functools
import platform
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.support.decoders import in_a_cache
from tests.support.programs import need
from tunefarm.core.schedule import Build
from tunefarm.kernels.cpu.compiler import compile_source
from tunefarm.kernels.cpu.isa import ISAS
from tunefarm.runtime.host import cpu_features

_MASKS = "".join(
    f"#define __builtin_ia32_loadups{bits}_mask(p, zero, mask) "
    "({ __auto_type w = zero; __builtin_memcpy(&w, p, 4 * __builtin_popcount(mask)); w; })\n"
    f"#define __builtin_ia32_storeups{bits}_mask(p, v, mask) __builtin_memcpy(p, &v, 4 * __builtin_popcount(mask))\n"
    for bits in (128, 256, 512)
)
_HALF = "union half { unsigned short bits; _Float16 value; };\n"
_CONVERSIONS = {
    r'__asm__\("" .*': "",
    r'__asm__\("vsqrtss.*': "root = __builtin_sqrtf(x);",
    r'__asm__\("vcvtph2ps.*': "for (int i = 0; i < sizeof u / 4; i++) u[i] = (union half){v[i]}.value;",
    r'__asm__\("vpmovzx[bw]d.*': "for (int i = 0; i < sizeof u / 4; i++) u[i] = v[i];",
    r'__asm__\("vcvtps2ph.*': "for (int i = 0; i < sizeof v / 4; i++) h[i] = (union half){.value = v[i]}.bits;",
}


@functools.cache
def _driver_by(compiler):
    """It lies in the run's temporary folder."""
    driver = Path(tempfile.mkdtemp(prefix="driver-"), "driver")
    subprocess.run([compiler, Path(__file__).with_name("driver.c"), "-o", driver, "-ldl"], check=True)
    return driver


class Machine:
    def __init__(self, isa, folder, lowered=False):
        """qemu has no AVX-512, so on a host without it that code is lowered: its few builtins become plain C."""
        self.isa, self._folder, self._built = ISAS[isa], folder, None
        native = cpu_features().issuperset(self.isa.requires)
        self._lowered = lowered or (isa == "avx512" and not native)
        machine = platform.machine() if self._lowered else self.isa.machine
        foreign = machine != platform.machine()
        self._launcher = [] if native or self._lowered else [need(f"qemu-{machine}"), "-cpu", "max"]
        self._launcher += ["-L", f"/usr/{machine}-linux-gnu"] if foreign else []
        self._driver = _driver_by(need(f"{machine}-linux-gnu-gcc" if foreign else "cc"))

    def run(self, source, workload, inputs, sizes=()):
        library, out = self._folder / "kernel.so", workload.arguments[-1]
        if source is not self._built:
            self._build(source, library)
            self._built = source
        entrypoint, (inputs, sizes) = source.entrypoint, in_a_cache(source, workload, inputs, sizes)
        if (place := workload.constant_place) is not None:
            given = inputs[place].transpose(workload.arguments[place].pack_order)
            room = np.full(entrypoint.packing.packed_bytes, 0xFF, np.uint8)
            inputs[place] = self._call(library, entrypoint.packing.symbol, 0, (), [given, room])
        arrays = [*inputs, np.full(out.shape, np.nan, out.dtype)]
        return self._call(library, entrypoint.symbol, entrypoint.workspace_at(sizes), sizes, arrays)

    def _call(self, library, symbol, workspace_bytes, sizes, arrays):
        files = [self._folder / f"argument{number}" for number in range(len(arrays))]
        for file, values in zip(files, arrays, strict=True):
            file.write_bytes(values.tobytes())
        words = [self._driver, library, symbol, str(workspace_bytes), " ".join(map(str, sizes)), *files]
        subprocess.run([*self._launcher, *words], check=True, timeout=120)
        return np.fromfile(files[-1], arrays[-1].dtype).reshape(arrays[-1].shape)

    def _build(self, source, library):
        if not self._lowered:
            build = compile_source(source, self.isa)
            assert isinstance(build, Build), build.message
            library.write_bytes(build.binary.content)
            return
        text = source.text
        for assembly, plain in _CONVERSIONS.items():
            text = re.sub(assembly, plain, text)
        command = [need("gcc"), "-w", "-Wno-psabi", "-shared", "-fPIC", "-fopenmp", "-xc", "-", "-o", library, "-lm"]
        subprocess.run(command, input=_MASKS + _HALF + text, text=True, check=True)
