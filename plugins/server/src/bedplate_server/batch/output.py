"""Writes a batch's records in the input's order, and checks existing ones on `--resume`."""

from __future__ import annotations

import codecs
import fcntl
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

from bedplate import SettingsError
from bedplate_server.api.bodies import to_json
from bedplate_server.api.endpoints import write_error
from bedplate_server.api.errors import ApiError
from bedplate_server.batch.input import Line
from bedplate_server.batch.provenance import Provenance
from bedplate_server.batch.requests import LineResult, log

FORMAT_VERSION = 2

_RECORD_START = b'{"version":'
_LAST_KEY = b'"input_sha256":'
_NUL = b"\0"
_NOT_A_RECORD = "is not a record of `bedplate batch`"


class OutputFile:
    """A batch's output, locked against other runs.

    Existing contents are not touched until `begin`, which is called after the model has loaded.
    """

    def __init__(self, path: Path, model: str, *, may_exist: bool) -> None:
        self.path = path
        self.num_records = self.num_errors = 0
        self._model = model
        self.provenance: Provenance | None = None
        """The records' provenance, once known. Records of format version 1 have none."""
        self._provenance_line = 0
        self._version_1_line = 0
        self._kept_bytes = 0
        self._warnings: list[str] = []
        self._is_new = not path.exists()
        if not (self._is_new or path.is_file()):
            raise SettingsError(f"The output {path} is not a regular file. Name one.")
        try:
            self._file = path.open("ab" if may_exist else "xb", buffering=0)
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
        """Check the existing records, and consume from `lines` the lines that they answer."""
        with self.path.open("rb") as file:
            for number, data in enumerate(file, 1):
                text = data.removeprefix(codecs.BOM_UTF8).strip()
                if not data.endswith(b"\n") or _NUL in data:
                    self._check_damage(number, text, file)
                    return
                if text:
                    self._count(self._check_record(number, text, next(lines, None)))
                self._kept_bytes += len(data)

    def begin(self, provenance: Provenance | None) -> None:
        """Truncate the file to the kept records, or raise if they have another provenance.

        `provenance` is None if no model was loaded.
        """
        if (
            provenance
            and self.provenance
            and (problem := self.provenance.difference_from(provenance))
        ):
            raise self._cannot_resume(self._provenance_line, problem)
        if provenance and self._version_1_line and "chat_template" in provenance.settings:
            problem = "was made with the model's own chat template. To go on, drop --chat-template"
            raise self._cannot_resume(self._version_1_line, problem)
        for warning in self._warnings:
            log.warning(warning)
        self.provenance = provenance
        self._is_new = False
        self._file.truncate(self._kept_bytes)
        self._file.seek(self._kept_bytes)

    def append(self, result: LineResult) -> None:
        """Write one record. After a failed write, the file still ends with a whole record."""
        assert self.provenance is not None
        record = _make_record(result, self._model, self.provenance)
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

    def _check_damage(self, number: int, text: bytes, rest: BinaryIO) -> None:
        """Raise unless a kill or a power cut explains this damaged line.

        If one does, the line and the `rest` of the file are dropped. A power cut leaves NULs where
        data had not reached the disk, perhaps with more records after them.
        """
        start = text.partition(_NUL)[0]
        if not _RECORD_START.startswith(start[: len(_RECORD_START)]):
            raise self._cannot_resume(number, _NOT_A_RECORD)
        num_later, later_number = 0, number
        for later_number, data in enumerate(rest, number + 1):
            if data.endswith(b"\n") and data.strip() and _NUL not in data:
                if not data.startswith(_RECORD_START):
                    raise self._cannot_resume(later_number, _NOT_A_RECORD)
                num_later += 1
        # Other kinds of file start with NULs too, so something must show that this is an output.
        is_output = self.num_records or num_later or _RECORD_START in text or _LAST_KEY in text
        if not is_output and (text.rstrip(_NUL) != start or later_number > number):
            raise self._cannot_resume(number, _NOT_A_RECORD)
        if num_later:
            self._warnings.append(
                f"Line {number} of {self.path} was lost, as in a power cut. To keep the order, "
                f"the {num_later} records after it are made again too."
            )

    def _check_record(self, number: int, data: bytes, line: Line | None) -> dict[str, Any]:
        """Return an existing record, or raise unless it answers `line` and matches the others."""
        try:
            record = json.loads(data)
        except (ValueError, RecursionError):
            record = None
        match record:
            case {"version": int(version)} if version > FORMAT_VERSION:
                problem: str | None = (
                    f"is in format version {version}, which needs a newer Bedplate"
                )
            case {"version": 1, "model": model}:
                self._version_1_line = self._version_1_line or number
                problem = self._name_problem(model) or _line_problem(record, line)
            case {"version": 2, "model_sha256": str(checksum), "settings": dict(settings)}:
                provenance = Provenance(checksum, settings)
                if not self.provenance:
                    self.provenance, self._provenance_line = provenance, number
                is_alike = provenance == self.provenance
                unlike = f"has another model or other settings than line {self._provenance_line}"
                problem = _line_problem(record, line) if is_alike else unlike
            case _:
                problem = _NOT_A_RECORD
        if problem:
            raise self._cannot_resume(number, problem)
        return dict(record)

    def _name_problem(self, model: object) -> str | None:
        """Check the model of a version 1 record, which has only its name and no checksum."""
        if not self.num_records:
            self._warnings.append(
                f"{self.path} has records of format version 1, which cannot show whether the "
                "model's files or the settings have changed since."
            )
        return None if model == self._model else f"was made by the model {model!r}"

    def _cannot_resume(self, number: int, problem: str) -> SettingsError:
        return SettingsError(
            f"Cannot resume: line {number} of {self.path} {problem}. To start afresh, choose "
            "another output or use --overwrite."
        )


def _line_problem(record: dict[str, Any], line: Line | None) -> str | None:
    if "input_sha256" not in record:
        return _NOT_A_RECORD
    if line is None:
        return "answers a line beyond the input's end"
    if record["input_sha256"] != line.digest:
        return f"does not answer line {line.number} of the input as that is now"
    return None


def _make_record(result: LineResult, model: str, provenance: Provenance) -> dict[str, Any]:
    line, reply = result.line, result.reply
    response = error = None
    if isinstance(reply, ApiError):
        code = reply.code or ("invalid_request" if reply.status < 500 else "server_error")
        error = {
            "code": code,
            "message": f"Line {line.number}: {reply}",
            "param": reply.param,
            "body": write_error(result.url, reply),
        }
    else:
        response = {
            "status_code": 200,
            "request_id": reply.get("id") or f"embd-{secrets.token_hex(16)}",
            "body": reply,
        }
    return {
        "version": FORMAT_VERSION,
        "id": f"batch_req_{secrets.token_hex(16)}",
        "custom_id": result.custom_id,
        "line": line.number,
        "response": response,
        "error": error,
        "model": model,
        "model_sha256": provenance.model_sha256,
        "settings": provenance.settings,
        "input_sha256": line.digest,
    }
