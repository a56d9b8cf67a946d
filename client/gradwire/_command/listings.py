"""What the command prints."""

from collections import Counter
from collections.abc import Iterable

from gradwire._calls import look_up
from gradwire._client import Client
from gradwire._errors import AccessDenied


def one_line(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    elif isinstance(error, AccessDenied) and error.status == 401:
        text += " (this command reads GRADWIRE_KEY)"
    return " ".join(text.split())


def _table(rows: Iterable[Iterable[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def ops(client: Client) -> None:
    rows = {
        op["name"]: ([i["name"] for i in op["inputs"] if i["required"]], op["summary"])
        for op in client.ops()
    }
    rows |= {program["name"]: (program["inputs"], "Your program.") for program in client.programs()}
    _table((name, ", ".join(inputs), summary) for name, (inputs, summary) in rows.items())


def op(client: Client, name: str) -> None:
    callee, described = look_up(client._transport, name)
    if callee.kind == "programs":
        (program,) = (each for each in client.programs() if each["name"] == name)
        print(f"{name}: {described.get('description') or 'Your program.'}")
        _table((part, ", ".join(program[part])) for part in ("inputs", "variables", "outputs"))
        return
    print(f"{described['name']}: {described['summary']}\n\ninputs:")
    _table(("", each["name"], each["description"]) for each in described["inputs"])
    rows = []
    for each in described["parameters"]:
        values = "|".join(each["choices"]) or each["type"]
        default = "" if each["default"] is None else f" Default: {str(each['default']).lower()}."
        rows.append(("", f"{each['name']}={values}", each["description"] + default))
    if rows:
        print("\nparameters:")
        _table(rows)


def tensors(client: Client, owner: str | None) -> None:
    rows = [
        (
            each.name,
            each.dtype,
            each.shape,
            _size(each.bytes),
            each.device,
            ("durable" if each.durable else "kept") + (", shared" if each.shared else ""),
        )
        for each in client.tensors(owner)
    ]
    _table([("NAME", "DTYPE", "SHAPE", "SIZE", "DEVICE", "STATE"), *rows])


def jobs(client: Client, owner: str | None) -> None:
    rows = [
        (
            job.id,
            job.owner or "-",
            job.name,
            job.state,
            f"{job.finished}/{job.items}",
            job.failed,
            f"{job.created.astimezone():%Y-%m-%d %H:%M:%S}",
        )
        for job in client.jobs(owner)
    ]
    _table([("ID", "OWNER", "OP", "STATE", "FINISHED", "FAILED", "CREATED"), *rows])


def status(client: Client) -> bool:
    ready, limits, stored = client.ready(), client.limits(), client.tensors()
    states = Counter(job.state for job in client.jobs())
    _table(
        {
            "server": client.url,
            "state": "ready" if ready else "starting or draining",
            "your tensors": f"{len(stored)}, {_size(sum(each.bytes for each in stored))}",
            "your jobs": ", ".join(f"{count} {state}" for state, count in states.items()) or "0",
            "largest body": _size(limits["max_body_bytes"]),
            "memory of a call": _size(limits["max_call_bytes"]),
            "your storage quota": _size(limits["user"]["max_storage_bytes"]),
        }.items()
    )
    return ready
