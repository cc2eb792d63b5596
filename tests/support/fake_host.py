"""Trees of /proc and /sys files, in the kernel's formats, that describe a made-up machine."""

from pathlib import Path

GIB = 2**30
V1_NO_LIMIT = 9223372036854771712


class FakeHost:
    """A machine with 64 GiB, of which 48 are available, and a process that holds 1."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.write("proc/meminfo", meminfo({"MemTotal": 64, "MemFree": 8, "MemAvailable": 48}))
        self.write(
            "proc/self/status",
            "Name:\tpython\nUid:\t0\t0\t0\t0\nVmRSS:\t 3145728 kB\n"
            "RssAnon:\t 1048576 kB\nRssFile:\t 2097152 kB\nThreads:\t1",
        )
        self.write("proc/self/mountinfo", "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw")

    def write(self, path: str, content: object, mode: str = "w") -> None:
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open(mode) as stream:
            stream.write(f"{content}\n")

    def join_v2(self, cgroup: str, at: str = "", shown: str = "/") -> None:
        """Put the process in `cgroup`, and mount the cgroup `shown` at /sys/fs/cgroup/`at`."""
        self.write("proc/self/cgroup", f"0::{cgroup}", "a")
        self.mount(shown, at, "cgroup2 cgroup2 rw,nsdelegate")

    def join_v1(self, controllers: str, cgroup: str, shown: str = "/") -> None:
        """Like `join_v2`, with the mount at /sys/fs/cgroup/`controllers`."""
        self.write("proc/self/cgroup", f"4:{controllers}:{cgroup}", "a")
        self.mount(shown, controllers, f"cgroup cgroup rw,{controllers}")

    def mount(self, shown: str, at: str, filesystem: str) -> None:
        shown, point = (
            path.replace("\\", r"\134").replace(" ", r"\040")
            for path in (shown, str(Path("/sys/fs/cgroup", at)))
        )
        line = f"30 22 0:26 {shown} {point} rw,nosuid shared:4 master:2 - {filesystem}"
        self.write("proc/self/mountinfo", line, "a")

    def cgroup(self, directory: str, files: dict[str, object]) -> None:
        """Write files in /sys/fs/cgroup/`directory`. A dict is written like memory.stat."""
        for name, content in files.items():
            if isinstance(content, dict):
                content = "\n".join(f"{key} {value}" for key, value in content.items())
            self.write(str(Path("sys/fs/cgroup", directory, name)), content)

    def node(self, node: int, cpus: str, memory_gib: dict[str, int] | None = None) -> None:
        self.write(f"sys/devices/system/node/node{node}/cpulist", cpus)
        if memory_gib is not None:
            content = meminfo(memory_gib, prefix=f"Node {node} ")
            self.write(f"sys/devices/system/node/node{node}/meminfo", content)

    def siblings(self, text: str, cpus: list[int]) -> None:
        for cpu in cpus:
            self.write(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", text)


def meminfo(sizes_gib: dict[str, int], prefix: str = "") -> str:
    lines = [f"{prefix}{name + ':':<16}{gib * 2**20:>8} kB" for name, gib in sizes_gib.items()]
    return "\n".join([*lines, f"{prefix}HugePages_Total:     0"])
