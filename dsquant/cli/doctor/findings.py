"""The result of a check, and running a check so that a crash or a hang becomes a result too."""

import multiprocessing
import os
import signal
import textwrap
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple

Status = Literal["ok", "note", "warn", "FAIL"]
_INDENT = " " * 22


class Finding(NamedTuple):
    status: Status
    subject: str
    detail: str
    cure: str = ""

    def __str__(self) -> str:
        rest = textwrap.indent(f"\nCure: {self.cure}", _INDENT) if self.cure else ""
        return f"{self.status:<6}{self.subject:<16}{' '.join(self.detail.split())}{rest}"


def in_child_process(
    check: Callable[[], Iterable[Finding]], subject: str, cure: str, seconds: float = 300
) -> list[Finding]:
    """The findings of `check`. If it raises, dies or hangs, a failure of `subject` follows them."""
    context = multiprocessing.get_context("fork")  # so that torch is not imported again
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send, args=(check, sender))
    child.start()
    sender.close()
    findings: list[Finding] = []
    try:
        while receiver.poll(seconds):
            if not isinstance(message := receiver.recv(), Finding):
                break
            findings.append(message)
        else:
            message = f"no answer in {seconds:g} seconds"
    except EOFError:
        child.join()
        status = child.exitcode or 0
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        message = f"the check's process died: {cause}"
    finally:
        child.kill()
        child.join()
    return findings if message is None else [*findings, Finding("FAIL", subject, message, cure)]


def _send(check: Callable[[], Iterable[Finding]], sender: Connection) -> None:
    """Send each finding, and then None or the error's text."""
    with open(os.devnull, "wb") as nowhere:  # the libraries' logs would break up the report
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    try:
        for finding in check():
            sender.send(finding)
    except Exception as error:
        sender.send(f"{type(error).__name__}: {error}")
    else:
        sender.send(None)
