"""Where a service listens, who may use it, and what it keeps on this machine."""

import ipaddress
import logging
import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tokenmill.errors import UserError
from tokenmill.machine import host_and_port

log = logging.getLogger(__name__)


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "tokenmill").expanduser()


def admin_key_file(port: int) -> Path:
    return state_folder() / f"admin-{port}.key"


@dataclass(frozen=True)
class Endpoint:
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: Sequence[str] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)
    allow_open: bool = False
    max_requests: int | None = None

    def check(self) -> None:
        """Before Ray starts, or a long run, so that a mistake costs no time."""
        self.listen().close()

    def check_keys(self, is_private: bool) -> None:
        if self.admin_key and self.admin_key in self.api_keys:
            raise UserError("the admin key must differ from every API key")
        if not (is_private or self.api_keys or self.allow_open):
            raise UserError(f"other machines can reach {self.host}: add --api-key, or --allow-open")

    def listen(self) -> socket.socket:
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            self.check_keys(ipaddress.ip_address(address[0]).is_loopback)
            return socket.create_server(
                address[:2], family=family, dualstack_ipv6=address[0] == "::"
            )
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
            raise UserError(
                f"cannot listen on {self.url} ({reason}): change --port or --host"
            ) from None

    def make_admin_key(self) -> str:
        """The one given, or one that only this user can read, which their services on this port
        share. Even on loopback there must be one, or any web page could change the model."""
        if self.admin_key:
            return self.admin_key
        key, file = secrets.token_urlsafe(32), admin_key_file(self.port)
        try:
            if file.exists() and not file.stat().st_mode & 0o077 and (kept := file.read_text()):
                return kept
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
            file.touch(0o600, exist_ok=False)
            file.write_text(key)
        except OSError as error:
            log.warning("To use `promote`, give --admin-key: %s", error)
        return key

    @property
    def url(self) -> str:
        return f"http://{host_and_port(self.host, self.port)}"
