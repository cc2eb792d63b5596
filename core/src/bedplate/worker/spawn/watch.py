"""Noticing a rank that has stopped answering, and would keep the others waiting for ever."""

from __future__ import annotations

import time
from collections.abc import Sequence

from bedplate.plugin import DeviceError
from bedplate.worker.spawn.link import Link
from bedplate.worker.spawn.messages import BEAT_INTERVAL_S
from bedplate.worker.spawn.rounds import Round

_SILENCE_S = 30.0
# Time in which the driver did not look, perhaps being suspended itself, is no rank's fault.
_LONGEST_GAP_S = 1.5


class Watch:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._looked = time.monotonic()

    def find_late(
        self, links: Sequence[Link], call: Round | None
    ) -> tuple[Link, DeviceError] | None:
        now = time.monotonic()
        elapsed_s, self._looked = min(now - self._looked, _LONGEST_GAP_S), now
        for link in links:
            is_awaited = link.num_steps_owed or (call and call.awaits(link))
            link.awaited_s = link.awaited_s + elapsed_s if is_awaited else 0
            link.lagging_s = link.lagging_s + elapsed_s if call and call.is_held_up_by(link) else 0
            link.silent_s += elapsed_s
        # Outside a step, an SDK may well keep Python from running for long.
        patience_s = max(_SILENCE_S, self._timeout_s)
        late = [
            link
            for link in links
            if link.awaited_s > self._timeout_s
            or link.lagging_s > patience_s
            or link.silent_s > (_SILENCE_S if link.awaited_s else patience_s)
        ]
        if not late:
            return None
        quietest = max(links, key=lambda link: link.silent_s)
        if quietest.silent_s > 3 * BEAT_INTERVAL_S + elapsed_s:
            return quietest, DeviceError(
                f"{quietest.name} timed out: it has given no sign of life for "
                f"{quietest.silent_s:.0f} s. Check that it is not stopped or cut off."
            )
        others = "".join(f", nor has rank {link.placement.rank}" for link in late[1:])
        return late[0], DeviceError(
            f"{late[0].name} timed out: it has not answered in {self._timeout_s:g} s{others}. "
            "If it is just that slow, raise distributed_timeout_seconds."
        )
