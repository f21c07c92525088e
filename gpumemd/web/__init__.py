"""HTTP: metrics, JSON and the page, all read from snapshots and the store."""
