"""Jobs: calls whose request and results are on disk."""

from app.service.jobs.book import Jobs
from app.service.jobs.job import Job

__all__ = ["Job", "Jobs"]
