"""The work cache, and the tables that the stages hand on to each other.

Each kind of thing is numbered from 0 in its own table, and an array of such numbers is named for that kind:

    row        one example of a manifest                            rows.py
    file_ref   one naming of a media file by a row                  rows.py
    file       a distinct media file                                plans.py
    candidate  a sample to be, or a reject; a row has one or more   plans.py, ledger.py
    request    media that one candidate wants: files and a plan     plans.py
    item       a distinct request, decoded and stored once          items.py
    result     a row of a cached table: an item's, or some tokens   items.py, tokens.py
    sample     a candidate that passed every stage                  samples.py
    pack       a micro-batch of samples                             samples.py

An array named `b_of_a` has a value for each `a`, which is the number of its `b`.
"""
