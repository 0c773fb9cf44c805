"""One task per domain of a dataset."""

from collections.abc import Mapping, Sequence

from stability_gap.data.examples import Task
from stability_gap.errors import InputError


def domains(data: Task | Mapping[str, Task], order: Sequence[str] | None) -> list[Task]:
    """Make a task of each domain, under the domain's name.

    Args:
        data: The dataset's domains by name.
        order: The domains to train on, which may repeat. None takes all, in the dataset's order.

    Returns:
        A task per domain.

    Example:
        stability-gap train scenario=domains data=folder data.path=pacs data.size=32
    """
    if isinstance(data, Task):
        raise InputError(
            "scenario=domains needs data with domains, such as data=folder with DOMAIN/CLASS/image "
            "or 'data=list' 'data.datasets=[mnist,fashion_mnist]'."
        )
    if order is None and len(data) == 1:
        (name,) = data
        raise InputError(
            f"These data have only the domain '{name}', so there is no switch to measure. To train "
            f"on it all the same, set 'scenario.order=[{name}]'."
        )
    if order is None:
        return list(data.values())
    if not (isinstance(order, list) and order and all(str(name) in data for name in order)):
        raise InputError(
            f"scenario.order must list some of the domains, not {order}. With all of them it is "
            f"'scenario.order=[{','.join(data)}]'."
        )
    return [data[str(name)] for name in order]
