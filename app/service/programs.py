"""Each user's stored programs."""

import json
from collections.abc import Mapping

from app.cache import WeighedCache
from app.engine.program import variables_in
from app.errors import Code, Problem, excerpt, in_units
from app.schemas.programs import Program, parse_program
from app.schemas.stored import ProgramSummary
from app.service.accounts import Accounts
from app.service.residents import unused
from app.service.waiting import off_the_loop, uninterrupted
from app.store.programs import ProgramStore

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


def summary_of(name: str, text: str) -> ProgramSummary:
    """For a program that has been checked, and much quicker than checking it."""
    source = json.loads(text)
    variables = dict.fromkeys(
        variable
        for step in source["steps"]
        for given in (*step["inputs"].values(), *step.get("params", {}).values())
        for variable in variables_in(given)
    )
    return ProgramSummary(
        name=name, inputs=source["inputs"], outputs=[*source["outputs"]], variables=[*variables]
    )


class Programs:
    def __init__(self, accounts: Accounts, store: ProgramStore) -> None:
        self._accounts, self._store = accounts, store
        self._texts: dict[str, dict[str, str]] = {}

    async def load(self) -> None:
        self._apply(await self._store.load())

    def of(self, owner: str) -> Mapping[str, str]:
        """Each one's JSON, by its name."""
        return self._texts.get(owner, {})

    def text(self, owner: str, name: str) -> str:
        if name not in self.of(owner):
            detail = f"there is no program {excerpt(name)}; GET /v1/programs lists yours"
            raise Problem(Code.PROGRAM_NOT_FOUND, detail)
        return self._texts[owner][name]

    async def find(self, owner: str, name: str) -> Program:
        text = self.text(owner, name)
        known = _PARSED.get((name, text))
        return known or await off_the_loop(lambda: parsed(name, text), SLOWNESS * len(text))

    async def put(self, owner: str, name: str, body: bytes) -> Program:
        program = await off_the_loop(lambda: parse_program(name, body), SLOWNESS * len(body))
        async with self._accounts[owner].lock:
            own = self.of(owner)
            if name not in own and len(own) >= MAX_PROGRAMS:
                detail = f"you have {len(own)} programs, which is the limit; delete some"
                raise Problem(Code.QUOTA_EXCEEDED, detail)
            total = sum(len(text) for other, text in own.items() if other != name)
            if total + len(program.text) > _MOST_BYTES:
                detail = f"your programs would pass the limit of {in_units(_MOST_BYTES)}"
                raise Problem(Code.QUOTA_EXCEEDED, f"{detail}; delete some")
            if own.get(name) != program.text:
                self._accounts[owner].storage.check(len(program.text) - len(own.get(name, "")))
                await uninterrupted(self._change({(owner, name): program.text}))
        return program

    async def delete(self, owner: str, name: str) -> None:
        async with self._accounts[owner].lock:
            self.text(owner, name)
            await uninterrupted(self._change({(owner, name): None}))

    async def hand_over(self, owner: str, heir: str) -> None:
        """The caller holds both locks."""
        taken, changes = set(self.of(heir)), dict[tuple[str, str], str | None]()
        for name, text in self.of(owner).items():
            changes |= {(owner, name): None, (heir, unused(name, taken)): text}
        await self._change(changes)

    async def _change(self, texts: Mapping[tuple[str, str], str | None]) -> None:
        await self._store.change(texts)
        self._apply(texts)

    def _apply(self, texts: Mapping[tuple[str, str], str | None]) -> None:
        for (owner, name), text in texts.items():
            own = self._texts.setdefault(owner, {})
            self._accounts[owner].storage.count(len(text or "") - len(own.pop(name, "")))
            if text is not None:
                own[name] = text
