"""Peaks, the ledger, jobs and verdicts, worked out from readings. It does no I/O and reads no clock."""
