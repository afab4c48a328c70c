"""The tables that the stages hand on are here, with the joins between them.

Each kind of thing is numbered from 0 in its own table, and an array of such numbers is named for that kind:

    row       one example of a manifest                           rows.py
    mention   one naming of a media file by a row                 rows.py
    file      a distinct media file                               files.py
    entry     a sample to be, or a reject; a row has one or more  plans.py, ledger.py
    request   media that one entry wants: files and a plan        plans.py
    item      a distinct request, decoded and stored once         items.py
    record    a result in a cache: an item's, or some tokens      items.py, tokens.py
    sample    an entry that passed every stage                    samples.py
    pack      a micro-batch of samples                            packs.py

An array named `b_of_a` has a value for each `a`, which is the number of its `b`.
"""
