"""A stage tokenizes with the fast tokenizer, until that is once found wrong for the vocabulary."""

from collections.abc import Callable
from importlib.metadata import version
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from mmprep.common.hashing import key_of
from mmprep.dataset.index import write_bytes
from mmprep.pipeline.tokenizer_setup import machine_tokenizers
from mmprep.pipeline.work.cache import Namespace
from mmprep.pipeline.work.context import Context
from mmprep.text.fast_tokenizer import FastTokenizerError
from mmprep.text.settings import TokenSettings

T = TypeVar("T")


def with_fast_tokenizer(context: Context, settings: TokenSettings, stage: Callable[[TokenSettings], T]) -> T:
    """Run a stage with the fast tokenizer. If that differs from `tokenizers`, run it again without.

    The settings are part of each result's key. So nothing that the fast tokenizer has made, in this build or an earlier
    one, is used after that. The folder and the machine both remember the difference.
    """
    if settings.tokenizer is None:
        return stage(settings)
    library = f"fastokens {version('fastokens')}"
    key = key_of(library, settings.tokenizer.file)
    if name := context.cache.files_by_key(Namespace.TOKENIZER).get(key):
        context.cache.keep([name])
    elif machine_tokenizers().read(key) is None:
        try:
            return stage(replace(settings, fast_tokenizer=library))
        except FastTokenizerError as error:
            context.executor.drop_jobs()
            difference = msgspec.json.encode(str(error))
            context.cache.keep([write_bytes(context.folder, Namespace.TOKENIZER.prefix(key), difference, ".json")])
            machine_tokenizers().keep({key: difference})
            context.reporter.note(
                f"On a row's text, {library} does not agree with `tokenizers`: {error}. All that it made is dropped, "
                "and it is no longer used for this vocabulary."
            )
    return stage(settings)
