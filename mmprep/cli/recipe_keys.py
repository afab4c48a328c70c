"""`mmprep recipes --keys` lists what `--set` takes."""

import json
import textwrap

from mmprep.config.loading import choices_of, known_keys
from mmprep.dataset.codecs.registry import stores
from mmprep.tasks.registry import TASKS


def print_keys() -> None:
    registered = {"task": list(TASKS), "decode.store": stores()}
    print("Each key is given with its default. An unset one has none, or follows the model.")
    print("The manual's reference of settings says what each means.\n")
    for key, default in known_keys().items():
        choices = registered.get(key) or choices_of(key)
        value = "unset" if default is None else json.dumps(default)
        print(f"{key:<32}{value:<14}{' | '.join(choices)}".rstrip())
    print("\nfields.NAME gives the manifest's own name for one of the fields that a task reads:")
    for name in TASKS:
        names = ", ".join(sorted({"id", *TASKS[name].field_names}))
        print(textwrap.fill(names, 110, initial_indent=f"  {name:<12}", subsequent_indent=" " * 14))
