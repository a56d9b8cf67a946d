import numpy as np


def test_each_listing_can_be_paged_while_its_entries_are_deleted(client):
    names = [f"paged{number}" for number in range(5)]
    jobs = [client.submit("relu", [{"x": np.ones(1)}]).id for _ in names]
    for name in names:
        client.put(name, [1])
        client.trace(lambda x: x + 1, name)

    for listing, name_of, delete, expected in (
        (client.tensors, lambda t: t.name, lambda name: client.tensor(name).delete(), names),
        (client.programs, lambda p: p["name"], lambda name: client.program(name).delete(), names),
        (client.jobs, lambda j: j.id, lambda name: client.job(name).delete(), jobs),
    ):
        assert listing().next is None and listing(limit=5).next is None
        pages = [listing(limit=2)]
        while pages[-1].next:
            delete(name_of(pages[-1][-1]))
            pages.append(listing(limit=2, after=pages[-1].next))
        assert [[*map(name_of, page)] for page in pages] == [
            expected[:2],
            expected[2:4],
            expected[4:],
        ]
