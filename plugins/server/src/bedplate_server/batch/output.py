"""The output file: whole records, appended in the input's order."""

from __future__ import annotations

import codecs
import fcntl
import json
import os
import secrets
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import Any, Self

from bedplate import SettingsError
from bedplate_server.api.bodies import to_json
from bedplate_server.api.errors import ApiError
from bedplate_server.batch.lines import Line
from bedplate_server.batch.requests import Outcome

FORMAT_VERSION = 1

_RECORD_START = b'{"version":'
_FOREIGN = "is not a record of `bedplate batch`"


class OutputFile:
    """Nothing that the file held is changed before `begin`, which follows the model's loading."""

    def __init__(self, path: Path, model: str, *, may_exist: bool) -> None:
        self.path = path
        self.num_records = self.num_errors = 0
        self._model = model
        self._kept_bytes = 0
        self._is_new = not path.exists()
        if not (self._is_new or path.is_file()):
            raise SettingsError(f"The output {path} is not a regular file. Name one.")
        try:
            self._file = FileIO(path, "a" if may_exist else "x")
        except FileExistsError:
            raise SettingsError(
                f"The output {path} exists. Carry on with --resume, or replace it with --overwrite."
            ) from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise SettingsError(f"Another batch is writing {path}. Wait for it.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._file:
            if self._is_new:
                self.path.unlink(missing_ok=True)
            else:
                os.fsync(self._file)

    def keep_records(self, lines: Iterator[Line]) -> None:
        """Take from `lines` those that the file already answers."""
        with self.path.open("rb") as file:
            for place, data in enumerate(file, 1):
                text = data.removeprefix(codecs.BOM_UTF8).strip()
                if not data.endswith(b"\n"):
                    if _RECORD_START.startswith(text[: len(_RECORD_START)]):
                        return  # A kill cut it short.
                    raise self._cannot_resume(place, _FOREIGN)
                if text:
                    self._count(self._check_record(place, text, next(lines, None)))
                self._kept_bytes += len(data)

    def begin(self) -> None:
        self._is_new = False
        self._file.truncate(self._kept_bytes)
        self._file.seek(self._kept_bytes)

    def append(self, outcome: Outcome) -> None:
        record = _make_record(outcome, self._model)
        data = (to_json(record) + "\n").encode()
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._file.truncate(self._kept_bytes)
            raise OSError(
                f"Cannot write {self.path}: {error.strerror}. Put that right, then use --resume."
            ) from error
        self._kept_bytes += len(data)
        self._count(record)

    def _count(self, record: dict[str, Any]) -> None:
        self.num_records += 1
        self.num_errors += record.get("error") is not None

    def _check_record(self, place: int, data: bytes, line: Line | None) -> dict[str, Any]:
        try:
            record = json.loads(data)
        except (ValueError, RecursionError):
            record = None
        match record:
            case {"version": int(version)} if version > FORMAT_VERSION:
                problem = f"is in format version {version}, which needs a newer Bedplate"
            case {"version": 1, "model": model, "input_sha256": digest}:
                if model != self._model:
                    problem = f"was made by the model {model!r}"
                elif line is None:
                    problem = "answers a line beyond the input's end"
                elif digest != line.digest:
                    problem = f"does not answer line {line.number} of the input as that is now"
                else:
                    return dict(record)
            case _:
                problem = _FOREIGN
        raise self._cannot_resume(place, problem)

    def _cannot_resume(self, place: int, problem: str) -> SettingsError:
        return SettingsError(
            f"Cannot resume: line {place} of {self.path} {problem}. Choose another output, or "
            "start afresh with --overwrite."
        )


def _make_record(outcome: Outcome, model: str) -> dict[str, Any]:
    line, reply = outcome.line, outcome.reply
    response = error = None
    if isinstance(reply, ApiError):
        code = reply.code or ("invalid_request" if reply.status < 500 else "server_error")
        error = {"code": code, "message": f"Line {line.number}: {reply}", "param": reply.param}
    else:
        response = {
            "status_code": 200,
            "request_id": reply.get("id") or f"embd-{secrets.token_hex(16)}",
            "body": reply,
        }
    return {
        "version": FORMAT_VERSION,
        "id": f"batch_req_{secrets.token_hex(16)}",
        "custom_id": outcome.custom_id,
        "line": line.number,
        "response": response,
        "error": error,
        "model": model,
        "input_sha256": line.digest,
    }
