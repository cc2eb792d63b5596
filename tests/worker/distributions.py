"""Tiny plugin distributions, built as wheels and installed by pip without the network."""

import subprocess
import sys
import zipfile
from dataclasses import dataclass

DEVICES, RUNNERS, ADD_ONS = "bedplate.devices", "bedplate.runners", "bedplate.plugins"

_IMPORTS = "from bedplate.plugin import *\n"
_MANIFEST = "manifest = Manifest(contract=1)\n"


@dataclass(frozen=True)
class Distribution:
    group: str
    plugin: str
    source: str


def device(probe):
    return f"""{_MANIFEST}
class Card(Device):
    def memory(self):
        return MemoryReading(total_bytes=1 << 20, free_bytes=1 << 20, used_bytes=0)

@hookimpl
def bedplate_probe():
    {probe}

@hookimpl
def bedplate_init_device():
    return Card()

@hookimpl
def bedplate_determine_memory():
    return MemoryBudget(total_bytes=1 << 20, items=())
"""


def present(priority):
    return f"return Probe(present=True, detail='found', priority={priority})"


def hook(signature, body, decorator="@hookimpl"):
    return f"{_MANIFEST}\n{decorator}\ndef {signature}:\n    {body}\n"


TRACER = """
from bedplate.plugin import hookspecs

manifest = Manifest(contract=1)
seen = []

def trace(name):
    @hookimpl(wrapper=True, specname=name)
    def wrapper():
        result = yield
        seen.append((name, result))
        return result
    return wrapper

globals().update({name: trace(name) for name in vars(hookspecs) if name.startswith("bedplate_")})
"""

TUNER = """
class Knobs(Options):
    block_size: int = 16

manifest = Manifest(contract=1, options=Knobs)
"""

WRAPPER = "@hookimpl(wrapper=True)"

# The source of a faulty plugin, and what its error must say.
FAULTS = {
    "import": ("import absent_sdk", "failed to import.*absent_sdk"),
    "exit": ("raise SystemExit('no licence')", "failed to import.*no licence"),
    "lazy": ("def __getattr__(name):\n    import absent_sdk", "absent_sdk"),
    "misspelt": (hook("bedplate_warmup()", "pass"), "'bedplate_warmup'.*'bedplate_warm_up'"),
    "argument": (hook("bedplate_warm_up(gpu)", "pass"), "'bedplate_warm_up' wrongly.*gpu"),
    "undecorated": (hook("bedplate_warm_up()", "pass", ""), "bedplate_warm_up.*never be called"),
    "future": ("manifest = Manifest(contract=99)", "contract version 99.*speaks version 1"),
    "unversioned": ("", "does not state its contract version"),
    "usurper": (device(present(999)), "bedplate_probe, which only a device may do"),
    "answer": (hook("bedplate_wrap_graph()", "return 7"), "bedplate_wrap_graph with 7.*Runner"),
    "crash": (hook("bedplate_warm_up()", "1 / 0"), "bedplate_warm_up: ZeroDivisionError"),
    "quitter": (hook("bedplate_warm_up()", "raise SystemExit(3)"), "warm_up: SystemExit: 3"),
    "forgetful": (hook("bedplate_init_device()", "yield", WRAPPER), "must return the result"),
}

DISTRIBUTIONS = {
    "bedplate-host": Distribution(DEVICES, "host", device(present(0))),
    "acme-card": Distribution(DEVICES, "card", device(present(100))),
    "acme-absent": Distribution(
        DEVICES, "absent", device("return Probe(present=False, detail='Load the driver.')")
    ),
    "acme-unimportable": Distribution(DEVICES, "unimportable", "import absent_sdk"),
    "acme-flaky": Distribution(DEVICES, "flaky", device("raise OSError('bus error')")),
    "acme-partial": Distribution(DEVICES, "partial", hook("bedplate_probe()", present(999))),
    "acme-host": Distribution(DEVICES, "host", device(present(999))),
    "acme-host-add-on": Distribution(ADD_ONS, "host", TUNER),
    "acme-twin": Distribution(ADD_ONS, "twin", TUNER),
    "rival-twin": Distribution(ADD_ONS, "twin", TUNER),
    "acme-tracer": Distribution(ADD_ONS, "tracer", TRACER),
    "acme-tuner": Distribution(ADD_ONS, "fine-tuner", TUNER),
    "acme-picky": Distribution(
        ADD_ONS, "picky", "manifest = Manifest(contract=1, cache_layouts=('tiled',))"
    ),
    "acme-turbo": Distribution(
        RUNNERS, "turbo", hook("bedplate_warm_up()", "return WarmUp(summary='spun up')")
    ),
    **{f"add-on-{name}": Distribution(ADD_ONS, name, text) for name, (text, _) in FAULTS.items()},
    **{f"runner-{name}": Distribution(RUNNERS, name, text) for name, (text, _) in FAULTS.items()},
}


def module_of(name):
    return name.replace("-", "_")


def install_all(folder):
    """Return a folder for each distribution, to put on `sys.path`."""
    wheels = [_build_wheel(folder, name, made) for name, made in DISTRIBUTIONS.items()]
    target = folder / "installed"
    options = ["--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check", "--quiet"]
    pip = [sys.executable, "-m", "pip", "--isolated", "install", *options, "--target", target]
    subprocess.run([*pip, *wheels], check=True)
    # pip is slow to start, so it runs once, and what it installed is then sorted into folders.
    sites = {name: folder / name for name in DISTRIBUTIONS}
    for name, site in sites.items():
        site.mkdir()
        for installed in (f"{module_of(name)}.py", f"{module_of(name)}-1.2.dist-info"):
            (target / installed).rename(site / installed)
    return sites


def _build_wheel(folder, name, distribution):
    module = module_of(name)
    info = f"{module}-1.2.dist-info"
    files = {
        f"{module}.py": _IMPORTS + distribution.source,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[{distribution.group}]\n{distribution.plugin} = {module}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    wheel = folder / f"{module}-1.2-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return wheel
