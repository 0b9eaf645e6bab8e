"""The manual's page of commands, from their own help."""

from collections import Counter

import typer

from condormeter.cli.main import app
from condormeter.reports.question import Question

PREFACE = """# Commands

`condormeter COMMAND --help` says the same. [Reports](reports.md) has the forms of times, and the exit codes.
"""


def commands(group, path):
    context = typer.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if hasattr(command, "list_commands"):
            yield from commands(command, [*path, name])
        else:
            yield " ".join([*path, name]), command


def _row(parameter):
    is_option = parameter.opts[0].startswith("-")
    value = "" if is_option and parameter.is_flag else parameter.metavar or "NAME"
    return f"| `{f'{parameter.opts[0] * is_option} {value}'.strip()}` | {parameter.help} |"


def page():
    """An option that three commands share is explained once."""
    found = dict(commands(typer.main.get_command(app), []))
    shared = {*Question.model_fields, "format", "html", "config", "state_dirs", "sources"}
    common = [_row(own) for own in found["report usage"].params if own.name in shared or own.name.startswith("log_")]
    uses = Counter(_row(own) for command in found.values() for own in command.params)
    frequent = [row for row, count in uses.items() if count >= 3 and row not in common and "`--by " not in row]
    head = ["", "| Option | Meaning |", "|---|---|"]
    lines = [PREFACE, "## Common options", "", "Every report takes these, and so do `job` and `alerts list`."]
    lines += [*head, *common, "", "Several commands take these:", *head, *frequent]
    for name, command in found.items():
        rows = [_row(own) for own in command.params]
        if set(common) <= set(rows):
            rows = [row for row in rows if row not in common]
        own = [row for row in rows if row not in common + frequent]
        also = [f"`{row.split('`')[1].split()[0]}`" for row in rows if row not in own]
        lines += ["", f"## {name}", "", " ".join(command.help.split())]
        lines += ["", f"    {command.epilog.removeprefix('Example: ').strip()}"]
        lines += [*head, *own] if own else []
        lines += ["", f"{'Also' if own else 'It takes'} {', '.join(also)}."] if also else []
    return "\n".join(lines) + "\n"
