"""One test for each check. Those that were selected all run in one child process."""

from __future__ import annotations

import pytest

from bedplate.plugin import BedplateError, SettingsError
from bedplate_testing.kit.catalog import CHECKS, select_checks
from bedplate_testing.kit.driver import DEFAULT_TIMEOUT_S, run_checks
from bedplate_testing.kit.report import Report
from bedplate_testing.kit.target import Target
from bedplate_testing.pytest_plugin import SUBJECT

_Outcome = tuple[Report, dict[str, str]] | BedplateError


@pytest.fixture(scope="module")
def outcome(request: pytest.FixtureRequest) -> _Outcome:
    """The report and the known gaps, or why there is no report."""
    config = request.config
    names = [
        str(item.callspec.params["name"])
        for item in request.session.items
        if isinstance(item, pytest.Function) and item.function is test_check
    ]
    timeout_s = config.getoption("bedplate_timeout")
    try:
        target, gaps = _read_target(config), _read_gaps(config)
        timeout_s = DEFAULT_TIMEOUT_S if timeout_s is None else timeout_s
        return run_checks(target, names, timeout_s=timeout_s), gaps
    except BedplateError as error:
        return error


@pytest.mark.parametrize("name", CHECKS)
def test_check(name: str, outcome: _Outcome, request: pytest.FixtureRequest) -> None:
    # This comes before the marker, so that a known gap cannot excuse a device that did not start.
    if isinstance(outcome, BedplateError):
        pytest.fail(str(outcome), pytrace=False)
    report, gaps = outcome
    request.node.user_properties.append((SUBJECT, str(report.subject)))
    if name in gaps:
        request.applymarker(pytest.mark.xfail(reason=gaps[name], strict=True))
    (result,) = (result for result in report.results if result.name == name)
    for note in result.notes:
        print(note)
    if result.failure:
        pytest.fail(f"{result.failure}\n\n{result.failure.trace}".rstrip(), pytrace=False)


def _read_target(config: pytest.Config) -> Target:
    if not (device := config.getoption("bedplate_device")):
        raise SettingsError("Name the device to check: --bedplate-device=NAME.")
    settings: dict[str, object] = dict(_read_pairs(config, "setting"))
    if runners := config.getoption("bedplate_runner"):
        settings["runner"] = ",".join(runners)
    if config.getoption("bedplate_simulate"):
        settings["simulate"] = True
    return Target(device=device, settings=settings, options=_read_pairs(config, "option"))


def _read_pairs(config: pytest.Config, kind: str) -> dict[str, str]:
    pairs = {}
    for text in config.getoption(f"bedplate_{kind}") or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise SettingsError(f"--bedplate-{kind} {text!r} has no value. Write it as name=value.")
        pairs[name.strip()] = value
    return pairs


def _read_gaps(config: pytest.Config) -> dict[str, str]:
    gaps = {}
    for line in config.getini("bedplate_xfail"):
        name, _, reason = (part.strip() for part in line.partition(":"))
        if not reason:
            raise SettingsError(f"bedplate_xfail has {line!r}. Write it as `name: reason`.")
        gaps[name] = reason
    select_checks(gaps)
    return gaps
