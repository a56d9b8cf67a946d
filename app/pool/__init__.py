"""The queue, the worker processes, and the shared memory between them and the front process."""
