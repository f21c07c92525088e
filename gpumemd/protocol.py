"""What the agent and the daemon must agree on. The report itself is defined in `reports`."""

MOST_REPORT_BYTES = 512 * 1024  # Room for the most pools and failures, with the longest names.
MOST_POOLS = 128
MOST_OOMS = 32
MOST_PROBLEMS = 16
MOST_EXPLAINED_POOLS = 16
LONGEST_RECORDING_SECONDS = 600
LONGEST_NAME = 200
LARGEST_SIZE = 2**53

UUID_PATTERN = r"^(([Gg][Pp][Uu]|[Mm][Ii][Gg])-[!-~]{1,96}|[0-9A-Fa-f-]{36})$"


def uuid_key(uuid: str) -> str:
    """Frameworks give UUIDs with and without the prefix, and in either case."""
    return uuid.strip().lower().removeprefix("gpu-").removeprefix("mig-")


def pool_key(name: str, gpu: str | None) -> tuple[str, str | None]:
    """What tells one of a client's pools from the others."""
    return name, gpu and uuid_key(gpu)
