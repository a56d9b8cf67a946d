"""Each user's stored programs."""

import json
from collections.abc import Mapping

from app.cache import WeighedCache
from app.calls.programs import Program, parse_program
from app.engine.program import variables_in
from app.errors import Code, Problem, excerpt, in_units
from app.schemas.stored import ProgramSummary
from app.service.accounts import Accounts
from app.service.residents import key_of, unused
from app.service.threads import in_thread, shielded
from app.store.programs import ProgramRow, ProgramStore

# Of each user. They are held in memory.
MAX_PROGRAMS = 1000
_MOST_BYTES = 1 << 26
# A program's text takes as long to check as this many times its bytes take to go through.
SLOWNESS = 8

_PARSED: WeighedCache[Program] = WeighedCache(1 << 25)


def parsed(name: str, text: str) -> Program:
    program = _PARSED.get((name, text))
    if program is None:
        program = parse_program(name, text.encode())
        _PARSED.put((name, text), program, len(text))
    return program


def summary_of(name: str, text: str, shared: bool) -> ProgramSummary:
    """For a program that has been checked, and much quicker than checking it."""
    source = json.loads(text)
    variables = dict.fromkeys(
        variable
        for step in source["steps"]
        for given in (*step["inputs"].values(), *step.get("params", {}).values())
        for variable in variables_in(given)
    )
    return ProgramSummary(
        name=name,
        inputs=source["inputs"],
        outputs=[*source["outputs"]],
        variables=[*variables],
        shared=shared,
    )


class Programs:
    def __init__(self, accounts: Accounts, store: ProgramStore) -> None:
        self._accounts, self._store = accounts, store
        self._texts: dict[str, dict[str, str]] = {}
        self._shared: set[tuple[str, str]] = set()

    async def load(self) -> None:
        self._apply(await self._store.load())

    def of(self, owner: str) -> Mapping[str, str]:
        """Each one's JSON, by its name."""
        return self._texts.get(owner, {})

    def visible(self, reader: str, whose: str) -> list[tuple[str, str, bool]]:
        """The name for this reader, the JSON and the sharing of each. `*` is every owner."""
        return [
            (name if owner == reader else f"{owner}/{name}", text, (owner, name) in self._shared)
            for owner in (sorted(self._texts) if whose == "*" else [whose])
            for name, text in sorted(self.of(owner).items())
            if owner == reader or (owner, name) in self._shared
        ]

    def text(self, reader: str, path: str) -> str:
        """`path` is a name of the reader's, or `owner/name`."""
        owner, name = key = key_of(reader, path)
        if name not in self.of(owner) or not (owner == reader or key in self._shared):
            hint = "GET /v1/programs lists yours" if owner == reader else "or it is not shared"
            raise Problem(Code.PROGRAM_NOT_FOUND, f"there is no program {excerpt(path)}; {hint}")
        return self._texts[owner][name]

    async def find(self, reader: str, path: str) -> Program:
        text = self.text(reader, path)
        known = _PARSED.get((path, text))
        return known or await in_thread(lambda: parsed(path, text), SLOWNESS * len(text))

    async def put(self, owner: str, name: str, body: bytes, shared: bool) -> Program:
        program = await in_thread(lambda: parse_program(name, body), SLOWNESS * len(body))
        async with self._accounts[owner].lock:
            own = self.of(owner)
            if name not in own and len(own) >= MAX_PROGRAMS:
                detail = f"you have {len(own)} programs, which is the limit; delete some"
                raise Problem(Code.QUOTA_EXCEEDED, detail)
            total = sum(len(text) for other, text in own.items() if other != name)
            if total + len(program.text) > _MOST_BYTES:
                detail = f"your programs would pass the limit of {in_units(_MOST_BYTES)}"
                raise Problem(Code.QUOTA_EXCEEDED, f"{detail}; delete some")
            if (own.get(name), (owner, name) in self._shared) != (program.text, shared):
                self._accounts[owner].storage.check(len(program.text) - len(own.get(name, "")))
                await shielded(self._change({(owner, name): ProgramRow(program.text, shared)}))
        return program

    async def delete(self, owner: str, name: str) -> None:
        async with self._accounts[owner].lock:
            self.text(owner, name)
            await shielded(self._change({(owner, name): None}))

    async def hand_over(self, owner: str, heir: str) -> None:
        """The caller holds both locks."""
        taken, changes = set(self.of(heir)), dict[tuple[str, str], ProgramRow | None]()
        for name, text in self.of(owner).items():
            row = ProgramRow(text, (owner, name) in self._shared)
            changes |= {(owner, name): None, (heir, unused(name, taken)): row}
        await self._change(changes)

    async def _change(self, rows: Mapping[tuple[str, str], ProgramRow | None]) -> None:
        await self._store.change(rows)
        self._apply(rows)

    def _apply(self, rows: Mapping[tuple[str, str], ProgramRow | None]) -> None:
        for (owner, name), row in rows.items():
            own, (text, shared) = self._texts.setdefault(owner, {}), row or ("", False)
            self._accounts[owner].storage.count(len(text) - len(own.pop(name, "")))
            (self._shared.add if shared else self._shared.discard)((owner, name))
            if row is not None:
                own[name] = text
