"""Calls, residents, programs, jobs and users, with no HTTP in it."""
