"""What Linux tells of a server's processes."""

from contextlib import suppress
from pathlib import Path


def workers_of(server):
    pid = server.process.pid
    return {int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()}


def connections_of(pid, address):
    """The client ports of the established connections that a process holds on the port of `address`."""
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            held.add(str(descriptor.readlink()))
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    port = f":{int(address.rpartition(':')[2]):04X}"
    return {
        row[2] for row in rows if row[1].endswith(port) and row[3] == "01" and f"socket:[{row[9]}]" in held
    }
