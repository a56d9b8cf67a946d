"""HTTP: routes, keys, and errors as statuses."""
