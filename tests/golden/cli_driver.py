"""A script that runs `python -m fewsight` several times in one interpreter, so that imports are paid once.

It is a child process because the command line reconfigures logging. Its output is JSON.
"""

import contextlib
import enum
import io
import json
import runpy
import sys
import typing
from unittest import mock

import typer


def run_fewsight(arguments):
    """Return the exit status and the standard output of `python -m fewsight` with `arguments`."""
    sys.argv, exit_status = ["fewsight", *arguments], 0
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module("fewsight", run_name="__main__")
        except SystemExit as error:
            exit_status = error.code or 0
    return exit_status, output.getvalue()


def get_root_command():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        run_fewsight([])
    return typer.main.get_command(call.call_args.args[0])


def describe_command(name, command):
    """Arguments are identified by index: a user never types their names, which are part of the help text."""
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    named_parameters = {f"argument {index}": argument for index, argument in enumerate(arguments)}
    for option in command.params:
        if option not in arguments and not option.hidden:
            named_parameters[max(option.opts, key=len)] = option
    # One line, so that a new required parameter counts as a change.
    yield f"{name} requires {sorted(key for key, parameter in named_parameters.items() if parameter.required)}"
    for key, parameter in named_parameters.items():
        yield from describe_parameter(f"{name} {key}", parameter)
        if parameter not in arguments:
            yield from (f"{name} {key} alias {flag}" for flag in parameter.opts if flag != key)
            yield from (f"{name} {key} negation {flag}" for flag in parameter.secondary_opts)
    for child_name, child in getattr(command, "commands", {}).items():
        if not child.hidden:
            yield from describe_command(f"{name} {child_name}", child)


def describe_parameter(name, parameter):
    value_type = parameter.type_descriptor.annotation
    is_repeatable = typing.get_origin(value_type) is list
    value_type = typing.get_args(value_type)[0] if is_repeatable else value_type
    choices = (
        [member.value for member in value_type]
        if isinstance(value_type, enum.EnumMeta)
        else typing.get_args(value_type)
    )
    default = float(parameter.default) if value_type is float and parameter.default else parameter.default
    fields = ["choice" if choices else value_type.__name__, *["repeatable"] * is_repeatable]
    fields.append(f"default {json.dumps(default, default=str)}")
    bounds = {bound: getattr(parameter, bound, None) for bound in ("min", "max")}
    fields += [f"{bound} {value:.12g}" for bound, value in bounds.items() if value is not None]
    yield f"{name}: {', '.join(fields)}"
    yield from (f"{name} = {choice}" for choice in choices)


if __name__ == "__main__":
    if sys.argv[1] == "describe":
        print(json.dumps(list(describe_command("fewsight", get_root_command()))))
    else:
        print(json.dumps([run_fewsight(arguments) for arguments in json.loads(sys.argv[1])]))
