"""Jobs: calls whose request and results are on disk."""

from app.service.jobs.job import Job
from app.service.jobs.manager import Jobs

__all__ = ["Job", "Jobs"]
