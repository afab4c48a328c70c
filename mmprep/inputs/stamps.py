from mmprep.stamps import Stamp, stamp_of, wait_for_next_tick

__all__ = ["Stamp", "stamp_of", "wait_for_next_tick"]
