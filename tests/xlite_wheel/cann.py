"""Do-nothing CANN libraries, over which Xlite's real wheel runs its host logic."""

import re
import subprocess
from pathlib import Path

_CANNS = re.compile(r"acl(?!rtlaunch)|rt[A-Z]|Hccl|Msprof|mm[A-Z]|Alog|strcpy_s|_ZN12ErrorManager")
_COUNTED = {"sets": "aclrtSetDevice$", "resets": "aclrtResetDevice$", "launches": "rtKernelLaunch"}
_HANDLE = "(void **out) { *out = malloc(8); return 0; }"
_MEMORY = "(void **out, size_t size) { *out = calloc(size, 1); return 0; }"
_CORES = "(int chip, int key, long *out) { *out = key == 1 || key == 201 ? 48 : 24; return 0; }"
_BODIES = {
    "aclrtMalloc$|aclrtMallocHost$|rtMalloc$": _MEMORY,
    "aclrtCreate(Stream|Event|Notify|Context)|aclrtGetCurrentContext": _HANDLE,
    "rtDevBinaryRegister|rtRegisterAllKernel": _HANDLE.replace("(void", "(void *binary, void"),
    "aclrtGetDeviceCount": "(unsigned *out) { *out = 8; return 0; }",
    "aclrtGetSocName": '(void) { return (long) "Ascend910B3"; }',
    "aclGetDeviceCapability|aclrtGetDeviceInfo": _CORES,
    "strcpy_s": "(char *to, size_t size, char *from) { strcpy(to, from); return 0; }",
}


def build(package, folder):
    """Write to `folder` each library that the installed `package` needs, other than torch's."""
    libraries = sorted(Path(package).rglob("*.so"))
    listed = _output("nm", "--dynamic", "--undefined-only", "--just-symbols", *libraries).split()
    lines = ["#include <stdlib.h>", "#include <string.h>", f"long {', '.join(_COUNTED)};"]
    for name in sorted({name for name in listed if _CANNS.match(name)}):
        counts = "".join(f"{x}++; " for x, pattern in _COUNTED.items() if re.match(pattern, name))
        bodies = (body for pattern, body in _BODIES.items() if re.match(pattern, name))
        lines.append(f"long {name}{next(bodies, f'(void) {{ {counts}return 0; }}')}")
    needed = set(re.findall(r"(\S+) => not found", _output("ldd", *libraries)))
    own = {path.name for path in libraries}
    for name in sorted(x for x in needed - own if not re.match("lib(torch|c10)", x)):
        source = "\n".join(lines) if name == "libascendcl.so" else ""
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / name]
        subprocess.run(command, input=source, text=True, check=True)


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
