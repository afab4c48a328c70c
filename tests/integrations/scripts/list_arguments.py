"""Print the names of a trainer's arguments, as JSON. It runs in that trainer's environment."""

import dataclasses
import json
import sys
from pkgutil import resolve_name

print(json.dumps(sorted({field.name for name in sys.argv[1:] for field in dataclasses.fields(resolve_name(name))})))
