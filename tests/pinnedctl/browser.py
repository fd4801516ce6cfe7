"""Drives a headless Chromium over its debugging pipe, on local files only."""

import contextlib
import fcntl
import json
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tool import skip

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


class Tab:
    def __init__(self, pipe: socket.socket) -> None:
        self.pipe, self.unread, self.calls = pipe, b"", 0
        self.events: list[dict[str, Any]] = []
        self.address: dict[str, str] = {}
        target = self.call("Target.createTarget", url="about:blank")
        self.address = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in "Page", "Log", "Network":
            self.call(f"{domain}.enable")

    def receive(self) -> Any:
        while b"\0" not in self.unread:
            more = self.pipe.recv(1 << 20)
            assert more, "the browser has ended"
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method: str, **parameters: object) -> Any:
        self.calls += 1
        request = {"id": self.calls, "method": method, "params": parameters, **self.address}
        self.pipe.sendall(json.dumps(request).encode() + b"\0")
        while (message := self.receive()).get("id") != self.calls:
            self.events.append(message)
        assert "result" in message, message
        return message["result"]

    def seen(self, method: str) -> list[Any]:
        return [event["params"] for event in self.events if event.get("method") == method]

    def show(self, page: Path, width: int = 1200, scheme: str = "light") -> None:
        """Opens a page, and checks that it fetches nothing and causes no complaint."""
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.call("Page.navigate", url=page.resolve().as_uri())
        while not self.seen("Page.loadEventFired"):
            self.events.append(self.receive())
        assert [each["request"]["url"] for each in self.seen("Network.requestWillBeSent")] == [page.resolve().as_uri()]
        assert not self.seen("Log.entryAdded"), self.seen("Log.entryAdded")

    def evaluate(self, expression: str) -> Any:
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector: str) -> list[str]:
        texts = self.evaluate(f"[...document.querySelectorAll('{selector}')].map(each => each.textContent)")
        return [text.replace("\xa0", " ") for text in texts]


@contextlib.contextmanager
def chromium() -> Iterator[Tab]:
    names = [os.environ.get("CHROMIUM") or "chromium", "chromium-browser", "google-chrome"]
    program = next(filter(None, map(shutil.which, names)), None) or skip("there is no Chromium")
    # It refuses to start as root with its sandbox.
    flags = [*FLAGS, f"--user-data-dir={Path.cwd() / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    ours, theirs = socket.socketpair()
    # It reads from descriptor 3 and writes to 4.
    end = fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, 5)
    actions = [(os.POSIX_SPAWN_DUP2, end, number) for number in (3, 4)]
    environment = os.environ | {f"DBUS_{bus}_BUS_ADDRESS": "disabled:" for bus in ("SYSTEM", "SESSION")}
    process = os.posix_spawn(program, [program, *flags], environment, file_actions=actions)
    os.close(end)
    theirs.close()
    try:
        with ours:
            ours.settimeout(60)
            yield Tab(ours)
    finally:
        # It ends when its pipe closes.
        os.waitpid(process, 0)
