"""The scheduler's address, in the forms in which people write it."""

import ipaddress
import re

from .._errors import ConfigError
from .variables import Variables

_FORM = re.compile(r"(?:\[(?P<inner>[^][/\s]+)\]|(?P<host>[^][:/@\s]+))(?::(?P<port>[0-9]{1,5}))?")


def read_address(variables: Variables) -> tuple[str, int]:
    given = variables.required("DMLC_PS_ROOT_URI")
    host, port = split_address(given)
    separate = variables.integer("DMLC_PS_ROOT_PORT", port, 1, 65535)
    if port not in (None, separate):
        raise ConfigError(
            f"DMLC_PS_ROOT_URI is {given!r}, but DMLC_PS_ROOT_PORT is {separate}; "
            "give the port in one of them, or the same in both"
        )
    return host, separate


def has_address(variables: Variables) -> bool:
    given = variables.text("DMLC_PS_ROOT_URI")
    return given is not None and bool(
        variables.text("DMLC_PS_ROOT_PORT") or split_address(given)[1]
    )


def split_address(given: str, source: str = "DMLC_PS_ROOT_URI") -> tuple[str, int | None]:
    text = re.sub(r"(?i)^tcp://", "", given).removesuffix("/")
    if _is_ipv6(text):  # without brackets, its last group is no port
        return text, None
    if form := _FORM.fullmatch(text):
        port = int(form["port"]) if form["port"] else None
        if port is None or 0 < port <= 65535:
            return form["inner"] or form["host"], port
    raise ConfigError(
        f"{source} must be a host, with a port from 1 to 65535 or without, as in 'node1', "
        f"'10.0.0.1:9000', 'tcp://node1:9000' or '[fd00::1]:9000', not {given!r}"
    )


def _is_ipv6(text: str) -> bool:
    try:
        return ipaddress.ip_address(text).version == 6
    except ValueError:
        return False
