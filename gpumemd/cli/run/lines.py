"""Tells the optional FILE of `run --lines` from the command."""

import os

import click

FLAG = "--lines"


class CommandWithLines(click.Command):
    """Click would take the word after `--lines` for its file, even `python`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = (param for param in self.params if isinstance(param, click.Option))
        with_values = {flag for option in options if not option.is_flag for flag in option.opts}
        args, position = list(args), 0
        while position < len(args) and args[position].startswith("-") and args[position] != "--":
            if args[position] == FLAG and not _starts_with_a_file(args[position + 1 :]):
                args.insert(position + 1, "")
            position += 2 if args[position] in with_values else 1
        return super().parse_args(ctx, args)


def _starts_with_a_file(words: list[str]) -> bool:
    import shutil  # Here, since it loads three compressors and most runs have no use for it.

    if len(words) < 2 or words[0].startswith("-"):
        return False
    return not shutil.which(words[0]) or (words[1] == "--" and os.sep not in words[0])
