"""The SQLite file of records, and the thread that keeps it off the loop."""
