"""The join of impressions and clicks.

Its results depend only on the order of records and activity markers. They do not depend on where
steps end, on when the tables are compacted or on the wall clock, so a replay reproduces them.
"""
