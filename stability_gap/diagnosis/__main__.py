"""`stability-gap diagnose [KEY=VALUE ...]`: the cause of the gap at one switch of a run.

It lies in this package, since `stability_gap.diagnose` is the function.
"""

import json
from functools import cache
from typing import Any

from stability_gap.cli.terminal import command_line, command_parser
from stability_gap.config.composer import Composer
from stability_gap.config.schema import parse_settings
from stability_gap.errors import InputError
from stability_gap.runs.writer import check_writable

EXAMPLES = """\
stability-gap diagnose
stability-gap diagnose optimizer=adam switch=reset --task 3
stability-gap diagnose scenario=split_class method=replay --format json
"""


def main(argv: list[str] | None = None) -> None:
    description = "Name the cause of the gap at a switch, and try the remedy."
    parser = command_parser("diagnose", description, EXAMPLES)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="the settings of `train`")
    add("--task", type=int, help="the task that begins at the switch (default: 2)")
    add("--steps", type=int, help="the length of an arm (default: 50, after any warm-up or ramp)")
    add("--orders", type=int, default=5, help="the number of data orders (default: 5)")
    add("--tolerance", type=float, help="the gap that `none` must rule out (default: 3 points)")
    add("--format", choices=("text", "json"), default="text")
    add("--config-dir", help="a folder with config groups of your own")
    options = parser.parse_intermixed_args(argv)

    @cache
    def compose(more: tuple[str, ...]) -> dict[str, Any]:
        composer = Composer([*options.overrides, *more], config_dir=options.config_dir)
        if composer.is_sweep:
            raise InputError(
                "These settings are a sweep, and a diagnosis is of one run. Add 'grid=[]' to take "
                "an experiment's settings without its grid."
            )
        return composer.single()

    with command_line():
        output_dir = parse_settings(compose(())).output_dir
        # These import torch, which a wrong setting or --help should not have to wait for.
        from stability_gap.diagnosis.engine import FIGURE, check_options, diagnose_switch
        from stability_gap.diagnosis.own_run import RunSwitch

        check_options(options.steps, options.orders, options.tolerance)
        switch = RunSwitch(compose, options.task)
        check_writable(output_dir)
        switch.train_trunk()
        found = diagnose_switch(
            switch, output_dir, options.steps, options.orders, options.tolerance
        )
        if options.format == "json":
            print(json.dumps({**found.record, "folder": str(found.folder)}, indent=1))
        else:
            print(f"{found.summary()}\n\nThe arms and {FIGURE} are in {found.folder}")


if __name__ == "__main__":
    main()
