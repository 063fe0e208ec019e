"""A check as a measure of any text: `check_from("words<40")(text)`."""

from lapa2_ext.checks.check import check_from

__all__ = ["check_from"]
