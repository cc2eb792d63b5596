import re
from pathlib import Path

from bedplate.plugin import Capabilities, Device, MemoryReading


def read_bytes(file, name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+) kB", Path(file).read_text())[1])


class Slate(Device):
    torch_device = "cpu"  # On a card: "cuda:0", "hpu", ...
    capabilities = Capabilities(
        dtypes=("float32", "bfloat16"), kv_cache_dtypes=("float32", "bfloat16")
    )

    def memory(self):
        return MemoryReading(  # On a card: ask the SDK.
            total_bytes=read_bytes("/proc/meminfo", "MemTotal"),
            free_bytes=read_bytes("/proc/meminfo", "MemAvailable"),
            used_bytes=read_bytes("/proc/self/status", "VmRSS"),
        )
