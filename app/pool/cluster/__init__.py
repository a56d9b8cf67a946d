"""Workers on a Ray cluster.

    front process                   relay process                 any node
    membership ─ connection ══════► relay
    pool ─► worker ═══════════════► proxy ───► packing ══ Ray ══► actor

Ray ends a process that loses its cluster, so the front process never imports it. The relay does,
and can be replaced.
"""
