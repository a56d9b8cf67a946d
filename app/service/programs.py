"""Each user's stored programs."""

import json
from collections.abc import Iterator, Mapping

from app.calls.programs import Names, Program
from app.errors import Code, Problem, excerpt, in_units
from app.schemas.stored import ProgramSummary
from app.service.accounts import Accounts
from app.service.parsing import Parser
from app.service.residents import key_of, unused
from app.service.threads import shielded
from app.store.programs import ProgramRow, ProgramStore
from app.store.tensors import Key

# Of each user. They are held in memory.
MAX_PROGRAMS = 1000
_MOST_BYTES = 1 << 26


class Programs:
    def __init__(self, accounts: Accounts, store: ProgramStore, parser: Parser) -> None:
        self._accounts, self._store, self._parser = accounts, store, parser
        self._texts: dict[str, dict[str, str]] = {}
        self._shared: set[tuple[str, str]] = set()
        self._names: dict[tuple[str, str], Names] = {}

    async def load(self) -> None:
        rows = await self._store.load()
        self._apply(rows, {key: Names.of(json.loads(row.text)) for key, row in rows.items()})

    def of(self, owner: str) -> Mapping[str, str]:
        """Each one's JSON, by its name."""
        return self._texts.get(owner, {})

    def visible(self, reader: str, whose: str, after: str | None) -> Iterator[ProgramSummary]:
        """`*` is every owner."""
        start = ("", "") if after is None else key_of(reader, after)
        chosen = [
            (key, self._names[key], key in self._shared)
            for owner in (sorted(self._texts) if whose == "*" else [whose])
            for name in sorted(self.of(owner))
            if (key := (owner, name)) > start and (owner == reader or key in self._shared)
        ]
        for (owner, name), names, shared in chosen:
            yield names.summary(name if owner == reader else f"{owner}/{name}", shared)

    def text(self, reader: str, path: str) -> str:
        """`path` is a name of the reader's, or `owner/name`."""
        owner, name = key = key_of(reader, path)
        if name not in self.of(owner) or not (owner == reader or key in self._shared):
            hint = "GET /v1/programs lists yours" if owner == reader else "or it is not shared"
            raise Problem(Code.PROGRAM_NOT_FOUND, f"there is no program {excerpt(path)}; {hint}")
        return self._texts[owner][name]

    async def find(self, reader: str, path: str) -> Program:
        return await self._parser.stored(reader, path, self.text(reader, path))

    async def put(self, owner: str, program: Program, shared: bool) -> None:
        name = program.name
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
                key, row = (owner, name), ProgramRow(program.text, shared)
                await shielded(self._change({key: row}, {key: program.names}))

    async def delete(self, owner: str, name: str) -> None:
        async with self._accounts[owner].lock:
            self.text(owner, name)
            await shielded(self._change({(owner, name): None}, {}))

    async def hand_over(self, owner: str, heir: str) -> None:
        """The caller holds both locks."""
        taken, changes = set(self.of(heir)), dict[tuple[str, str], ProgramRow | None]()
        names = {}
        for name, text in self.of(owner).items():
            old, new = (owner, name), (heir, unused(name, taken))
            changes |= {old: None, new: ProgramRow(text, old in self._shared)}
            names[new] = self._names[old]
        await self._change(changes, names)

    async def _change(
        self, rows: Mapping[Key, ProgramRow | None], names: Mapping[Key, Names]
    ) -> None:
        await self._store.change(rows)
        self._apply(rows, names)

    def _apply(self, rows: Mapping[Key, ProgramRow | None], names: Mapping[Key, Names]) -> None:
        for (owner, name), row in rows.items():
            own, (text, shared) = self._texts.setdefault(owner, {}), row or ("", False)
            self._accounts[owner].storage.count(len(text) - len(own.pop(name, "")))
            (self._shared.add if shared else self._shared.discard)((owner, name))
            self._names.pop((owner, name), None)
            if row is not None:
                own[name], self._names[owner, name] = text, names[owner, name]
