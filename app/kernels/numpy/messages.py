"""Message passing, with a row for every edge."""

import numpy as np

from app.kernels.interface import Messages


def pass_messages(job: Messages) -> None:
    sent = job.x.astype(np.longdouble)[job.sources]
    if job.out is not None and job.weight is not None:
        totals = np.zeros(job.out.shape, sent.dtype)
        np.add.at(totals, job.targets, sent * job.weight.astype(sent.dtype)[:, :, None])
        job.out[...] = totals.astype(np.float64)
    if job.products is not None and job.partner is not None:
        products = sent * job.partner.astype(sent.dtype)[job.targets]
        job.products[...] = products.sum(axis=2).astype(np.float64)
